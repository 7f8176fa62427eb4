"""The job kind `layers`: train and analyse a layer-attention model, and publish it."""

from collections.abc import Sequence
from pathlib import Path

from dinex.config.job import JobConfig
from dinex.data.formats.writers import write_rows
from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.reader import Reader
from dinex.data.schema import Row
from dinex.data.sources.files import resolve_input_files
from dinex.data.sources.registry import get_hard_subset_files
from dinex.data.splits import Splits, load_splits
from dinex.errors import InputError
from dinex.evaluation.accuracy import compute_prediction_metrics
from dinex.evaluation.layer_analysis import compute_layer_metrics
from dinex.evaluation.schema import LayersRunMetrics
from dinex.inference.input_columns import add_input_columns
from dinex.inference.output_rows import create_output_row
from dinex.inference.schema import InferenceOptions
from dinex.models.config import LEVELS
from dinex.models.manifest import LAYERS_DIRECTORY, Manifest
from dinex.models.model_directory import ModelDirectory
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.layer_attention import InterpretStage, LayersTrainStage
from dinex.reports.layer_attention import format_layer_summary, render_layer_report
from dinex.workflows.base import Workflow
from dinex.workflows.job_outputs import create_job_output, list_job_inputs
from dinex.workflows.model_card import list_base_models, write_model_card
from dinex.workflows.outputs import publish_output
from dinex.workflows.run_outputs import (
    copy_tensorboard,
    get_report_title,
    read_summaries,
    write_run_metadata,
)


class LayersWorkflow(Workflow):
    """Runs `job`, and publishes its model, interpretations, metrics and report."""

    def __init__(self, job: JobConfig) -> None:
        if job.augment.methods:
            raise InputError("augment.methods: a layers job uses no explanations to augment")
        super().__init__(job, create_job_output(job), list_job_inputs(job))
        self._splits = load_splits(job.data)
        self._is_hard = _find_hard_rows(job, self._splits)

    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        self._train_stage = LayersTrainStage(context, self._splits)
        self._interpret_stage = InterpretStage(self._train_stage)
        self.job = self._train_stage.context.job
        return [self._interpret_stage]

    def publish_results(self) -> str:
        job, splits, train_stages = self.job, self._splits, {"layers": self._train_stage}
        rows, results = list(splits.rows["test"]), self._interpret_stage.load_layer_results()
        interpretations = [result["answer"] for result in results]
        metrics: LayersRunMetrics = {
            **compute_prediction_metrics(
                rows, interpretations, splits.rows["train"], splits.teacher_labels
            ),
            "layers": compute_layer_metrics(rows, results, splits.task.labels, self._is_hard),
            "data": splits.counts,
            "training": read_summaries(train_stages),
        }
        with publish_output(self.output) as staging_directory:
            model = self._export_model(staging_directory / "model")
            output_rows = [
                create_output_row(row, values, model.manifest, model.hash, InferenceOptions())
                for row, values in zip(rows, interpretations, strict=True)
            ]
            records = map(add_input_columns, output_rows, map(Row.to_canonical, rows), strict=True)
            write_rows(records, staging_directory / "predictions.jsonl")
            write_model_card(staging_directory / "model", job, model.manifest, metrics)
            for level in LEVELS:
                correct_rows = (
                    {**row.to_canonical(), **output_row}
                    for row, output_row in zip(rows, output_rows, strict=True)
                    if (output_row["label"], output_row["level"]) == (row.label, level)
                )
                write_rows(correct_rows, staging_directory / "levels" / f"{level}.jsonl")
            copy_tensorboard(staging_directory, train_stages)
            row_results = list(zip(rows, results, strict=True))
            report = render_layer_report(
                get_report_title(job.output),
                metrics,
                row_results,
                list_base_models(job, model.manifest),
            )
            write_run_metadata(staging_directory, job, metrics, report)
        return f"{format_layer_summary(metrics)}\nThe model and its report are in {job.output}"

    def _export_model(self, directory: Path) -> ModelDirectory:
        stage = self._train_stage
        stage.artifact.copy_model(directory / LAYERS_DIRECTORY)
        manifest = Manifest(self._splits.task, self._splits.columns, layers=stage.config)
        manifest.save_manifest(directory)
        return ModelDirectory.from_location(directory)


def _find_hard_rows(job: JobConfig, splits: Splits) -> list[bool] | None:
    """Return whether each test row is hard. Rows match by text, since the hub's have no ids."""
    data, paths = job.data, list[Path]()
    if job.layers.hard:
        paths = resolve_input_files(job.layers.hard)
    elif data.dataset and not data.test:
        paths = get_hard_subset_files(data.dataset, data.root)
    if not paths:
        return None
    reader = Reader(ColumnMapping(task=splits.task, saved=data.columns), with_labels=False)
    hard_contexts = {row.context for row in reader.iter_rows(*paths)}
    is_hard = [row.context in hard_contexts for row in splits.rows["test"]]
    if job.layers.hard and not any(is_hard):
        raise InputError(f"layers.hard: no row of {job.layers.hard} is among the test rows")
    return is_hard
