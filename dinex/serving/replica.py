"""The replica of one of a model's networks, which batches rows across requests."""

import asyncio
import importlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import ray
from ray import serve

from dinex.engines.saved_generator import select_engine
from dinex.hardware import Hardware
from dinex.models.config import WeightLayout
from dinex.models.model_directory import ModelDirectory
from dinex.runtime.process_tuning import increase_gc_threshold
from dinex.serving.batching import (
    BatchFunction,
    BatchOptions,
    PendingRequest,
    RequestResult,
    ReviewOptions,
    process_batch,
)
from dinex.serving.config import BATCH_ROWS

Role = Literal["generator", "predictor", "layers"]
# Generation is slow enough to justify waiting for a larger batch. An encoder's pass is not.
_BATCH_WAIT_SECONDS = {"generator": 0.01, "predictor": 0.0, "layers": 0.0}


@dataclass(frozen=True)
class ReplicaConfig:
    """Selects the network `role` of the model at `location`, which must have `model_hash`.

    With `is_embedded`, the replica listens only on loopback.
    """

    role: Role
    location: str
    model_hash: str
    engine: str
    precision: str | None
    is_embedded: bool


def _count_items(requests: Sequence[PendingRequest]) -> int:
    return sum(len(request.items) for request in requests)


class Replica:
    """Loads the network that `config` selects, and runs it on one inference thread."""

    def __init__(self, config: ReplicaConfig) -> None:
        if config.is_embedded:
            _bind_grpc_to_loopback()
        # The event loop stays free to queue requests and to receive cancellations.
        self._executor = ThreadPoolExecutor(1)
        assigned_resources = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
        self._batch_function = self._executor.submit(
            _load_batch_function, config, assigned_resources
        ).result()
        self._process_requests.set_batch_wait_timeout_s(_BATCH_WAIT_SECONDS[config.role])  # type: ignore[attr-defined]

    async def __call__(self, items: Sequence[Any], options: BatchOptions) -> RequestResult:
        request = PendingRequest(items, options)
        try:
            return await self._process_requests(request)
        finally:
            request.is_active = False

    async def is_ready(self) -> bool:
        """Return True. Serve routes calls to a replica only after its constructor has returned."""
        return True

    @serve.batch(max_batch_size=BATCH_ROWS, batch_size_fn=_count_items)
    async def _process_requests(self, requests: list[PendingRequest]) -> list[RequestResult]:
        return await asyncio.wrap_future(
            self._executor.submit(process_batch, self._batch_function, requests)
        )


def _bind_grpc_to_loopback() -> None:
    """After the constructor, Serve starts a gRPC server on `[::]:0`, an address with no setting."""
    replica_module: Any = importlib.import_module("ray.serve._private.replica")
    add_port = replica_module.add_port_to_grpc_server
    replica_module.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def _load_batch_function(
    config: ReplicaConfig, assigned_resources: dict[str, float]
) -> BatchFunction:
    increase_gc_threshold()
    import torch

    from dinex.inference.loading import load_interpreter, load_label_predictor

    # A replica that reserves no CPU shares all of them.
    torch.set_num_threads(int(assigned_resources.get("CPU", 0)) or len(os.sched_getaffinity(0)))
    device = "cuda" if assigned_resources.get("GPU") else "cpu"
    model_directory = ModelDirectory.from_location(config.location, expected_hash=config.model_hash)
    if config.role == "layers":
        return load_interpreter(model_directory, device, WeightLayout.REQUESTS)
    if config.role == "predictor":
        return load_label_predictor(model_directory, device, WeightLayout.REQUESTS)
    return _load_generator(model_directory, config, device)


def _load_generator(model: ModelDirectory, config: ReplicaConfig, device: str) -> BatchFunction:
    """The checker is loaded here too, so that all attempts for a row need only one call."""
    from dinex.inference.loading import load_explainer, load_reviewer

    engine = None
    if not model.manifest.endpoint:
        hardware = Hardware.detect_local(use_gpu=device == "cuda")
        engine = select_engine(model, config.engine, config.precision, hardware)
    explainer = load_explainer(model, engine, device, WeightLayout.REQUESTS)
    reviewer = load_reviewer(model, explainer, device)

    def process_items(items: Sequence[Any], options: BatchOptions) -> Sequence[Any]:
        if isinstance(options, ReviewOptions):
            assert reviewer
            return reviewer(items, can_retry=options.can_retry)
        return explainer(items)

    return process_items
