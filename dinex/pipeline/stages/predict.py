"""The stage that predicts a job's test rows, and the calibration of its predictions."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dinex.data.schema import ExplanationSet, Row, Task
from dinex.data.sources.registry import Split
from dinex.inference.calibration import calibrate_prediction
from dinex.inference.readability import complete_stored_predictions
from dinex.inference.schema import InferenceOptions, Prediction
from dinex.models.config import Calibration, PredictorConfig
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.stages.entailment import HeadFitStage
from dinex.pipeline.stages.predictor import PredictorTrainStage
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import Shard, create_shards, iter_shard_results
from dinex.storage.store import Artifact
from dinex.training.calibration import fit_calibration

SHARD_ROWS = 1024


class PredictStage(MapStage):
    """Predicts the test rows of `predictor`, and the validation rows if calibration needs them."""

    def __init__(
        self, context: RunContext, predictor: PredictorTrainStage | HeadFitStage, title: str
    ) -> None:
        section, inputs = context.job.predictor, predictor.inputs
        self.predictor, self.rows = predictor, inputs.rows["test"]
        self._needs_validation = section.calibrate or section.target_accuracy is not None
        self._splits: list[Split] = ["test"]
        if self._needs_validation and isinstance(predictor, PredictorTrainStage):
            self._splits.append("validation")
        # The models whose tokenizers decide whether a row is readable.
        generators = inputs.explain_stage.generators.values() if inputs.explain_stage else ()
        self._model_artifacts = [predictor.artifact, *(stage.artifact for stage in generators)][:2]
        artifact = keys.get_predictions_artifact(context.store, predictor.artifact)
        super().__init__(context, title, f"{len(self.rows):,} rows", artifact, [predictor])

    def validate_inputs(self) -> None:
        if isinstance(self.predictor, PredictorTrainStage):
            self.predictor.validate_model()

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return [(self.predictor.source, "fp32")]

    def iter_shards(self) -> Iterator[Shard]:
        for split in self._splits:
            yield from self._create_shards(split, self.predictor.inputs.rows[split])

    def iter_input_shards(self) -> Iterator[Shard]:
        for split in self._splits:
            explained_rows = self.predictor.inputs.iter_explained_rows(split)
            items = (
                (row.strip_annotations(), explanations) for row, explanations in explained_rows
            )
            yield from self._create_shards(split, items)

    def create_worker_factory(self) -> _PredictorFactory:
        inputs = self.predictor.inputs
        return _PredictorFactory(self._model_artifacts, inputs.task, inputs.config)

    def iter_raw_predictions(self, split: Split = "test") -> Iterator[Prediction]:
        """Return the predictions of `split` before calibration."""
        rows = self.predictor.inputs.rows[split]
        names = (shard.name for shard in self._create_shards(split, rows))
        return complete_stored_predictions(
            rows,
            iter_shard_results(self.artifact, names),
            lambda: [artifact.get_local_model() for artifact in self._model_artifacts],
        )

    def iter_predictions(self) -> Iterator[Prediction]:
        """Return the calibrated predictions of the test rows."""
        for prediction in self.iter_raw_predictions():
            yield calibrate_prediction(prediction, self.calibration)

    @functools.cached_property
    def calibration(self) -> Calibration:
        """It is fitted on first use, which must follow this stage's work."""
        if not self._needs_validation:
            return Calibration()
        predictor, section = self.predictor, self.context.job.predictor
        if isinstance(predictor, HeadFitStage):
            probabilities = predictor.load_validation_probabilities()
        else:
            predictions = self.iter_raw_predictions("validation")
            probabilities = [prediction["probabilities"] for prediction in predictions]
        labels = [str(row.label) for row in predictor.inputs.rows["validation"]]
        # An entailment predictor's heads are already scaled to fit these rows.
        fits_temperature = section.calibrate and isinstance(predictor, PredictorTrainStage)
        return fit_calibration(
            probabilities, labels, section.target_accuracy, fits_temperature=fits_temperature
        )

    def _create_shards(self, split: Split, items: Iterable[object]) -> Iterator[Shard]:
        inputs = self.predictor.inputs
        return create_shards(items, SHARD_ROWS, map(inputs.get_row_identity, inputs.rows[split]))


def decode_explained_rows(items: Sequence[Any]) -> list[tuple[Row, ExplanationSet]]:
    """Restore a shard's (row, explanations) pairs from their JSON form."""
    return [
        (Row.from_dict(row), ExplanationSet.from_dict(explanations)) for row, explanations in items
    ]


@dataclass(frozen=True)
class _PredictorFactory:
    model_artifacts: Sequence[Artifact]
    """The predictor, and then a fine-tuned generator if the job has one."""
    task: Task
    config: PredictorConfig

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.inference.loading import create_predictor

        directory, *generator_directories = map(Artifact.get_local_model, self.model_artifacts)
        generator_directory = generator_directories[0] if generator_directories else None
        predictor = create_predictor(
            directory, self.task, self.config, allocation.device, generator_directory
        )
        options = InferenceOptions(without_explanation=self.config.has_baseline)
        return lambda items: predictor(decode_explained_rows(items), options)
