"""A stage that computes one result for each row, in resumable shards."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dinex.models.sources import ModelSource
from dinex.pipeline.stage import Stage
from dinex.runtime.executors.base import WorkerFactory
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.memory_estimates import describe_inference_resources
from dinex.runtime.resources import ResourceRequest
from dinex.storage.shards import Shard, are_shards_complete, iter_shard_results


class MapStage(Stage):
    """It is complete when its shards are. Other map stages may store shards in its artifact."""

    @abstractmethod
    def iter_shards(self) -> Iterable[Shard]:
        """Return the shards with their final names. The dependencies need not be complete."""

    def iter_input_shards(self) -> Iterable[Shard]:
        """Return the same shards with the workers' items, which may come from the dependencies."""
        return self.iter_shards()

    @abstractmethod
    def create_worker_factory(self) -> WorkerFactory: ...

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        """Return the pretrained model and precision of each network that a worker loads."""
        return ()

    def get_resource_request(self) -> ResourceRequest:
        return ResourceRequest()

    def is_cached(self) -> bool:
        return are_shards_complete(self.artifact, self.iter_shards())

    def describe_resources(self) -> str:
        gpu_count = int(self.context.cluster.hardware.device == "cuda")
        resources = self.context.job.resources
        return describe_inference_resources(self.list_loaded_models(), resources, gpu_count)

    def compute_artifact(self, dispatcher: Dispatcher) -> None:
        completed_names = dispatcher.map_shards(
            self.title,
            self.artifact,
            self.iter_input_shards(),
            self.create_worker_factory(),
            self.get_resource_request(),
        )
        for _ in completed_names:
            pass

    def iter_results(self) -> Iterator[Any]:
        """Return one stored JSON value for each row, in order."""
        return iter_shard_results(self.artifact, (shard.name for shard in self.iter_shards()))
