"""An embedded Ray's restarts, sockets and cleanup, each in a separate driver process."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.commands import (
    can_isolate,
    list_actors,
    list_leaked_processes,
    list_listening_addresses,
    wait_until,
    wrap_in_namespace,
)

pytestmark = pytest.mark.slow

# It launches each training function, prints a report, and waits to be killed.
DRIVER = """
import functools, importlib, json, os, sys, time
from pathlib import Path

from dinex.errors import RunError
from dinex.runtime.cluster import Cluster
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.resources import ResourcesConfig
from dinex.storage.store import ArtifactStore

# Ray Train changes its workers' working directory.
worker_count, stdout, directory = int(sys.argv[1]), sys.stdout, Path.cwd()


def count_attempt(name, context):
    with open(directory / f"{name}-{context.rank}", "a") as attempts:
        attempts.write(os.environ.get("NCCL_SOCKET_IFNAME", "unset") + "\\n")
    return len(Path(attempts.name).read_text().split())


def import_missing_package(context):
    count_attempt("missing", context)
    if context.rank == worker_count - 1:
        importlib.import_module("no_such_package")
    importlib.import_module("torch").distributed.barrier()


def reset_connection_once(context):
    if count_attempt("reset", context) == 1 and context.rank == 0:
        raise ConnectionResetError("connection reset by the store")


class Unimportable:
    def __reduce__(self):
        return importlib.import_module, ("driver_only_package",)


with Cluster(ResourcesConfig(cpus=2, workers=worker_count, zero=0, gpu=False)) as cluster:
    cluster.connect_ray()
    artifact, errors = ArtifactStore.from_location("store").get_artifact("test", 1), []
    unimportable = functools.partial(print, Unimportable())
    for function in (reset_connection_once, import_missing_package, unimportable):
        try:
            Dispatcher(cluster, cluster.resources).run_training("Train", artifact, function)
        except RunError as error:
            errors.append(str(error))
    print(json.dumps([str(cluster.temporary_directory), errors]), file=stdout, flush=True)
    time.sleep(600)
"""


@contextmanager
def run_driver(directory, worker_count):
    """Yield the process, Ray's directory, and the errors that training raised."""
    command = [sys.executable, "-c", DRIVER, str(worker_count)]
    with subprocess.Popen(
        wrap_in_namespace(command) if can_isolate() else command,
        cwd=directory,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            ray_directory, errors = json.loads(process.stdout.readline())
            yield process, Path(ray_directory), errors
        finally:
            process.kill()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("driver")


@pytest.fixture(scope="module")
def driver(directory):
    with run_driver(directory, 1) as running:
        yield running


def assert_restarts_only_transient_errors(directory, errors):
    assert errors == [
        "Train: a worker failed: ModuleNotFoundError: No module named 'no_such_package'",
        "Train: a worker failed: ModuleNotFoundError: No module named 'driver_only_package'",
    ]
    assert len((directory / "missing-0").read_text().split()) == 1
    assert len((directory / "reset-0").read_text().split()) == 2


def test_persistent_actor_restarts_only_after_transient_error(driver, directory):
    assert_restarts_only_transient_errors(directory, driver[2])


@pytest.mark.long
@pytest.mark.extended
def test_ray_train_restarts_only_after_transient_error(tmp_path):
    with run_driver(tmp_path, 2) as (_, _, errors):
        assert_restarts_only_transient_errors(tmp_path, errors)


def test_embedded_ray_and_nccl_listen_only_on_loopback(driver, directory):
    assert {host for host, _ in list_listening_addresses(driver[0].pid)} == {"127.0.0.1"}
    assert set((directory / "reset-0").read_text().split()) == {"lo"}


def test_sigkill_of_driver_leaves_no_process_or_directory(driver, directory):
    process, ray_directory, _ = driver
    assert len(list_actors(directory, "Agent")) == 2
    process.kill()
    process.wait()
    assert not list_leaked_processes(directory)
    wait_until(lambda: not ray_directory.exists(), timeout=10)
