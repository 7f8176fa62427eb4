"""Run a stage's work on the selected executor, with a progress bar and restarts."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from dinex.errors import DeviceMemoryError, InputError, RunError
from dinex.progress import create_progress_bar
from dinex.runtime.cluster import Cluster
from dinex.runtime.executors.base import (
    Executor,
    MapRequest,
    TrainFunction,
    TrainRequest,
    WorkerFactory,
)
from dinex.runtime.executors.selection import JobSize, Workload, select_executor
from dinex.runtime.failures import iter_attempts
from dinex.runtime.resources import TRAINING_REQUEST, ResourceRequest, ResourcesConfig
from dinex.storage.shards import Shard, enqueue_shards
from dinex.storage.store import Artifact
from dinex.training.context import MemoryConfig, TrainingProgress

log = logging.getLogger(__name__)

_MIN_MICRO_BATCH_TOKENS = 128


@dataclass(frozen=True)
class Dispatcher:
    """Gives each stage `resources` on `cluster`. With a `job_size`, a small job starts no Ray."""

    cluster: Cluster
    resources: ResourcesConfig
    job_size: JobSize | None = None
    is_resumable: bool = True
    """False if the store is deleted when the command fails."""
    log_step: Callable[[str, TrainingProgress], None] = lambda _title, _progress: None
    """Receives a training stage's title and its latest step."""

    def run_training(self, title: str, artifact: Artifact, function: TrainFunction) -> None:
        """Call `function` on every worker, and again after a lost worker or a full GPU."""
        try:
            memory = self.resources.resolve_memory_config(self.cluster.hardware)
            workload = Workload(
                self.resources, TRAINING_REQUEST, self.job_size, uses_deepspeed=bool(memory.zero)
            )
            executor = select_executor(workload, self.cluster)
            while True:
                try:
                    return self._train_with_restarts(title, executor, artifact, function, memory)
                except DeviceMemoryError as error:
                    memory = _halve_micro_batch(memory, error)
        except (InputError, RunError) as error:
            raise type(error)(f"{title}: {error}") from error

    def _train_with_restarts(
        self,
        title: str,
        executor: Executor,
        artifact: Artifact,
        function: TrainFunction,
        memory: MemoryConfig,
    ) -> None:
        for attempt in iter_attempts(self.resources.restarts):
            with attempt, create_progress_bar(title, "step") as progress_bar:
                show_progress = functools.partial(
                    _show_progress, progress_bar, functools.partial(self.log_step, title)
                )
                executor.run_training(TrainRequest(artifact, function, memory, show_progress))

    def map_shards(
        self,
        title: str,
        artifact: Artifact,
        shards: Iterable[Shard],
        worker_factory: WorkerFactory,
        resource_request: ResourceRequest,
    ) -> Generator[str]:
        """Yield each shard's name, in order, once `artifact` has its results.

        Complete shards are not recomputed. Closing the generator cancels the remaining ones.
        """
        names, pending_row_counts = enqueue_shards(artifact, shards)
        request = MapRequest(artifact, list(pending_row_counts), worker_factory, resource_request)
        row_count = sum(pending_row_counts.values())
        with ExitStack() as stack:
            completed_names = stack.enter_context(closing(self._compute_shards(request, row_count)))
            if pending_row_counts:
                progress_bar = stack.enter_context(create_progress_bar(title, "row", row_count))
            for name in names:
                while name in pending_row_counts:
                    try:
                        progress_bar.update(pending_row_counts.pop(next(completed_names)))
                    except RunError as error:
                        raise RunError(self._describe_map_failure(title, error)) from error
                yield name

    def _compute_shards(self, request: MapRequest, row_count: int) -> Generator[str]:
        shard_count = len(request.shard_names)
        workload = Workload(
            self.resources, request.resource_request, self.job_size, shard_count, row_count
        )
        executor = select_executor(workload, self.cluster)
        # On one machine, whatever killed a worker would kill its replacement too.
        max_restarts = self.resources.restarts if self.cluster.address else 0
        remaining_names = dict.fromkeys(request.shard_names)
        for attempt in iter_attempts(max_restarts):
            remaining_request = dataclasses.replace(request, shard_names=list(remaining_names))
            with attempt, closing(executor.map_shards(remaining_request)) as completed_names:
                for name in completed_names:
                    del remaining_names[name]
                    yield name

    def _describe_map_failure(self, title: str, error: RunError) -> str:
        message = f"{title}: {str(error).rstrip('.')}."
        if self.is_resumable:
            message += " Finished shards are kept, and the same command resumes from them."
        return message


def _halve_micro_batch(memory: MemoryConfig, error: DeviceMemoryError) -> MemoryConfig:
    """The whole stage restarts, since one rank cannot repeat a pass that the others have joined."""
    token_count = memory.micro_batch_tokens // 2
    if token_count < _MIN_MICRO_BATCH_TOKENS:
        raise RunError(
            f"{error}. Smaller micro-batches cannot help; set resources.activation_checkpointing, "
            "resources.zero=3 with more workers, or generator.lora.rank"
        ) from error
    log.info("A GPU is out of memory; resuming with resources.micro_batch_tokens=%d", token_count)
    return dataclasses.replace(memory, micro_batch_tokens=token_count)


def _show_progress(
    progress_bar: Any, log_step: Callable[[TrainingProgress], None], progress: TrainingProgress
) -> None:
    if progress.step > progress_bar.n:
        log_step(progress)
        progress_bar.total = progress.step_count
        progress_bar.set_postfix(loss=f"{progress.loss:.3f}", refresh=False)
        progress_bar.update(progress.step - progress_bar.n)
