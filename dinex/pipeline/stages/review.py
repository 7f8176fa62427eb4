"""The stage that checks the test rows' explanations, and replaces those that fail."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dinex.data.schema import Row, Task
from dinex.inference.review import ExplanationReviewer
from dinex.models.config import PredictorConfig
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.stages.entailment import HeadFitStage
from dinex.pipeline.stages.explain import ExplainerFactory, ExplainStage
from dinex.pipeline.stages.predict import PredictStage
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.shards import Shard, create_shards
from dinex.storage.store import Artifact

# Only the rows that fail are generated again, so a larger shard keeps those batches full.
_SHARD_MULTIPLIER = 2


class ReviewStage(MapStage):
    """Its results are the uncalibrated `predictions`, as reviewed by `checker`."""

    def __init__(
        self,
        context: RunContext,
        predictions: PredictStage,
        explain_stage: ExplainStage,
        checker: HeadFitStage,
    ) -> None:
        self._predictions, self._explain_stage, self.checker = predictions, explain_stage, checker
        artifact = keys.get_review_artifact(
            context.store,
            predictions.artifact,
            checker.artifact,
            context.job.check.attempts,
            explain_stage.retry_key,
        )
        size, dependencies = predictions.size_description, [predictions, checker]
        super().__init__(context, "Check the explanations", size, artifact, dependencies)

    def validate_inputs(self) -> None:
        self._explain_stage.validate_inputs()

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        return self._explain_stage.list_pretrained_models()

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return [*self._explain_stage.list_loaded_models(), (self.checker.source, "fp32")]

    def get_resource_request(self) -> ResourceRequest:
        return replace(self._explain_stage.get_resource_request(), has_model=True)

    def iter_shards(self) -> Iterator[Shard]:
        return self._create_shards(self._predictions.rows)

    def iter_input_shards(self) -> Iterator[Shard]:
        rows = map(Row.strip_annotations, self._predictions.rows)
        return self._create_shards(zip(rows, self._predictions.iter_raw_predictions(), strict=True))

    def create_worker_factory(self) -> _ReviewerFactory:
        return _ReviewerFactory(
            self._explain_stage.create_explainer_factory(),
            self.checker.artifact,
            self.checker.inputs.task,
            self.checker.inputs.config,
            self.context.job.check.attempts,
        )

    def _create_shards(self, items: Iterable[object]) -> Iterator[Shard]:
        identities = map(Row.strip_annotations, self._predictions.rows)
        return create_shards(items, _SHARD_MULTIPLIER * self._explain_stage.shard_rows, identities)


@dataclass(frozen=True)
class _ReviewerFactory:
    explainer_factory: ExplainerFactory
    checker: Artifact
    task: Task
    config: PredictorConfig
    max_attempts: int

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.inference.entailment_model import EntailmentModel

        explainer = self.explainer_factory.create_explainer(allocation)
        directory = self.checker.get_local_model()
        checker = EntailmentModel(directory, self.task, self.config, allocation.device)
        reviewer = ExplanationReviewer(checker.check_explanations, explainer, self.max_attempts)
        return lambda items: reviewer(
            [(Row.from_dict(row), prediction) for row, prediction in items], can_retry=True
        )
