"""Time every feature against its baseline, and write one table. docs/speed.md has the method."""

import functools
import sys
import tempfile
import time
from pathlib import Path

import augmentation
import end_to_end
import generation
import inference
import serving
import training
import worker_scaling
from harness import BenchmarkContext, BenchmarkResult, create_argument_parser

from dinex.data.formats.writers import write_rows

DEFAULT_PARTS = {
    **{
        name: functools.partial(augmentation.benchmark_augmentation, name)
        for name in augmentation.ROW_COUNTS
    },
    "training": training.benchmark_training,
    "generation": generation.benchmark_generation,
    "predict": functools.partial(inference.benchmark_inference, "predict"),
    "evaluate": inference.benchmark_evaluation,
    "interpret": functools.partial(inference.benchmark_inference, "interpret"),
    "serve": serving.benchmark_serving,
    "demo": end_to_end.benchmark_demo,
    "run": end_to_end.benchmark_reduced_job,
}
# Not run by default, because they raise the total time above an hour.
LONG_PARTS = {
    **{name: functools.partial(end_to_end.benchmark_job, name) for name in ("esnli", "ecqa")},
    "workers": worker_scaling.benchmark_scaling,
}
HEADER = (
    "| Feature | Interface | Input | DINEX, s | Baseline | Baseline, s | Ratio | Start-up, s | "
    "GB: DINEX; baseline | Of peak GFLOP/s | Note |\n" + "| --- " * 11 + "|"
)


def convert_to_row(result: BenchmarkResult) -> dict:
    timing, baseline_timing = result.timing, result.baseline_timing
    return {
        "feature": result.feature,
        "interface": result.interface,
        "case": result.case,
        "peer": result.baseline_name,
        "ratio": round(baseline_timing.seconds / timing.seconds, 3),
        "seconds": round(timing.seconds, 2),
        "peer_seconds": round(baseline_timing.seconds, 2),
        "startup_seconds": None
        if timing.startup_seconds is None
        else round(timing.startup_seconds, 1),
        "peak_mb": timing.peak_megabytes,
        "peer_peak_mb": baseline_timing.peak_megabytes,
        "precision": timing.measurements.get("precision"),
        "gflops": timing.measurements.get("gflops"),
        "ceiling_gflops": timing.measurements.get("peak_gflops"),
        "note": result.note,
    }


def format_table_line(row: dict) -> str:
    peak_gflops = row["ceiling_gflops"]
    cells = [
        *(row[key] for key in ("feature", "interface", "case")),
        f"{row['seconds']:.1f}",
        row["peer"],
        f"{row['peer_seconds']:.1f}",
        f"**{row['ratio']:.2f}**",
        row["startup_seconds"] or "",
        f"{row['peak_mb'] / 1000:.1f}; {row['peer_peak_mb'] / 1000:.1f}",
        f"{row['gflops'] / peak_gflops:.0%} of {peak_gflops:.0f}, {row['precision']}"
        if peak_gflops
        else "",
        row["note"],
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(DEFAULT_PARTS | LONG_PARTS)}")
    parser.add_argument("--peer-python", default=sys.executable, help="see the Makefile")
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"])
    parser.add_argument("--output", type=Path, default=Path("runs/bench.jsonl"))
    options, start_time, rows = parser.parse_args(), time.time(), []
    if unknown_parts := set(options.parts) - set(DEFAULT_PARTS | LONG_PARTS):
        parser.error(f"unknown parts: {', '.join(unknown_parts)}")
    sizes, directory = tuple(options.sizes or ("small", "large")), options.output.with_suffix("")
    print(HEADER)
    for part in options.parts or DEFAULT_PARTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            context = BenchmarkContext(
                options.root, directory, Path(temporary_directory), options.peer_python, sizes
            )
            for result in (DEFAULT_PARTS | LONG_PARTS)[part](context):
                rows.append(convert_to_row(result))
                print(format_table_line(rows[-1]), flush=True)
                write_rows(rows, options.output)
    minutes = (time.time() - start_time) / 60
    print(f"\nFinished in {minutes:.0f} minutes. The rows are in {options.output}")


if __name__ == "__main__":
    main()
