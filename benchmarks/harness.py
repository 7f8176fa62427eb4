"""Inputs, baseline launching and the result type that all benchmarks share."""

import argparse
import functools
import json
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from timing import Timing, time_command

from dinex.data.formats.writers import write_rows
from dinex.data.normalization import normalize_text
from dinex.data.parsing.reader import Reader
from dinex.data.sampling import sample_rows
from dinex.data.sources.registry import DatasetName, get_dataset_files
from dinex.data.splits import DataConfig, SplitLimits, Splits, load_splits
from dinex.models.sources import ModelSource

BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
JOBS_DIRECTORY = BENCHMARKS_DIRECTORY.parent / "jobs"
# Enough training for explanations of typical length. In fp32 the baselines generate the same text.
_MODEL_OVERRIDES = {
    "esnli": "data.limit.train=400 generator.share=0.75 generator.engine.precision=fp32",
    "snli-layers": "data.limit.train=128 layers.probe_rows=32",
}
# The baselines' scripts do none of this work.
TRAINING_ONLY = ("check.model=null", "predictor.calibrate=false", "predictor.baseline=false")
_OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


@dataclass(frozen=True)
class BenchmarkResult:
    """One row of the table: DINEX and a baseline on the same input."""

    feature: str
    interface: str
    case: str
    timing: Timing
    baseline_name: str
    baseline_timing: Timing
    note: str = ""


@dataclass(frozen=True)
class BenchmarkContext:
    """The directories and options of one benchmark run."""

    root: str | None
    """The directory of named datasets, or None to use the hub."""
    directory: Path
    """Holds the trained models, which later runs reuse."""
    temporary_directory: Path
    baseline_python: str
    sizes: tuple[str, ...]

    def select_cases(self, small: object, large: object) -> list:
        """Return `small`, `large` or both, according to `sizes`."""
        return [{"small": small, "large": large}[size] for size in self.sizes]

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def write_input(self, rows: Iterable[dict]) -> Path:
        write_rows(rows, path := self.create_directory() / "rows.jsonl")
        return path

    def get_data_root_overrides(self) -> list[str]:
        return [f"data.root={self.root}"] if self.root else []

    def get_model_directory(self, job: str) -> Path:
        """Return the model directory of the shipped job named `job`, training it if necessary."""
        overrides = [
            *_MODEL_OVERRIDES[job].split(),
            "data.limit.validation=32",
            "data.limit.test=32",
        ]
        overrides += [
            *self.get_data_root_overrides(),
            f"store={self.directory}/store",
            f"output={self.directory / job}",
        ]
        if not (self.directory / job).exists():
            time_dinex_command("run", JOBS_DIRECTORY / f"{job}.yaml", *overrides, *TRAINING_ONLY)
        return self.directory / job / "model"

    def create_baseline_command(self, script: str, **task: object) -> list[object]:
        """Return the command for `baselines/{script}.py`, with `task` saved as its argument."""
        (path := self.create_directory() / "task.json").write_text(json.dumps(task, default=str))
        return [self.baseline_python, BENCHMARKS_DIRECTORY / "baselines" / f"{script}.py", path]

    def time_baseline(self, script: str, **task: object) -> Timing:
        command = self.create_baseline_command(script, **task)
        return time_command(
            command,
            _OFFLINE_ENVIRONMENT,
            measurements_path=command[-1].with_name("measurements.json"),
        )


def time_dinex_command(*cli_arguments: object) -> Timing:
    return time_command([sys.executable, "-m", "dinex", *cli_arguments])


@functools.cache
def fetch_model(name: str) -> Path:
    return ModelSource.from_name(name).fetch_files()


def describe_agreement(values: list, baseline_values: list, field_name: str) -> str:
    """Report how many pairs of values are equal. `field_name` says what the values are."""
    match_count = sum(
        value == baseline_value
        for value, baseline_value in zip(values, baseline_values, strict=True)
    )
    return f"same {field_name} on {match_count:,}"


def read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--root", help="a directory of named datasets; by default the hub is used")
    return parser


def load_training_splits(dataset: DatasetName, root: str | None, row_count: int) -> Splits:
    return load_splits(DataConfig(dataset, root, limit=SplitLimits(train=row_count), seed=1))


@functools.cache
def sample_validation_pairs(root: str | None, row_count: int) -> list[dict]:
    rows = Reader().iter_rows(*get_dataset_files("esnli", "validation", root))
    return [
        row.to_canonical() | {"explanation": row.explanation}
        for row in sample_rows(rows, row_count, "speed")
    ]


def sample_explanations(
    dataset: DatasetName, root: str | None, row_count: int, seed: str
) -> list[dict]:
    """Sample distinct explanations from the train split, as rows for `dinex augment`."""
    rows = Reader().iter_rows(*get_dataset_files(dataset, "train", root))
    rows_by_text = {normalize_text(row.explanation): row for row in rows if row.explanation}
    sampled_rows = sample_rows(rows_by_text.values(), row_count, seed)
    return [{"id": f"{dataset}:{row.id}", "explanation": row.explanation} for row in sampled_rows]
