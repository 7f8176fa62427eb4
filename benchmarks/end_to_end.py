"""`dinex run`, end to end, against a plain script with default and with tuned options."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from harness import (
    JOBS_DIRECTORY,
    TRAINING_ONLY,
    BenchmarkContext,
    BenchmarkResult,
    fetch_model,
    time_dinex_command,
)
from timing import Timing

from dinex.config.job import JobConfig
from dinex.data.sampling import sample_rows
from dinex.data.schema import Row, Task
from dinex.data.splits import load_splits
from dinex.hardware import Hardware
from dinex.models.preprocessing.prompts import render_prompt
from dinex.models.sources import ModelSource
from dinex.pipeline.stages.generator import VALIDATION_ROWS
from dinex.pipeline.stages.plan import split_training_rows
from dinex.training.learning_rates import resolve_predictor_rate
from dinex.workflows.job_files import load_job

FEATURES = {"default": "run", "tuned": "run, tuned baseline"}


def benchmark_job(name: str, context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    yield from _compare_with_baselines(context, JOBS_DIRECTORY / f"{name}.yaml", [], FEATURES, "")


def benchmark_reduced_job(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Use a third of the rows, since the full job and its baselines take most of an hour."""
    if "large" in context.sizes:
        path = JOBS_DIRECTORY / "esnli.yaml"
        limits = dataclasses.asdict(load_job(path).data.limit)
        overrides = [f"data.limit.{split}={row_count // 3}" for split, row_count in limits.items()]
        for result in _compare_with_baselines(context, path, overrides, FEATURES, ""):
            yield dataclasses.replace(result, case=f"a third of {result.case}")


def benchmark_demo(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare without augmentation, which the baseline lacks, and time the whole job separately."""
    if "small" in context.sizes:
        demo_timing, metrics = _time_dinex_job(context, JOBS_DIRECTORY / "diversify.yaml", [])
        training_seconds = sum(
            model_metrics["seconds"] for model_metrics in metrics["training"].values()
        )
        note = f"; the whole job takes {demo_timing.seconds:.0f} s, "
        note += f"{training_seconds:.0f} s of them in training"
        overrides = [
            "augment.methods=[]",
            "predictor.kind=bp",
            "predictor.perturbation.probability=0",
        ]
        yield from _compare_with_baselines(
            context, JOBS_DIRECTORY / "diversify.yaml", overrides, {"default": "run, small"}, note
        )


def _compare_with_baselines(
    context: BenchmarkContext, path: Path, overrides: list, baseline_features: dict, note: str
) -> Iterator[BenchmarkResult]:
    task = _create_baseline_task(
        context, load_job(path, [*overrides, *context.get_data_root_overrides()])
    )
    timing, metrics = _time_dinex_job(context, path, overrides)
    for name, feature in baseline_features.items():
        baseline_timing = context.time_baseline("job", tuned=name == "tuned", **task)
        baseline_accuracy = baseline_timing.measurements["accuracy"]
        accuracy = f"accuracy {metrics['accuracy']:.1%}; baseline {baseline_accuracy:.1%}"
        yield BenchmarkResult(
            feature,
            "command",
            path.name,
            timing,
            f"{name} script",
            baseline_timing,
            accuracy + note,
        )


def _time_dinex_job(context: BenchmarkContext, path: Path, overrides: list) -> tuple[Timing, dict]:
    directory = context.create_directory()
    path_overrides = [
        f"store={directory}/store",
        f"output={directory}/out",
        *context.get_data_root_overrides(),
    ]
    timing = time_dinex_command("run", path, *overrides, *path_overrides, *TRAINING_ONLY)
    return timing, json.loads((directory / "out/metrics.json").read_text())


def _create_baseline_task(context: BenchmarkContext, job: JobConfig) -> dict:
    """Give the baseline the same rows, already preprocessed, which is in its favour."""
    splits = load_splits(job.data)
    generator_rows, predictor_rows = split_training_rows(
        splits.rows["train"], job.generator.share, job.seed
    )
    validation_rows = sample_rows(splits.rows["validation"], VALIDATION_ROWS, job.data.seed)
    rows_by_split = {
        **splits.rows,
        "generator_train": generator_rows,
        "generator_validation": validation_rows,
        "train": predictor_rows,
    }
    training_config = resolve_predictor_rate(
        job.predictor.training, ModelSource.from_name(job.predictor.model)
    )
    sections = {
        "generator": job.generator,
        "predictor": dataclasses.replace(job.predictor, training=training_config),
    }
    return {
        **{
            name: dataclasses.asdict(section) | {"model": fetch_model(section.model)}
            for name, section in sections.items()
        },
        "files": {
            split: context.write_input(_flatten_row(row, splits.task, job) for row in rows)
            for split, rows in rows_by_split.items()
        },
        "label_count": len(splits.task.labels),
        "fast_bf16": Hardware.detect_local().has_fast_bf16,
    }


def _flatten_row(row: Row, task: Task, job: JobConfig) -> dict:
    return {
        "prompt": render_prompt(row, None, job.generator.prompt),
        "fields": list(row.fields.values()),
        "choices": row.choices or [],
        "explanation": row.explanation,
        "label_index": task.get_candidates(row).index(row.label),
    }
