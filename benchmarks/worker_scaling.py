"""Two workers against one, with one core each."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from augmentation import sample_corpus, time_augment_command
from harness import BenchmarkContext, BenchmarkResult, sample_validation_pairs, time_dinex_command
from timing import Timing

from dinex.pipeline.stages.batch_inference import SHARD_ROWS
from dinex.pipeline.stages.rewrite_methods import CR_SHARD_ROWS


def benchmark_scaling(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    texts = sample_corpus(context, 6 * CR_SHARD_ROWS)
    pairs = sample_validation_pairs(context.root, 4 * SHARD_ROWS)
    model = context.get_model_directory("esnli")

    def time_augment(directory: Path, *overrides: str) -> Timing:
        return time_augment_command("cr", context.write_input(texts), directory, *overrides)

    def time_predict(directory: Path, *overrides: str) -> Timing:
        path_overrides = ["--output", directory / "out.jsonl", f"store={directory}/store"]
        return time_dinex_command(
            "predict", model, context.write_input(pairs), *path_overrides, *overrides
        )

    for name, time_workload, rows in (
        ("augment cr", time_augment, texts),
        ("predict", time_predict, pairs),
    ):
        one_worker_timings, two_worker_timings = (
            _time_with_workers(worker_count, time_workload, context.create_directory())
            for worker_count in (1, 2)
        )
        feature, case = f"{name}, 2 workers", f"{len(rows):,} rows"
        for interface, timing, baseline_timing in zip(
            ("command", "stage"), two_worker_timings, one_worker_timings, strict=True
        ):
            yield BenchmarkResult(feature, interface, case, timing, "1 worker", baseline_timing)


def _time_with_workers(
    worker_count: int, time_workload: Callable[..., Timing], directory: Path
) -> tuple[Timing, Timing]:
    """Return the timing of the command, and of all its shards at the steady-state rate.

    That rate excludes each worker's first shard, which includes loading the model.
    """
    command_timing = time_workload(
        directory, f"resources.workers={worker_count}", f"resources.cpus={worker_count}"
    )
    end_times = sorted(path.stat().st_mtime for path in directory.glob("store/*/*/shard-*.json"))
    seconds_per_shard = (end_times[-1] - end_times[worker_count - 1]) / (
        len(end_times) - worker_count
    )
    return command_timing, dataclasses.replace(
        command_timing, seconds=seconds_per_shard * len(end_times), startup_seconds=None
    )
