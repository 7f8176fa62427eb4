"""Serve models on this machine, on an embedded Ray, until a signal is received."""

import logging
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import uvloop

from dinex.data.formats.delimited import Record
from dinex.errors import InputError, RunError
from dinex.models.model_directory import ModelDirectory
from dinex.runtime.cluster import Cluster
from dinex.runtime.environment import is_loopback, override_environment
from dinex.runtime.resources import ResourcesConfig
from dinex.serving.config import (
    RequestLimits,
    ServeConfig,
    check_engines,
    load_examples,
    parse_model_arguments,
    read_server_key,
)
from dinex.serving.signal_isolation import run_in_new_process_group

if TYPE_CHECKING:
    from dinex.serving.model_client import ModelClient


_SERVE_ENVIRONMENT = {
    "RAY_SERVE_LOG_TO_STDERR": "0",
    # Each avoids a thread switch. No replica blocks its event loop.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}


def serve_locally(
    models: Sequence[str],
    host: str,
    port: int,
    engine: str,
    precision: str | None,
    examples_file: str | None,
) -> int:
    """Serve `models`, each given as [NAME=]MODEL, and return the exit status.

    `port` 0 selects a free port. `engine` and `precision` apply to generation.
    """
    api_key = read_server_key(required=not is_loopback(host))
    config = ServeConfig(
        models=parse_model_arguments(models),
        engine=engine,
        precision=precision,
        examples=examples_file,
    )
    directories = {
        name: ModelDirectory.from_location(location) for name, location in config.models.items()
    }
    check_engines(config, directories.values())
    examples = load_examples(config, directories)
    # Fail on an unavailable port before the models load. It stays closed until they have loaded.
    _open_listener(host, port).close()

    def run_server(mark_started: Callable[[], threading.Event]) -> None:
        with override_environment(_SERVE_ENVIRONMENT), Cluster(ResourcesConfig()) as cluster:
            # Ray also counts a GPU whose driver is too old for torch.
            gpu_count = sum(node.gpu_count for node in cluster.nodes)
            if gpu_count and cluster.hardware.device != "cuda":
                gpu_count = 0
            clients = _deploy_models(config, directories, examples, gpu_count)
            server_coroutine = _serve_models(
                clients, config.limits, api_key, host, port, mark_started
            )
            uvloop.run(server_coroutine)

    return run_in_new_process_group(run_server)


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def _deploy_models(
    config: ServeConfig,
    directories: Mapping[str, ModelDirectory],
    examples: Mapping[str, list[Record]],
    gpu_count: int,
) -> dict[str, ModelClient]:
    """Start each deployment as an application with no route, and return when all have loaded."""
    from ray import serve

    from dinex.serving.app import bind_replicas
    from dinex.serving.model_client import ModelClient

    logging.getLogger("ray.serve").disabled = True
    replicas = bind_replicas(config, directories, is_embedded=True, gpu_count=gpu_count)
    targets = {
        (name, role): serve.RunTarget(application, f"{name}-{role}", route_prefix=None)
        for name, applications in replicas.items()
        for role, application in applications.items()
    }
    try:
        serve.start(proxy_location="Disabled", logging_config={"enable_access_log": False})
        handles = dict(zip(targets, serve.run_many(list(targets.values())), strict=True))
    except RuntimeError as error:
        failures = (
            deployment.message
            for application in serve.status().applications.values()
            for deployment in application.deployments.values()
        )
        causes = [line for text in (str(error), *failures) for line in text.splitlines()]
        cause = next((line for line in reversed(causes) if "Error: " in line), causes[0])
        raise RunError(f"the server did not start: {cause.strip()}") from error
    clients, limits = {}, config.limits
    for name, directory in directories.items():
        role_handles = {role: handles[name, role] for role in replicas[name]}
        clients[name] = ModelClient(
            name, directory.manifest, directory.hash, examples[name], role_handles, limits
        )
    return clients


async def _serve_models(
    models: Mapping[str, ModelClient],
    limits: RequestLimits,
    api_key: str | None,
    host: str,
    port: int,
    mark_started: Callable[[], threading.Event],
) -> None:
    from dinex.serving.http_server import serve_http
    from dinex.serving.routes import Api

    api = Api(models, limits)
    app = api.create_app(api_key, loopback=is_loopback(host))
    # A handle connects to its replicas on first use, which no request should wait for.
    await api.readiness.is_ready()
    listener, stop_requested = _open_listener(host, port), mark_started()
    address = f"[{host}]" if ":" in host else host
    url = f"http://{address}:{listener.getsockname()[1]}"
    # `Cluster` has redirected sys.stdout.
    print(f"Serving {', '.join(models)} at {url}", file=sys.__stdout__, flush=True)
    await serve_http(api, app, listener, stop_requested)
