"""The files that every run leaves in its output."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinex.annotation.summary import iter_disagreement_records, iter_rejection_records
from dinex.config.job import JobConfig
from dinex.config.loader import to_yaml
from dinex.data.formats.writers import write_rows
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.annotate import AnnotateStage
from dinex.storage.filesystem import resolve_filesystem
from dinex.training.state import TENSORBOARD_FILE
from dinex.workflows.output_layout import JOB_FILE, METRICS_FILE


def get_report_title(output: str) -> str:
    """Return the last component of the location `output`."""
    return Path(resolve_filesystem(output)[1]).name


def read_summaries(stages: Mapping[str, Stage]) -> dict[str, dict[str, Any]]:
    """Return the summary in each completed stage's marker, by the same names as `stages`."""
    return {name: stage.artifact.read_summary() for name, stage in stages.items()}


def write_run_metadata(
    directory: Path, job: JobConfig, metrics: Mapping[str, Any], report_html: str
) -> None:
    """Write the resolved job, the report and the metrics to `directory`."""
    write_report_files(directory, {JOB_FILE: to_yaml(job), "report.html": report_html}, metrics)


def write_report_files(
    directory: Path, texts: Mapping[str, str], metrics: Mapping[str, Any]
) -> None:
    """Write `texts`, which are keyed by file name, and the metrics to `directory`."""
    for name, text in {**texts, METRICS_FILE: json.dumps(metrics, indent=2) + "\n"}.items():
        (directory / name).write_text(text, encoding="utf-8")


def write_annotation_files(directory: Path, stage: AnnotateStage) -> None:
    """Write the teacher's rejected completions, and its disagreements with the user's labels."""
    write_rows(iter_rejection_records(stage.iter_annotated_rows()), directory / "rejected.jsonl")
    disagreements = iter_disagreement_records(stage.iter_annotated_rows())
    write_rows(disagreements, directory / "disagreements.jsonl")


def copy_tensorboard(directory: Path, train_stages: Mapping[str, Stage]) -> None:
    """Copy each stage's event file to `directory`/tensorboard/NAME."""
    for name, stage in train_stages.items():
        # An artifact from version 0.1 has none.
        if stage.artifact.has_file(TENSORBOARD_FILE):
            path = directory / "tensorboard" / name / Path(TENSORBOARD_FILE).name
            stage.artifact.download_file(TENSORBOARD_FILE, path)
