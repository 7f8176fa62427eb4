"""Before a job runs on a cluster, reject storage that is ephemeral or that a node cannot access."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dinex.errors import InputError
from dinex.runtime.cluster import Cluster
from dinex.runtime.environment import get_submitted_address
from dinex.runtime.failures import summarize_error
from dinex.storage.files import create_probe_file
from dinex.storage.filesystem import is_uri, resolve_filesystem

_ADVICE = "use a directory that every node mounts at that path, or an s3:// location"


def check_shared_storage(
    cluster: Cluster, written_locations: Mapping[str, str], read_locations: Mapping[str, str]
) -> None:
    """Raise InputError unless every worker node of `cluster` can access the locations.

    Both mappings are keyed by job key. `written_locations` must also be persistent.
    `read_locations` are local model directories.
    """
    for key, location in written_locations.items():
        if not is_uri(location) and (reason := _get_ephemeral_reason(Path(location))):
            raise InputError(f"{key}={location} is {reason}, and is deleted with it; {_ADVICE}")
    cluster.wait_for_first_worker()
    with ExitStack() as stack:
        probe_files = {
            key: stack.enter_context(_write_probe_file(key, location))
            for key, location in written_locations.items()
        }
        for address, problems in _check_worker_nodes(cluster, probe_files, read_locations).items():
            for key, problem in problems.items():
                location = {**written_locations, **read_locations}[key]
                raise InputError(f"{key}={location}: the node {address} {problem}; {_ADVICE}")


def _get_ephemeral_reason(path: Path) -> str | None:
    path = path.expanduser().resolve()
    if get_submitted_address() and "runtime_resources" in path.parts:
        return "in the job's temporary working directory"
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        mounts = [
            line.split()[3:5] for line in Path("/proc/self/mountinfo").read_text().splitlines()
        ]
        parent_mounts = [
            (mount_point, source)
            for source, mount_point in mounts
            if path.is_relative_to(mount_point)
        ]
        mount_point, source = max(reversed(parent_mounts), key=lambda mount: len(mount[0]))
        if mount_point == "/" or "kubernetes.io~empty-dir" in source:
            return "on the pod's ephemeral disk"
    return None


@contextmanager
def _write_probe_file(key: str, location: str) -> Iterator[tuple[Any, str]]:
    """Yield the filesystem and the path of an empty file in the directory `location`."""
    filesystem, path = resolve_filesystem(location)
    with ExitStack() as stack:
        try:
            probe_path = stack.enter_context(create_probe_file(filesystem, path))
        except OSError as error:
            cause = summarize_error(error)
            raise InputError(f"{key}={location} cannot be written: {cause}") from error
        yield filesystem, probe_path


def _check_worker_nodes(
    cluster: Cluster, probe_files: Mapping[str, tuple[Any, str]], read_locations: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    import ray

    check_remotely = ray.remote(num_cpus=0)(_find_access_problems)
    tasks = {
        node["NodeManagerAddress"]: check_remotely.options(
            label_selector={"ray.io/node-id": node["NodeID"]}
        ).remote(dict(probe_files), dict(read_locations))
        for node in cluster.list_alive_nodes()
        if node["Resources"].get("CPU")
    }
    return {address: cluster.get_task_result(task) for address, task in tasks.items()}


def _find_access_problems(
    probe_files: Mapping[str, tuple[Any, str]], read_locations: Mapping[str, str]
) -> dict[str, str]:
    problems = {
        key: "does not have this directory"
        for key, path in read_locations.items()
        if not Path(path).is_dir()
    }
    for key, (filesystem, path) in probe_files.items():
        try:
            # Open the file instead of listing it, since a network file system caches listings.
            filesystem.open_input_stream(path).close()
            filesystem.open_output_stream(path).close()
        except FileNotFoundError:
            problems[key] = "cannot read what the driver writes there"
        except OSError as error:
            problems[key] = f"cannot write there ({summarize_error(error)})"
    return problems
