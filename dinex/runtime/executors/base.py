"""The interface between a stage and the process, actor or cluster that does its work."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.store import Artifact
from dinex.training.context import MemoryConfig, TrainingProgress, WorkerContext

# Maps a shard's items, as JSON values, to one result for each.
ShardFunction = Callable[[Sequence[Any]], Sequence[Any]]
TrainFunction = Callable[[WorkerContext], None]

# Prefixes of error messages, which are the same on every executor.
TRAINING_FAILURE = "a worker failed"
LOADING_FAILURE = "the model failed to load"
SHARD_FAILURE = "a shard failed"


class WorkerFactory(Protocol):
    """A picklable description of a worker. Each worker process calls `create_worker` once."""

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        """Load the worker's models on `allocation.device`."""


@dataclass(frozen=True)
class TrainRequest:
    """Call `function` on every training worker. It must resume from its own checkpoint."""

    artifact: Artifact
    function: TrainFunction
    memory: MemoryConfig
    show_progress: Callable[[TrainingProgress], None]
    """Called in the driver."""


@dataclass(frozen=True)
class MapRequest:
    """Compute the shards `shard_names`, whose items are already enqueued in `artifact`."""

    artifact: Artifact
    shard_names: Sequence[str]
    worker_factory: WorkerFactory
    resource_request: ResourceRequest


class Executor(Protocol):
    """Makes one attempt at a request. Raises `WorkerLostError` if another attempt may succeed."""

    def run_training(self, request: TrainRequest) -> None: ...

    def map_shards(self, request: MapRequest) -> Generator[str]:
        """Yield each shard's name once its results are stored. Closing cancels the others."""
