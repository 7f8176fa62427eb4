"""Greedy generation: DINEX's default engine against transformers' `generate`."""

import functools
from collections.abc import Iterator
from pathlib import Path

from harness import (
    JOBS_DIRECTORY,
    BenchmarkContext,
    BenchmarkResult,
    describe_agreement,
    fetch_model,
    load_training_splits,
)
from peak_gflops import measure_gflops
from timing import time_function

from dinex.engines.config import EngineConfig
from dinex.engines.factory import create_engine
from dinex.hardware import Hardware
from dinex.models.preprocessing.prompts import render_prompt
from dinex.runtime.environment import CPU_MODEL_ENVIRONMENT, NO_MALLOC_TRIM_ENVIRONMENT
from dinex.workflows.job_files import load_job


def benchmark_generation(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    config = load_job(JOBS_DIRECTORY / "ecqa.yaml").generator
    directory, max_new_tokens = fetch_model(config.model), config.max_new_tokens
    for row_count in context.select_cases(8, 128):
        rows = load_training_splits("ecqa", context.root, row_count).rows["train"]
        prompts = [render_prompt(row, None, config.prompt) for row in rows]
        function = functools.partial(_generate_with_dinex, directory, prompts, max_new_tokens)
        timing = time_function(function, NO_MALLOC_TRIM_ENVIRONMENT | CPU_MODEL_ENVIRONMENT)
        baseline_timing = context.time_baseline(
            "generation", model=directory, prompts=prompts, limit=max_new_tokens
        ).exclude_startup()
        note = describe_agreement(
            timing.measurements["texts"], baseline_timing.measurements["texts"], "text"
        )
        yield BenchmarkResult(
            "generate", "stage", f"{row_count} ECQA rows", timing, "generate", baseline_timing, note
        )


def _generate_with_dinex(directory: Path, prompts: list[str], max_new_tokens: int) -> dict:
    engine = create_engine(directory, EngineConfig(), Hardware.detect_local().device)
    engine.generate(prompts[:2], 4)
    with measure_gflops() as measurements:
        measurements["texts"] = [
            completion.text for completion in engine.generate(prompts, max_new_tokens)
        ]
    return measurements
