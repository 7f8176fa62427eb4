"""Compute shards on a pool of Ray Data actors."""

import logging
import pickle
import warnings
from collections.abc import Generator
from contextlib import closing
from typing import Any

from dinex.heartbeat import heartbeat
from dinex.runtime.environment import CPU_MODEL_ENVIRONMENT
from dinex.runtime.executors.base import LOADING_FAILURE, SHARD_FAILURE, MapRequest, WorkerFactory
from dinex.runtime.failures import capture_error, create_worker_error
from dinex.runtime.process_tuning import increase_gc_threshold
from dinex.runtime.resources import WorkerAllocation
from dinex.runtime.watchdog import StatusReporter
from dinex.storage.shards import process_shard
from dinex.storage.store import Artifact


def map_on_ray(request: MapRequest, allocation: WorkerAllocation, watchdog: Any) -> Generator[str]:
    """Yield each shard's name when it is complete. The actors report to the actor `watchdog`."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # No named parameter replaces `max_restarts` yet; pyproject.toml keeps Ray below its removal.
    warnings.filterwarnings("ignore", message="`ray_remote_args` is deprecated")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    has_model = request.resource_request.has_model
    max_concurrent_shards = request.resource_request.max_concurrent_shards
    runtime_env = {}
    if has_model and max_concurrent_shards == 1 and not allocation.gpu_count:
        runtime_env = {"env_vars": CPU_MODEL_ENVIRONMENT}
    names = list(request.shard_names)
    # Items in memory need no read task, which a pool that holds every CPU would starve.
    dataset = ray.data.from_items(names, override_num_blocks=len(names)).map_batches(
        _ShardActor,
        fn_constructor_args=(
            request.artifact,
            request.worker_factory,
            allocation,
            has_model,
            watchdog,
        ),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(
            size=allocation.worker_count,
            max_tasks_in_flight_per_actor=max_concurrent_shards,
            max_concurrent_calls_per_actor=max_concurrent_shards,
            enable_true_multi_threading=max_concurrent_shards > 1,
        ),
        num_cpus=allocation.cpu_count,
        num_gpus=allocation.gpu_count,
        runtime_env=runtime_env,
        # Otherwise a shard that kills its actor is retried indefinitely.
        max_restarts=0,
    )
    try:
        with closing(iter(dataset.iter_rows())) as results:  # type: ignore[type-var]
            for result in results:
                if shard_error := pickle.loads(result["error"]):
                    raise shard_error
                yield str(result["item"])
    except ray.exceptions.RayError as error:
        raise create_worker_error(error, ray.get(watchdog.get_kill_reason.remote())) from error


class _ShardActor:
    """Returns an error as a value, since Ray Data would wrap it and log its traceback."""

    def __init__(
        self,
        artifact: Artifact,
        worker_factory: WorkerFactory,
        allocation: WorkerAllocation,
        has_model: bool,
        watchdog: Any,
    ) -> None:
        self._artifact = artifact
        increase_gc_threshold()
        with heartbeat.extend_timeout():
            self._reporter = StatusReporter(watchdog)
            with self._reporter.monitor_task():
                if has_model:
                    import torch

                    torch.set_num_threads(allocation.cpu_count)
                create_worker = worker_factory.create_worker
                self._worker = capture_error(LOADING_FAILURE, create_worker, allocation)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        error: Exception | None
        if isinstance(self._worker, Exception):
            error = self._worker
        else:
            (name,) = batch["item"]
            with self._reporter.monitor_task():
                error = capture_error(
                    SHARD_FAILURE, process_shard, self._artifact, name, self._worker
                )
        return {"item": batch["item"], "error": [pickle.dumps(error)]}
