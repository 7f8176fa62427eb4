"""The job kind `augment`: add explanations to a corpus, and publish the added rows."""

from collections.abc import Sequence
from itertools import chain

from dinex.augmentation.provenance import PROVENANCE_COLUMNS
from dinex.config.job import JobConfig
from dinex.data.corpus import Corpus
from dinex.data.formats.writers import write_rows
from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.notices import describe_reading
from dinex.data.parsing.reader import Reader
from dinex.data.sampling import sample_items
from dinex.data.splits import get_split_files
from dinex.errors import InputError
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.plan import create_augmentation_stages
from dinex.reports.augmentation import format_augmentation_summary, render_augmentation_report
from dinex.runtime.executors.selection import JobSize
from dinex.storage.filesystem import append_path_suffix
from dinex.workflows.base import Workflow
from dinex.workflows.job_outputs import create_job_output, list_job_inputs
from dinex.workflows.output_layout import REPORT_SUFFIX
from dinex.workflows.outputs import publish_output
from dinex.workflows.run_outputs import read_summaries, write_run_metadata


class AugmentWorkflow(Workflow):
    def __init__(self, job: JobConfig) -> None:
        if not job.augment.methods:
            raise InputError("an augment job needs augment.methods, such as [svg]")
        super().__init__(job, create_job_output(job), list_job_inputs(job))
        columns = ColumnMapping(job.data.columns, needs_context=False)
        self._reader = Reader(columns, options=job.data.get_read_options("train"))
        self._corpus = _read_corpus(job, self._reader)
        row_count = self._corpus.explained_row_count
        self.job_size = JobSize("svg" if "svg" in job.augment.methods else "augment", row_count)

    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        self._stages = create_augmentation_stages(context, self._corpus, lambda: self._corpus)
        return list(self._stages.values())

    def publish_results(self) -> str:
        job, table_name, stages = self.job, str(self.output.table), self._stages.values()
        summaries = read_summaries(self._stages)
        with publish_output(self.output) as staging_directory:
            added = chain.from_iterable(stage.iter_added_records() for stage in stages)
            write_rows(added, staging_directory / table_name, PROVENANCE_COLUMNS)
            report_directory = staging_directory / self.output.report_prefix
            rejected = chain.from_iterable(stage.iter_rejected_records() for stage in stages)
            write_rows(rejected, report_directory / "rejected.jsonl")
            examples = {method: stage.select_examples() for method, stage in self._stages.items()}
            report = render_augmentation_report(table_name, summaries, examples)
            metrics = {"skipped": self._reader.skipped, "augmentation": summaries}
            write_run_metadata(report_directory, job, metrics, report)
        report_location = append_path_suffix(job.output, REPORT_SUFFIX)
        lines = [
            *describe_reading(self._reader),
            *map(format_augmentation_summary, summaries.values()),
            f"The rows are in {job.output}, and the rejects and report in {report_location}",
        ]
        return "\n".join(lines)


def _read_corpus(job: JobConfig, reader: Reader) -> Corpus:
    paths = get_split_files(job.data, "train")
    if not paths:
        raise InputError("the job has no data: set data.dataset or data.train")
    entries = reader.iter_entries(*paths)
    if limit := job.data.limit.train:
        sampled_entries = sample_items(
            entries, limit, job.data.seed, lambda entry: entry.row.context or entry.row.explanation
        )
        entries = iter(sampled_entries)
    corpus = Corpus(entries, job.seed)
    if not corpus.explained_row_count:
        columns = list(next(iter(reader.layouts)))
        raise InputError(
            f"{paths[0]}: no row has an explanation; the columns are {columns}. Name the one "
            "with --column explanation=NAME, or data.columns.explanation=NAME in a job"
        )
    return corpus
