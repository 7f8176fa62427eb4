"""A stage that measures how far a predictor's labels depend on its explanations."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from dinex.config.study import FaithfulnessConfig
from dinex.data.sampling import sample_rows
from dinex.data.schema import Completion, ExplanationSet, Row, Task
from dinex.evaluation.faithfulness import (
    InterventionResult,
    relabel_with_predictions,
    run_interventions,
    summarize_faithfulness,
)
from dinex.evaluation.schema import FaithfulnessMetrics
from dinex.evaluation.text_metrics import sample_row_predictions
from dinex.hardware import Hardware
from dinex.inference.schema import Prediction
from dinex.models.config import PredictorConfig
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.stages.batch_inference import BatchInferenceStage
from dinex.pipeline.stages.predict import PredictStage, decode_explained_rows
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import Shard, create_shards
from dinex.training.config import TrainingConfig
from dinex.training.learning_rates import resolve_predictor_rate

if TYPE_CHECKING:
    from dinex.inference.label_predictor import BasePredictor

ExplainedRow = tuple[Row, ExplanationSet]


@dataclass(frozen=True)
class FaithfulnessEvaluator:
    """Runs the interventions on a predictor, and trains the `simulator` if there is one."""

    task: Task
    predictor: PredictorConfig
    simulator: ModelSource | None
    training: TrainingConfig

    @classmethod
    def from_config(
        cls,
        config: FaithfulnessConfig,
        task: Task,
        predictor: PredictorConfig,
        hardware: Hardware,
        resolve_model: Callable[[str], ModelSource] = ModelSource.from_name,
    ) -> FaithfulnessEvaluator:
        simulator = resolve_model(config.simulator) if config.simulator else None
        training = config.training.resolve_defaults(hardware)
        if simulator:
            training = resolve_predictor_rate(training, simulator)
        return cls(task, predictor, simulator, training)

    def validate_inputs(self, rows: Sequence[Row]) -> None:
        from dinex.pipeline.stages.preflight import check_predictor

        if self.simulator:
            simulator_config = replace(self.predictor, kind="bp")
            check_predictor(self.simulator, self.task, simulator_config, 1, [rows])

    def __call__(
        self, predictor: BasePredictor, items: Sequence[ExplainedRow], device: str
    ) -> list[InterventionResult | None]:
        """Return each item's result, or None for an unreadable row, which has no explanations."""
        is_readable = [bool(explanation_set.explanations) for _, explanation_set in items]
        readable_items = list(itertools.compress(items, is_readable))
        if not readable_items:
            return [None] * len(items)
        results = iter(self._evaluate_items(predictor, readable_items, device))
        return [next(results) if has_result else None for has_result in is_readable]

    def _evaluate_items(
        self, predictor: BasePredictor, items: Sequence[ExplainedRow], device: str
    ) -> list[InterventionResult]:
        from dinex.evaluation.simulator import run_simulator

        results = run_interventions(predictor.predict_unchecked, items)
        if not self.simulator:
            return results
        simulations = run_simulator(
            self.simulator.fetch_files(),
            relabel_with_predictions([row for row, _ in items], results),
            self.task,
            self.predictor.max_input_tokens,
            self.training,
            device,
        )
        pairs = zip(results, simulations, strict=True)
        return [result | {"simulated": simulation} for result, simulation in pairs]


class FaithfulnessStage(MapStage):
    """Evaluates a sample of the rows that `predictions` predicted.

    `task` and `predictor_config` are that predictor's. The sample is one shard, since the
    simulator learns from all its rows.
    """

    def __init__(
        self,
        predictions: PredictStage | BatchInferenceStage,
        task: Task,
        predictor_config: PredictorConfig,
        config: FaithfulnessConfig,
    ) -> None:
        context, self._predictions = predictions.context, predictions
        self._rows = sample_rows(predictions.rows, config.rows, 0)
        self._evaluator = evaluator = FaithfulnessEvaluator.from_config(
            config, task, predictor_config, context.cluster.hardware, context.resolve_model
        )
        self._get_predictor_directory: Callable[[], Path]
        if isinstance(predictions, PredictStage):
            upstream = predictions.predictor.artifact
            self._get_predictor_directory = upstream.get_local_model
        else:
            upstream = predictions.artifact
            self._get_predictor_directory = predictions.saved_model.get_predictor_directory
        artifact = keys.get_faithfulness_artifact(
            context.store, upstream, evaluator.simulator, evaluator.training
        )
        size = f"{len(self._rows):,} rows"
        super().__init__(context, "Probe faithfulness", size, artifact, [predictions])

    def validate_inputs(self) -> None:
        self._evaluator.validate_inputs(self._rows)

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        return [self._evaluator.simulator] if self._evaluator.simulator else []

    def list_local_directories(self) -> Sequence[str]:
        return self._predictions.list_local_directories()

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return self._predictions.list_loaded_models()

    def iter_shards(self) -> Iterator[Shard]:
        return create_shards(self._rows, len(self._rows))

    def iter_input_shards(self) -> Iterator[Shard]:
        stage = self._predictions
        # Only a model with a predictor has this stage, so there is no Interpretation.
        predictions = cast(Iterator[Prediction], stage.iter_predictions())
        row_predictions = zip(stage.rows, predictions, strict=True)
        items = [
            (row, ExplanationSet(tuple(map(Completion, prediction["explanations"]))))
            for row, prediction in sample_row_predictions(row_predictions, len(self._rows))
        ]
        return create_shards(items, len(self._rows), self._rows)

    def create_worker_factory(self) -> _EvaluatorFactory:
        return _EvaluatorFactory(self._get_predictor_directory, self._evaluator)

    def load_metrics(self) -> FaithfulnessMetrics | None:
        return summarize_faithfulness(self._rows, list(self.iter_results()))


@dataclass(frozen=True)
class _EvaluatorFactory:
    get_predictor_directory: Callable[[], Path]
    evaluator: FaithfulnessEvaluator

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.inference.loading import create_predictor

        evaluator, device = self.evaluator, allocation.device
        directory = self.get_predictor_directory()
        predictor = create_predictor(directory, evaluator.task, evaluator.predictor, device)
        return lambda items: evaluator(predictor, decode_explained_rows(items), device)
