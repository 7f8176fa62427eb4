"""Training steps: DINEX's loop against `Trainer`, on the same e-SNLI rows and batch size."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from harness import (
    JOBS_DIRECTORY,
    BenchmarkContext,
    BenchmarkResult,
    fetch_model,
    load_training_splits,
)
from peak_gflops import measure_gflops
from timing import time_function

from dinex.data.schema import Row, Task
from dinex.hardware import Hardware
from dinex.models.config import LayerAttentionConfig, PredictorConfig
from dinex.models.preprocessing.prompts import render_prompt
from dinex.runtime.environment import CPU_MODEL_ENVIRONMENT, NO_MALLOC_TRIM_ENVIRONMENT
from dinex.training.config import PerturbationConfig, TrainingConfig
from dinex.training.context import TrainingProgress, WorkerContext
from dinex.workflows.job_files import load_job

MINILM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
# Each case: the task kind, the model, the shipped jobs' batch size, and the number of timed steps.
SMALL_CASES = [
    ("generator", "google/flan-t5-small", 16, 5),
    ("bp", MINILM, 16, 20),
    ("eap", MINILM, 16, 15),
    ("scorer", MINILM, 32, 30),
]
LARGE_CASES = [
    ("generator", "google/flan-t5-base", 16, 3),
    ("bp", ROBERTA, 32, 3),
    ("layers", ROBERTA, 32, 4),
]
# AdamW allocates its state in the first step, and the heap size stabilizes in the second.
WARM_UP_STEPS = 2


def benchmark_training(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    prompt = load_job(JOBS_DIRECTORY / "esnli.yaml").generator.prompt
    for kind, model, batch_size, step_count in chain(
        *context.select_cases(SMALL_CASES, LARGE_CASES)
    ):
        splits = load_training_splits(
            "esnli", context.root, batch_size * (WARM_UP_STEPS + step_count)
        )
        rows, directory = list(splits.rows["train"]), fetch_model(model)
        function = functools.partial(
            _train_with_dinex, kind, directory, splits.task, rows, batch_size
        )
        timing = time_function(function, NO_MALLOC_TRIM_ENVIRONMENT | CPU_MODEL_ENVIRONMENT)
        baseline_rows = [
            {
                "prompt": render_prompt(row, None, prompt),
                "fields": row.context,
                "explanation": row.explanation,
                "label_index": splits.task.labels.index(row.label),
            }
            for row in rows
        ]
        task = {
            "kind": kind,
            "model": directory,
            "rows": baseline_rows,
            "batch_size": batch_size,
            "warm_up_steps": WARM_UP_STEPS,
        }
        baseline_timing = context.time_baseline("training", **task).exclude_startup()
        case = f"{model.partition('/')[2]}, {step_count} steps of {batch_size}"
        yield BenchmarkResult(f"train {kind}", "stage", case, timing, "Trainer", baseline_timing)


def _train_with_dinex(
    kind: str, directory: Path, task: Task, rows: list[Row], batch_size: int
) -> dict:
    from dinex.training.loop import train_model
    from dinex.training.tasks import (
        create_generator_task,
        create_layers_task,
        create_predictor_task,
        create_scorer_task,
    )

    if kind == "generator":
        generator_config = load_job(JOBS_DIRECTORY / "esnli.yaml").generator
        training_task = create_generator_task(directory, rows, rows[:1], generator_config)
    elif kind == "layers":
        training_task = create_layers_task(
            directory, rows, rows[:1], task, LayerAttentionConfig(), 0.6
        )
    elif kind == "scorer":
        scored_texts = [(row.explanation, float(row.label == task.labels[0])) for row in rows]
        training_task = create_scorer_task(
            directory, scored_texts, scored_texts[:1], freeze_encoder=True
        )
    else:
        items, predictor_config = [(row, [row.explanation]) for row in rows], PredictorConfig(kind)
        perturbation_config = PerturbationConfig(0)
        training_task = create_predictor_task(
            directory, items, items[:1], task, predictor_config, perturbation_config
        )
    hardware, timed_section, measurements = Hardware.detect_local(), ExitStack(), []
    training_config = TrainingConfig(epochs=1, batch_size=batch_size).resolve_defaults(hardware)

    def report_progress(progress: TrainingProgress) -> None:
        if progress.step == WARM_UP_STEPS:
            measurements.append(
                timed_section.enter_context(measure_gflops(training_config.precision))
            )
        elif progress.step == progress.step_count:
            timed_section.close()

    train_model(
        training_task,
        training_config,
        0,
        WorkerContext(device=hardware.device, report_progress=report_progress),
    )
    return measurements[0]
