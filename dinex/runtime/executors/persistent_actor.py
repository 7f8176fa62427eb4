"""Run successive stages on one Ray actor, for stages with one CPU worker on an embedded Ray.

Ray Train and Ray Data start new processes for each stage, and on a laptop their imports take
longer than most stages do.
"""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from dinex.heartbeat import heartbeat
from dinex.runtime.actor_pool import STATUS_GROUP, PersistentActorPool
from dinex.runtime.executors.base import (
    LOADING_FAILURE,
    SHARD_FAILURE,
    TRAINING_FAILURE,
    MapRequest,
    ShardFunction,
    TrainFunction,
    TrainRequest,
    WorkerFactory,
)
from dinex.runtime.failures import capture_error, create_worker_error
from dinex.runtime.process_tuning import increase_gc_threshold, trim_heap
from dinex.runtime.resources import WorkerAllocation
from dinex.runtime.watchdog import Watchdog, WorkerStatus
from dinex.storage.shards import process_shard
from dinex.storage.store import Artifact
from dinex.training.context import MemoryConfig, TrainingProgress, WorkerContext

_POLL_SECONDS = 0.5


class PersistentActor:
    """The worker process. Its tasks return their error, for the driver to raise."""

    def __init__(self) -> None:
        self._thread_count, self._is_running = 1, False
        self._shard_function: ShardFunction | None = None
        self._progress: TrainingProgress | None = None
        increase_gc_threshold()

    def run_training(
        self, function: TrainFunction, memory: MemoryConfig, allocation: WorkerAllocation
    ) -> Exception | None:
        self._thread_count = allocation.cpu_count
        context = WorkerContext(report_progress=self._set_progress, memory=memory)
        return self._run_task(TRAINING_FAILURE, functools.partial(function, context))

    def load_worker(self, factory: WorkerFactory, allocation: WorkerAllocation) -> Exception | None:
        def create_worker() -> None:
            with heartbeat.extend_timeout():
                self._shard_function = factory.create_worker(allocation)

        self._thread_count = allocation.cpu_count
        return self._run_task(LOADING_FAILURE, create_worker)

    def process_shard(self, artifact: Artifact, name: str) -> Exception | None:
        assert self._shard_function is not None
        task = functools.partial(process_shard, artifact, name, self._shard_function)
        return self._run_task(SHARD_FAILURE, task)

    def get_status(self) -> WorkerStatus:
        # Ray unpickles a task's arguments before the task starts, which imports their modules.
        if not self._is_running:
            return WorkerStatus(is_loading=True)
        idle_seconds = heartbeat.get_idle_seconds()
        return WorkerStatus(idle_seconds, heartbeat.is_timeout_extended, self._progress)

    def release_memory(self) -> None:
        self._shard_function = self._progress = None
        # glibc keeps freed memory in this process, which would accumulate over many stages.
        trim_heap()

    def _set_progress(self, progress: TrainingProgress) -> None:
        self._progress = progress

    def _run_task(self, error_prefix: str, task: Callable[[], None]) -> Exception | None:
        with heartbeat.extend_timeout():
            import torch

            # The count is per thread, and Ray chooses which thread runs a task.
            torch.set_num_threads(self._thread_count)
        self._is_running = True
        try:
            return capture_error(error_prefix, task)
        finally:
            self._is_running = False


@dataclass(frozen=True)
class PersistentActorExecutor:
    """Takes an actor from `actor_pool` for each request, and is its watchdog."""

    actor_pool: PersistentActorPool
    allocation: WorkerAllocation
    stall_timeout_seconds: float

    def run_training(self, request: TrainRequest) -> None:
        with self._acquire_actor() as (actor, watchdog):
            task = actor.run_training.remote(request.function, request.memory, self.allocation)
            _wait_for_task(task, actor, watchdog, request.show_progress)

    def map_shards(self, request: MapRequest) -> Generator[str]:
        with self._acquire_actor() as (actor, watchdog):
            task = actor.load_worker.remote(request.worker_factory, self.allocation)
            _wait_for_task(task, actor, watchdog)
            for name in request.shard_names:
                _wait_for_task(actor.process_shard.remote(request.artifact, name), actor, watchdog)
                yield name

    @contextmanager
    def _acquire_actor(self) -> Iterator[tuple[Any, Watchdog]]:
        with (
            self.actor_pool.acquire_actor(PersistentActor) as actor,
            closing(Watchdog(self.stall_timeout_seconds)) as watchdog,
        ):
            yield actor, watchdog


def _wait_for_task(
    task: Any,
    actor: Any,
    watchdog: Watchdog,
    show_progress: Callable[[TrainingProgress], None] | None = None,
) -> None:
    """Pass the status of `actor` to `watchdog` until `task` ends, and raise the task's error."""
    import ray

    status_task = None
    try:
        watchdog.record_status(actor, WorkerStatus(is_loading=True))
        while not ray.wait([task], timeout=_POLL_SECONDS)[0]:
            if status_task is None:
                status_task = actor.get_status.options(concurrency_group=STATUS_GROUP).remote()
            if ray.wait([status_task], timeout=_POLL_SECONDS / 10)[0]:
                status, status_task = ray.get(status_task), None
                watchdog.record_status(actor, status)
                if show_progress and status.progress:
                    show_progress(status.progress)
        task_error: Exception | None = ray.get(task)
    except ray.exceptions.RayError as error:
        raise create_worker_error(error, watchdog.get_kill_reason()) from error
    finally:
        watchdog.unregister_worker(actor)
    if task_error:
        raise task_error
