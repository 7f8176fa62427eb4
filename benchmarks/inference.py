"""Prediction, interpretation and evaluation, against a plain loop over the same model directory."""

import functools
from collections.abc import Iterator
from pathlib import Path

from harness import (
    BenchmarkContext,
    BenchmarkResult,
    describe_agreement,
    fetch_model,
    read_jsonl,
    sample_validation_pairs,
    time_dinex_command,
)
from peak_gflops import measure_gflops
from timing import select_fastest_run, time_function

from dinex.config.study import FaithfulnessConfig

# For each command: the job that trains its model, the large row count, and the columns to compare.
KINDS = {
    "predict": ("esnli", 256, ("explanation", "label")),
    "interpret": ("snli-layers", 512, ("label",)),
}


def benchmark_inference(kind: str, context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    job, large_row_count, compared_columns = KINDS[kind]
    model = context.get_model_directory(job)
    for row_count in context.select_cases(1, large_row_count):
        rows = sample_validation_pairs(context.root, row_count)
        input_path = context.write_input(rows)
        output = context.create_directory() / "out.jsonl"
        case = _format_case(row_count)
        time_fastest = functools.partial(select_fastest_run, 2 if row_count == 1 else 1)
        run_command = functools.partial(
            time_dinex_command, kind, model, input_path, "--output", output
        )
        command_timing = time_fastest(run_command)
        api_timing = time_function(functools.partial(_call_api, kind, model, rows))
        baseline_timing = time_fastest(
            functools.partial(
                context.time_baseline, "inference", kind=kind, model=model, file=input_path
            )
        )
        comparisons = [
            (kind, "command", command_timing, read_jsonl(output), baseline_timing),
            (
                kind,
                "API",
                api_timing,
                api_timing.measurements["predictions"],
                baseline_timing.exclude_startup(),
            ),
        ]
        if kind == "predict":
            int8_timing = time_fastest(functools.partial(run_command, "--precision", "int8"))
            comparisons.append(
                ("predict, int8", "command", int8_timing, read_jsonl(output), baseline_timing)
            )
        for feature, interface, timing, predictions, compared_timing in comparisons:
            agreements = []
            for key in compared_columns:
                values = [prediction[key] for prediction in predictions]
                expected = [
                    prediction[key] for prediction in baseline_timing.measurements["predictions"]
                ]
                agreements.append(describe_agreement(values, expected, key))
            note = "; ".join(agreements)
            yield BenchmarkResult(
                feature, interface, case, timing, "plain loop", compared_timing, note
            )


def benchmark_evaluation(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    model = context.get_model_directory("esnli")
    simulator = fetch_model(FaithfulnessConfig.simulator)
    for row_count in context.select_cases(16, 96):
        input_path = context.write_input(sample_validation_pairs(context.root, row_count))
        output = context.create_directory() / "out"
        timing = time_dinex_command("evaluate", model, input_path, "--output", output)
        baseline_timing = context.time_baseline(
            "evaluation", model=model, file=input_path, simulator=simulator
        )
        labels = [prediction["label"] for prediction in read_jsonl(output / "predictions.jsonl")]
        note = describe_agreement(labels, baseline_timing.measurements["labels"], "label")
        yield BenchmarkResult(
            "evaluate",
            "command",
            _format_case(row_count),
            timing,
            "plain script",
            baseline_timing,
            note,
        )


def _format_case(row_count: int) -> str:
    noun = "rows" if row_count > 1 else "row"
    return f"{row_count:,} e-SNLI {noun}"


def _call_api(kind: str, directory: Path, rows: list[dict]) -> dict:
    from dinex import load

    model = load(directory)
    with measure_gflops() as measurements:
        measurements["predictions"] = getattr(model, kind)(rows)
    return measurements
