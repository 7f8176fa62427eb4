"""Compute a completed study's metrics, and publish its reports."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dinex.config.loader import to_yaml
from dinex.config.study import StudyConfig
from dinex.data.formats.writers import write_rows
from dinex.evaluation.comparison import Scores, build_comparison_table
from dinex.evaluation.human_annotation import create_annotation_rows, read_annotations
from dinex.evaluation.llm_judge import PairwiseComparison
from dinex.evaluation.schema import TrialMetrics
from dinex.evaluation.text_metrics import compute_quality_metrics
from dinex.evaluation.verdict_parsing import Verdict
from dinex.hashing import compute_hash, compute_streamed_hash
from dinex.reports.study import flatten_study_metrics, render_study_html, render_study_markdown
from dinex.storage.files import write_bytes
from dinex.storage.filesystem import (
    append_path_suffix,
    path_exists,
    resolve_filesystem,
    resolve_local_path,
)
from dinex.workflows.explain_job import compute_run_metrics
from dinex.workflows.output_layout import Output
from dinex.workflows.outputs import publish_output
from dinex.workflows.run_outputs import get_report_title, write_report_files
from dinex.workflows.study.llm_judge import JudgeStage
from dinex.workflows.study.llm_reader import ReaderStage, compute_reader_metrics
from dinex.workflows.study.trials import Trial

log = logging.getLogger(__name__)

UNSEEN = "(unseen)"


def publish_study(
    config: StudyConfig,
    output: Output,
    trials: Sequence[Trial],
    judge_stages: Sequence[JudgeStage],
    reader_stages: Sequence[ReaderStage],
) -> str:
    """Write the results of the completed trials and stages to `output`, and return a summary."""
    annotations = _sync_annotations(config, judge_stages)
    baselines = config.baselines or (trials[0].job_variant.variant,)
    averaged_jobs = config.average or tuple(
        dict.fromkeys(trial.job_variant.name for trial in trials)
    )
    with publish_output(output) as staging_directory:
        runs = [
            _write_trial(staging_directory / "runs" / trial.directory, trial) for trial in trials
        ]
        metrics = {
            "split": config.split,
            "baselines": baselines,
            "averaged": averaged_jobs,
            "accuracy": build_comparison_table(_collect_scores(trials), baselines, averaged_jobs),
            "runs": runs,
            "judge": [stage.compute_metrics(annotations) for stage in judge_stages],
            "reader": compute_reader_metrics(reader_stages),
        }
        name = get_report_title(config.output)
        markdown = render_study_markdown(name, metrics)
        write_rows(flatten_study_metrics(metrics), staging_directory / "results.csv")
        reports = {"report.md": markdown, "report.html": render_study_html(name, metrics)}
        write_report_files(staging_directory, reports, metrics)
    return f"{markdown}\nThe report and each run's predictions are in {config.output}"


def _write_trial(directory: Path, trial: Trial) -> dict[str, Any]:
    """Write the files of `trial` to `directory`, and return its record in the study's metrics."""
    row_predictions = trial.row_predictions
    metrics: TrialMetrics = {
        **compute_run_metrics(trial.plan, [prediction for _, prediction in row_predictions]),
        **compute_quality_metrics(row_predictions),
        "faithfulness": trial.faithfulness.load_metrics() if trial.faithfulness else None,
    }
    predictions = ({"id": row.id, **prediction} for row, prediction in row_predictions)
    write_rows(predictions, directory / "predictions.jsonl")
    write_report_files(directory, {"job.yaml": to_yaml(trial.plan.context.job)}, metrics)
    calibration, augmentations = metrics["calibration"], metrics["augmentation"]
    return {
        "job": trial.job_variant.name,
        "variant": trial.job_variant.variant,
        "seed": trial.seed,
        "accuracy": metrics["accuracy"],
        "rows": metrics["rows"],
        "overlap": metrics["overlap"],
        "diversity": metrics["diversity"],
        "faithfulness": metrics["faithfulness"],
        "calibration_error": calibration["expected_error"] if calibration else None,
        "added_rows": {method: summary["kept"] for method, summary in augmentations.items()},
    }


def _collect_scores(trials: Sequence[Trial]) -> dict[tuple[str, str], Scores]:
    """Return the scores of each (test subset, variant), grouped by subset."""
    is_correct_by_key: dict[tuple[str, str], list[list[bool]]] = defaultdict(list)
    rows_hashes = {}
    for trial in trials:
        for subset_name, row_ids in _iter_test_subsets(trial):
            row_hashes, is_correct = [], []
            for row, prediction in trial.row_predictions:
                if row.label is not None and (row_ids is None or row.id in row_ids):
                    row_hashes.append(compute_hash(row.context, row.label))
                    is_correct.append(row.label == prediction["label"])
            if is_correct:
                key = subset_name, trial.job_variant.variant
                is_correct_by_key[key].append(is_correct)
                rows_hashes[key] = compute_streamed_hash(row_hashes)
    subset_names = list(dict.fromkeys(name for name, _ in is_correct_by_key))
    keys = sorted(is_correct_by_key, key=lambda key: subset_names.index(key[0]))
    return {key: Scores(is_correct_by_key[key], rows_hashes[key]) for key in keys}


def _iter_test_subsets(trial: Trial) -> Iterator[tuple[str, set[str] | None]]:
    yield trial.job_variant.name, None
    if unseen_ids := trial.plan.splits.unseen_ids:
        yield f"{trial.job_variant.name} {UNSEEN}", unseen_ids


def _sync_annotations(
    config: StudyConfig, judge_stages: Sequence[JudgeStage]
) -> list[tuple[str, Verdict]]:
    """Create the study's annotation file if it is missing, and return all annotations.

    The file name is a hash of its items and it is never overwritten, so no annotation is lost.
    """
    judge_config = config.judge
    max_rows = min(judge_config.sheet_rows, judge_config.rows)
    records = create_annotation_rows(_list_comparisons(judge_stages, max_rows))
    if not records:
        return []
    location = append_path_suffix(config.output, f"/sheet-{compute_hash(records)[:8]}.csv")
    if not path_exists(*resolve_filesystem(location)):
        # It is the user's file from now on, so the output's manifest does not list it.
        with tempfile.TemporaryDirectory(prefix="dinex-") as temporary_directory:
            annotation_path = Path(temporary_directory, "sheet.csv")
            write_rows(records, annotation_path)
            write_bytes(*resolve_filesystem(location), annotation_path.read_bytes())
        log.info("People can judge the same explanations in %s", location)
    known_ids = {comparison.id for comparison in _list_comparisons(judge_stages, judge_config.rows)}
    paths = dict.fromkeys(
        resolve_local_path(name).resolve() for name in (location, *judge_config.sheets)
    )
    return [annotation for path in paths for annotation in read_annotations(path, known_ids)]


def _list_comparisons(stages: Sequence[JudgeStage], max_rows: int) -> list[PairwiseComparison]:
    return [comparison for stage in stages for comparison in stage.list_comparisons(max_rows)]
