"""The Serve deployments: one for each network of each model, and the ingress of a Serve file."""

import math
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve import Application
from ray.serve.config import BackpressureConfig

from dinex.models.manifest import Manifest
from dinex.models.model_directory import ModelDirectory
from dinex.serving.config import (
    SPARE_REQUESTS,
    RequestLimits,
    ServeConfig,
    check_engines,
    load_examples,
    read_server_key,
)
from dinex.serving.errors import RETRY_SECONDS
from dinex.serving.model_client import ModelClient
from dinex.serving.replica import Replica, ReplicaConfig, Role
from dinex.serving.routes import Api


@serve.ingress()
class Ingress:
    """The HTTP deployment. `models` maps a name to its manifest, hash, examples and handles."""

    def __init__(
        self, models: Mapping[str, tuple[Manifest, str, Any, Any]], limits: RequestLimits
    ) -> None:
        self._api_key = read_server_key(required=True)
        clients = {
            name: ModelClient(name, *arguments, limits) for name, arguments in models.items()
        }
        self._api = Api(clients, limits)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.create_app(self._api_key, loopback=False)


def build(config: ServeConfig) -> Application:
    """Build the application of a Serve file from its `args`.

    The API key is always required, since the address that Serve's proxy binds is unknown here.
    """
    limits = config.limits
    directories = {
        name: ModelDirectory.from_location(location) for name, location in config.models.items()
    }
    check_engines(config, directories.values())
    replicas = bind_replicas(config, directories, is_embedded=False)
    examples = load_examples(config, directories)
    models = {
        name: (directory.manifest, directory.hash, examples[name], replicas[name])
        for name, directory in directories.items()
    }
    ingress: Any = serve.deployment(
        Ingress,
        name="ingress",
        max_ongoing_requests=limits.queued_rows * len(models) + SPARE_REQUESTS,
        max_queued_requests=SPARE_REQUESTS,
        backpressure_config=BackpressureConfig(retry_after_s=RETRY_SECONDS),
        ray_actor_options={"num_cpus": 0},
        **_get_common_options(limits),
    )
    application: Application = ingress.bind(models, limits)
    return application


def bind_replicas(
    config: ServeConfig,
    directories: Mapping[str, ModelDirectory],
    *,
    is_embedded: bool,
    gpu_count: int = 0,
) -> dict[str, dict[str, Application]]:
    """Return the deployments of each model, by name and then by role.

    Replicas reserve no CPU, so that any number fit, and they share `gpu_count` GPUs. With
    `is_embedded`, they listen only on loopback.
    """
    replica_count = sum(len(_list_roles(directory.manifest)) for directory in directories.values())
    gpu_fraction = 1000 // math.ceil(replica_count / gpu_count) / 1000 if gpu_count else 0
    replicas: dict[str, dict[str, Application]] = {}
    for name, directory in directories.items():
        replicas[name] = {
            role: serve.deployment(
                Replica,
                name=f"{name}-{role}",
                # `ModelClient` bounds the queue. Serve's limit would also cap the batch size.
                max_ongoing_requests=config.limits.queued_rows + SPARE_REQUESTS,
                ray_actor_options={"num_cpus": 0, "num_gpus": gpu_fraction},
                **_get_common_options(config.limits),
            ).bind(
                ReplicaConfig(
                    role,
                    config.models[name],
                    directory.hash,
                    config.engine,
                    config.precision,
                    is_embedded,
                )
            )
            for role in _list_roles(directory.manifest)
        }
    return replicas


def _get_common_options(limits: RequestLimits) -> dict[str, Any]:
    return {
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": limits.seconds,
        "health_check_period_s": 1,
        "logging_config": {"enable_access_log": False},
        "max_constructor_retry_count": 2,
    }


def _list_roles(manifest: Manifest) -> list[Role]:
    if manifest.layers:
        return ["layers"]
    return ["generator", "predictor"] if manifest.generator else ["predictor"]
