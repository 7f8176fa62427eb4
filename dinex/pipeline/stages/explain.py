"""The stage that generates the explanations that a predictor reads, with any kind of generator."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dinex.data.schema import ExplanationSet, Row
from dinex.data.sources.registry import Split
from dinex.inference.explainer import Explainer
from dinex.models.config import GeneratorConfig
from dinex.models.manifest import Manifest
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.train_stage import TrainStage
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import Shard, create_shards, iter_shard_results
from dinex.storage.store import Artifact


class ExplainerFactory(Protocol):
    """A picklable description of a job's generators."""

    def create_explainer(self, allocation: WorkerAllocation) -> Explainer:
        """Load the generators on `allocation.device`."""


class ExplainStage(MapStage):
    """Explains `rows_to_explain`. `generators` are the stages that train generators, by name."""

    shard_rows = 256
    retry_key: object = None
    """Anything outside `artifact`'s key that determines the later attempts."""

    def __init__(
        self,
        context: RunContext,
        artifact: Artifact,
        config: GeneratorConfig,
        rows_to_explain: Mapping[Split, Sequence[Row]],
        generators: Mapping[str, TrainStage],
    ) -> None:
        self.config, self.rows_to_explain, self.generators = config, rows_to_explain, generators
        size = f"{sum(map(len, rows_to_explain.values())):,} rows"
        super().__init__(context, "Explain", size, artifact, list(generators.values()))

    @abstractmethod
    def create_explainer_factory(self) -> ExplainerFactory: ...

    @abstractmethod
    def export_generators(self, directory: Path, manifest: Manifest) -> Manifest:
        """Copy the generators into the model `directory`, and return `manifest` with them."""

    def iter_shards(self) -> Iterator[Shard]:
        for split in self.rows_to_explain:
            yield from self._iter_split_shards(split)

    def create_worker_factory(self) -> _ExplainWorkerFactory:
        return _ExplainWorkerFactory(self.create_explainer_factory())

    def iter_explanations(self, split: Split) -> Iterator[ExplanationSet]:
        names = (shard.name for shard in self._iter_split_shards(split))
        return map(ExplanationSet.from_dict, iter_shard_results(self.artifact, names))

    def _iter_split_shards(self, split: Split) -> Iterator[Shard]:
        rows = self.rows_to_explain[split]
        return create_shards(map(Row.strip_annotations, rows), self.shard_rows)


@dataclass(frozen=True)
class _ExplainWorkerFactory:
    explainer_factory: ExplainerFactory

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        explainer = self.explainer_factory.create_explainer(allocation)
        return lambda rows: explainer(list(map(Row.from_dict, rows)))
