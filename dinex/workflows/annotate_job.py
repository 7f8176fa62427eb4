"""The job kind `annotate`: publish every input row, with its missing label and explanation."""

import dataclasses
from collections.abc import Iterator, Sequence

from dinex.annotation.teacher import Annotation
from dinex.augmentation.provenance import get_unmapped_columns
from dinex.config.job import JobConfig
from dinex.data.corpus import CorpusEntry
from dinex.data.disk_backed import DiskBackedList
from dinex.data.formats.delimited import Record
from dinex.data.formats.writers import write_rows
from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.label_spellings import merge_label_spellings
from dinex.data.parsing.model_labels import EXPLANATION_MODEL, LABEL_MODEL, find_mark
from dinex.data.parsing.notices import describe_reading
from dinex.data.parsing.reader import Reader
from dinex.data.sampling import sample_items
from dinex.data.splits import get_split_files, infer_task
from dinex.errors import InputError
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.annotate import AnnotateStage
from dinex.reports.annotation import format_annotation_summary, render_annotation_report
from dinex.runtime.executors.selection import JobSize
from dinex.storage.filesystem import append_path_suffix
from dinex.workflows.base import Workflow
from dinex.workflows.job_outputs import create_job_output, list_job_inputs
from dinex.workflows.output_layout import REPORT_SUFFIX
from dinex.workflows.outputs import publish_output
from dinex.workflows.run_outputs import write_annotation_files, write_run_metadata

_RESERVED_COLUMNS = ("id", "label", "choices", "explanation")


class AnnotateWorkflow(Workflow):
    def __init__(self, job: JobConfig) -> None:
        if job.teacher.limit:
            raise InputError("teacher.limit is for a training job; data.limit.train samples rows")
        super().__init__(job, create_job_output(job), list_job_inputs(job))
        paths = get_split_files(job.data, "train")
        if not paths:
            raise InputError("the job has no data: set data.dataset or data.train")
        self._reader = Reader(
            ColumnMapping(job.data.columns),
            options=job.data.get_read_options("train"),
            keep_empty_text=True,
            keep_unlabelled=True,
        )
        self._entries = sample_items(
            self._reader.iter_entries(*paths),
            job.data.limit.train,
            job.data.seed,
            lambda entry: entry.row.context,
        )
        self._rows = merge_label_spellings(DiskBackedList(entry.row for entry in self._entries))
        if not any(any(row.fields.values()) for row in self._rows):
            raise InputError(f"{paths[0]} has no row with any text")
        self._task = infer_task(self._rows, paths[0], list(job.teacher.descriptions))
        self.job_size = JobSize("annotate", len(self._rows))

    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        rows = DiskBackedList((row, True) for row in self._rows)
        self._stage = AnnotateStage(context, self._task, rows)
        self.job = dataclasses.replace(self.job, teacher=self._stage.config)
        return [self._stage]

    def publish_results(self) -> str:
        job, table_name, stage = self.job, str(self.output.table), self._stage
        summary = stage.create_summary()
        with publish_output(self.output) as staging_directory:
            write_rows(self._iter_records(), staging_directory / table_name)
            report_directory = staging_directory / self.output.report_prefix
            write_annotation_files(report_directory, stage)
            report = render_annotation_report(table_name, summary, stage.iter_annotated_rows)
            metrics = {"skipped": self._reader.skipped, "annotation": summary}
            write_run_metadata(report_directory, job, metrics, report)
        report_location = append_path_suffix(job.output, REPORT_SUFFIX)
        lines = [
            *describe_reading(self._reader),
            format_annotation_summary(summary),
            f"The rows are in {job.output}; the report and the disagreements in {report_location}",
        ]
        return "\n".join(lines)

    def _iter_records(self) -> Iterator[Record]:
        annotations = (annotation for _, annotation in self._stage.iter_annotated_rows())
        for entry, annotation in zip(self._entries, annotations, strict=True):
            yield _create_record(entry, annotation or Annotation(), str(self.job.teacher.model))


def _create_record(entry: CorpusEntry, annotation: Annotation, model: str) -> Record:
    """Return the row, its other columns, and the model of each value that a model wrote."""
    row, completed_row = entry.row, annotation.complete_row(entry.row)
    values = completed_row.to_canonical()
    record = {name: value for name, value in values.items() if name not in ("label", "explanation")}
    record |= {"label": values.get("label"), "explanation": values.get("explanation")}
    other_columns = get_unmapped_columns(entry, _RESERVED_COLUMNS)
    marks = {}
    for name, is_given, is_present in (
        (LABEL_MODEL, row.label is not None, completed_row.label is not None),
        (EXPLANATION_MODEL, bool(row.explanation), bool(completed_row.explanation)),
    ):
        # The input may be an earlier teacher's output.
        earlier_model = other_columns.pop(find_mark(other_columns, name) or name, None) or None
        if is_given:
            marks[name] = earlier_model
        else:
            marks[name] = model if is_present else None
    return record | other_columns | marks
