"""The command `evaluate`: a model's accuracy, explanation quality and faithfulness on a file."""

import dataclasses
from collections.abc import Sequence
from typing import cast

from dinex.config.loader import validate_config
from dinex.config.study import FaithfulnessConfig
from dinex.data.disk_backed import DiskBackedList
from dinex.data.formats.writers import write_rows
from dinex.data.parsing.label_spellings import canonicalize_labels
from dinex.data.parsing.reader import Reader
from dinex.data.splits import DataConfig, get_split_files
from dinex.errors import InputError
from dinex.evaluation.accuracy import compute_prediction_metrics
from dinex.evaluation.explanation_metrics import add_explanation_metrics, get_baseline_label
from dinex.evaluation.schema import EvaluationMetrics
from dinex.evaluation.text_metrics import compute_quality_metrics
from dinex.inference.input_columns import add_input_columns
from dinex.inference.schema import InferenceOptions, RowPrediction, create_column_mapping
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.pipeline.stages.faithfulness import FaithfulnessStage
from dinex.reports.evaluation import format_evaluation_summary, render_evaluation_report
from dinex.workflows.base import run_workflow
from dinex.workflows.inference import InferenceWorkflow, create_job_for_output, open_model_directory
from dinex.workflows.job_outputs import create_evaluation_output
from dinex.workflows.outputs import publish_output
from dinex.workflows.run_outputs import write_report_files


@dataclasses.dataclass(frozen=True)
class _EvaluateConfig:
    """The command's keys, apart from those of a job."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    faithfulness: FaithfulnessConfig = FaithfulnessConfig()


def evaluate_file(
    request: InferenceRequest,
    data: DataConfig,
    output: str,
    overrides: Sequence[str] = (),
    address: str | None = None,
) -> str:
    """Write the directory `output` from the rows of `data.train`, and return a summary."""
    return run_workflow(EvaluateWorkflow(request, data, output, overrides), address=address)


class EvaluateWorkflow(InferenceWorkflow):
    """The workflow of `evaluate_file`, which describes the parameters."""

    def __init__(
        self, request: InferenceRequest, data: DataConfig, output: str, overrides: Sequence[str]
    ) -> None:
        model = open_model_directory(request.model)
        job_overrides = [item for item in overrides if item.startswith(("store=", "resources."))]
        other_overrides = [item for item in overrides if item not in job_overrides]
        job = create_job_for_output(output, job_overrides)
        self._config = validate_config(_EvaluateConfig(), {}, other_overrides, "")
        predictor = model.manifest.predictor
        self._has_baseline = bool(predictor and predictor.has_baseline)
        options = InferenceOptions(without_explanation=self._has_baseline)
        request = dataclasses.replace(request, kind=model.manifest.kind, options=options)
        super().__init__(job, create_evaluation_output(output), request, model, data)
        paths = get_split_files(data, "train")
        self._input_name = paths[0].name
        self._reader = Reader(
            create_column_mapping(model.manifest, data.columns),
            options=data.get_read_options("train"),
            keep_empty_text=True,
        )
        rows = canonicalize_labels(self._reader.read(*paths), model.manifest.task.labels)
        if all(row.label is None for row in rows):
            raise InputError(f"{paths[0]} has no label to score; name it with --column label=NAME")
        rows, self._teacher_labels = self._reader.model_labels.separate_labels(rows)
        self._set_rows(rows, self._reader)
        self._faithfulness_stage: FaithfulnessStage | None = None

    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        stages = super().create_stages(context)
        manifest = self._model.manifest
        if not manifest.predictor or manifest.predictor.explanations == "none":
            return stages
        self._faithfulness_stage = FaithfulnessStage(
            self._stage, manifest.task, manifest.predictor, self._config.faithfulness
        )
        return [self._faithfulness_stage]

    def publish_results(self) -> str:
        predictions = DiskBackedList(self._stage.iter_predictions())
        row_predictions = DiskBackedList(zip(self._rows, predictions, strict=True))
        faithfulness_stage = self._faithfulness_stage
        metrics: EvaluationMetrics = {
            **compute_prediction_metrics(self._rows, predictions, None, self._teacher_labels),
            **compute_quality_metrics(row_predictions),
            "skipped": dict(+self._reader.skipped),
            "model_hash": self._model.hash,
            "faithfulness": faithfulness_stage.load_metrics() if faithfulness_stage else None,
        }
        manifest = self._model.manifest
        if manifest.predictor:
            pairs = cast(Sequence[RowPrediction], row_predictions)
            baseline_labels = None
            if self._has_baseline:
                baseline_labels = (get_baseline_label(prediction) for _, prediction in pairs)
            min_confidence = manifest.calibration.min_confidence
            add_explanation_metrics(metrics, pairs, baseline_labels, min_confidence)
        with publish_output(self.output) as staging_directory:
            records = (
                add_input_columns(values, row.to_canonical()) for row, values in row_predictions
            )
            write_rows(records, staging_directory / "predictions.jsonl")
            report = render_evaluation_report(self._input_name, metrics, row_predictions)
            write_report_files(staging_directory, {"report.html": report}, metrics)
        return f"{format_evaluation_summary(metrics)}\nThe report is in {self.output.location}"
