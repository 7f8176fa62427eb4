"""The job kind `explain`: train generators and a predictor, and publish the model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dinex.config.job import JobConfig
from dinex.data.formats.writers import write_rows
from dinex.data.schema import Row
from dinex.data.splits import load_splits
from dinex.evaluation.accuracy import compute_accuracy, compute_prediction_metrics
from dinex.evaluation.explanation_metrics import (
    add_explanation_metrics,
    get_baseline_label,
    remove_baseline,
)
from dinex.evaluation.schema import RunMetrics
from dinex.inference.calibration import calibrate_prediction
from dinex.inference.input_columns import add_input_columns
from dinex.inference.output_rows import create_output_row
from dinex.inference.schema import InferenceOptions, Prediction
from dinex.models.manifest import CHECKER_DIRECTORY, PREDICTOR_DIRECTORY, Manifest
from dinex.models.model_directory import ModelDirectory
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.plan import ExplainPlan
from dinex.pipeline.stages.teacher import SplitAnnotator
from dinex.reports.annotation import create_template_context, format_annotation_summary
from dinex.reports.training_run import format_run_summary, render_run_report
from dinex.workflows.base import Workflow
from dinex.workflows.job_outputs import create_job_output, list_job_inputs
from dinex.workflows.model_card import list_base_models, write_model_card
from dinex.workflows.outputs import publish_output
from dinex.workflows.run_outputs import (
    copy_tensorboard,
    get_report_title,
    read_summaries,
    write_annotation_files,
    write_run_metadata,
)


class ExplainWorkflow(Workflow):
    """Runs `job`, and publishes its model, predictions, metrics and report."""

    def __init__(self, job: JobConfig) -> None:
        super().__init__(job, create_job_output(job), list_job_inputs(job))
        label_names = list(job.teacher.descriptions) if job.teacher.is_enabled else None
        self._splits = load_splits(job.data, label_names)
        self._annotator: SplitAnnotator | None = None

    def create_prerequisites(self, context: RunContext) -> Sequence[Stage]:
        if not self.job.teacher.is_enabled:
            return ()
        self._annotator = SplitAnnotator(context, self._splits)
        return [self._annotator.stage]

    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        annotator = self._annotator
        self._plan = ExplainPlan(
            context, annotator.complete_splits() if annotator else self._splits
        )
        self.job = self._plan.context.job
        if annotator:
            self.job = replace(self.job, teacher=annotator.stage.config)
        return self._plan.targets

    def publish_results(self) -> str:
        job, plan = self.job, self._plan
        test_rows, calibration = self._splits.rows["test"], plan.predict_stage.calibration
        raw_predictions = list(
            plan.review_stage.iter_results()
            if plan.review_stage
            else plan.predict_stage.iter_raw_predictions()
        )
        predictions = [calibrate_prediction(values, calibration) for values in raw_predictions]
        row_predictions = list(zip(test_rows, predictions, strict=True))
        metrics = compute_run_metrics(plan, predictions)
        add_explanation_metrics(
            metrics, row_predictions, self._get_baseline_labels(), calibration.min_confidence
        )
        with publish_output(self.output) as staging_directory:
            model = self._export_model(staging_directory / "model")
            augmentation_directory = staging_directory / "augmentation"
            examples = {}
            for method, stage in plan.augmentations.items():
                added, rejected = stage.iter_added_records(), stage.iter_rejected_records()
                write_rows(added, augmentation_directory / f"{method}-added.jsonl")
                write_rows(rejected, augmentation_directory / f"{method}-rejected.jsonl")
                examples[method] = stage.select_examples()
            copy_tensorboard(staging_directory, plan.train_stages)
            output_rows = (
                create_output_row(row, prediction, model.manifest, model.hash, InferenceOptions())
                for row, prediction in zip(
                    test_rows, map(remove_baseline, raw_predictions), strict=True
                )
            )
            input_rows = map(Row.to_canonical, test_rows)
            records = map(add_input_columns, output_rows, input_rows, strict=True)
            write_rows(records, staging_directory / "predictions.jsonl")
            write_model_card(staging_directory / "model", job, model.manifest, metrics)
            template_context: dict[str, Any] = {"models": list_base_models(job, model.manifest)}
            if self._annotator:
                teacher = self._annotator.stage
                metrics["annotation"] = teacher_summary = teacher.create_summary()
                write_annotation_files(staging_directory / "annotation", teacher)
                template_context |= create_template_context(
                    teacher_summary, teacher.iter_annotated_rows
                )
            title = get_report_title(job.output)
            report = render_run_report(
                title, metrics, row_predictions, examples, **template_context
            )
            write_run_metadata(staging_directory, job, metrics, report)
        summary = format_run_summary(metrics, row_predictions)
        if annotation := metrics["annotation"]:
            summary = f"{format_annotation_summary(annotation)}\n\n{summary}"
        return f"{summary}\nThe model and its report are in {job.output}"

    def _get_baseline_labels(self) -> Iterator[str | None] | None:
        plan = self._plan
        if plan.baseline_stage:
            return (values["label"] for values in plan.baseline_stage.iter_raw_predictions())
        if plan.predictor.inputs.config.has_baseline:
            return map(get_baseline_label, plan.predict_stage.iter_raw_predictions())
        return None

    def _export_model(self, directory: Path) -> ModelDirectory:
        plan = self._plan
        plan.predictor.artifact.copy_model(directory / PREDICTOR_DIRECTORY)
        manifest = Manifest(
            self._splits.task,
            self._splits.columns,
            plan.predictor.inputs.config,
            calibration=plan.predict_stage.calibration,
        )
        if plan.explain_stage:
            manifest = plan.explain_stage.export_generators(directory, manifest)
        if plan.review_stage:
            manifest = replace(manifest, check_attempts=self.job.check.attempts)
            checker = plan.review_stage.checker
            if checker is not plan.predictor:
                checker.artifact.copy_model(directory / CHECKER_DIRECTORY)
                manifest = replace(manifest, checker=checker.inputs.config)
        manifest.save_manifest(directory)
        return ModelDirectory.from_location(directory)


def compute_run_metrics(plan: ExplainPlan, predictions: Sequence[Prediction]) -> RunMetrics:
    """Return the content of metrics.json, given the `predictions` for the test rows of `plan`."""
    splits = plan.splits
    test_rows = splits.rows["test"]
    metrics = compute_prediction_metrics(
        test_rows, predictions, splits.rows["train"], splits.teacher_labels
    )
    if splits.unseen_ids:
        is_correct = [
            row.label == prediction["label"]
            for row, prediction in zip(test_rows, predictions, strict=True)
            if row.id in splits.unseen_ids
        ]
        metrics["unseen"] = compute_accuracy(is_correct)
    return {
        **metrics,
        "data": splits.counts,
        "augmentation": read_summaries(plan.augmentations),
        "annotation": None,
        "training": read_summaries(plan.train_stages),
    }
