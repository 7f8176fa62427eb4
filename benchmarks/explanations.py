"""Run the job that `dinex init` writes on a public dataset, and score it with swapped explanations.

    python benchmarks/explanations.py obqa --root DATA [--test-rows 500] [KEY=VALUE ...]

The dataset is written as a user's own files, with 1,500 training rows and 200 validation rows.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from dinex.data.formats.writers import write_rows
from dinex.data.sampling import create_derangement, sample_rows
from dinex.data.schema import Completion, ExplanationSet, Row
from dinex.data.splits import DataConfig, SplitLimits, load_splits
from dinex.hardware import Hardware
from dinex.inference.loading import load_label_predictor
from dinex.inference.schema import InferenceOptions
from dinex.models.config import WeightLayout
from dinex.models.model_directory import ModelDirectory

TARGET_ACCURACIES = {"obqa": 0.8, "ecqa": 0.75, "ecare": 0.8, "comve": 0.95, "esnli": 0.95}
LIMITS = SplitLimits(train=1500, validation=200)


def read_json_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def iter_ecare_records(root: Path, split: str) -> Iterable[dict]:
    """Join e-CARE's two files. Its `cause` and `effect` hold the answer, and are unused."""
    explanations = read_json_lines(root / "ecare" / f"{split}_explanations.jsonl")
    texts = {record["index"]: record["conceptual_explanation"] for record in explanations}
    for record in read_json_lines(root / "ecare" / f"{split}.jsonl"):
        choices = [record["hypothesis1"], record["hypothesis2"]]
        yield {
            "id": record["index"],
            "question": f"{record['premise']} What is the {record['ask-for']}?",
            "choices": choices,
            "label": choices[record["label"]],
            "explanation": texts[record["index"]],
        }


def load_rows(dataset: str, root: Path, directory: Path) -> dict[str, Sequence[Row]]:
    """Return each split. ECQA's test rows are those from CommonsenseQA's development set."""
    config = DataConfig(
        dataset=dataset if dataset != "ecare" else None, root=str(root), limit=LIMITS
    )
    if dataset == "ecare":
        train_path, test_path = directory / "all-train.jsonl", directory / "all-test.jsonl"
        write_rows(iter_ecare_records(root, "train"), train_path)
        write_rows(iter_ecare_records(root, "dev"), test_path)
        config = DataConfig(train=str(train_path), test=str(test_path), limit=LIMITS)
    splits = load_splits(config)
    rows: dict[str, Sequence[Row]] = dict(splits.rows)
    if splits.unseen_ids:
        rows["test"] = [row for row in rows["test"] if row.id in splits.unseen_ids]
    return rows


def compute_swapped_accuracy(output: Path, rows: Sequence[Row]) -> float:
    """Give the predictor another test row's explanation for each of `rows`."""
    texts = [record["explanations"][0] for record in read_json_lines(output / "predictions.jsonl")]
    donors = create_derangement(len(rows), "swap")
    items = [
        (row, ExplanationSet((Completion(texts[donor]),)))
        for row, donor in zip(rows, donors, strict=True)
    ]
    model = ModelDirectory.from_location(output / "model")
    predictor = load_label_predictor(model, Hardware.detect_local().device, WeightLayout.ANY)
    predictions = predictor(items, InferenceOptions())
    return fmean(
        row.label == values["label"] for row, values in zip(rows, predictions, strict=True)
    )


def run_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "dinex", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=TARGET_ACCURACIES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/explanations"))
    parser.add_argument("--test-rows", type=int, default=500)
    parser.add_argument("--no-swap", action="store_true")
    parser.add_argument("--teacher", action="store_true", help="remove the gold explanations")
    options = parser.parse_intermixed_args()
    directory = options.output / (options.dataset + ("-teacher" if options.teacher else ""))
    directory.mkdir(parents=True, exist_ok=True)
    rows = load_rows(options.dataset, options.root, directory)
    rows["test"] = sample_rows(rows["test"], options.test_rows, 0)
    for split, split_rows in rows.items():
        if options.teacher and split != "test":
            split_rows = [replace(row, explanations=()) for row in split_rows]
        write_rows(map(Row.to_canonical, split_rows), directory / f"{split}.jsonl")
    job_path, output = directory / "job.yaml", directory / "run"
    job_path.unlink(missing_ok=True)
    run_command("init", directory / "train.jsonl", "--output", job_path)
    start_time = time.monotonic()
    run_command(
        *("run", job_path, f"output={output}", f"store={options.output / 'store'}"),
        *(f"data.{split}={directory / split}.jsonl" for split in ("validation", "test")),
        *("data.limit.validation=null", "data.limit.test=null"),
        f"predictor.target_accuracy={TARGET_ACCURACIES[options.dataset]}",
        *options.overrides,
    )
    minutes = (time.monotonic() - start_time) / 60
    metrics = json.loads((output / "metrics.json").read_text(encoding="utf-8"))
    names = ("rows", "accuracy", "baselines", "explanation_gain", "explanations", "abstention")
    result = {"dataset": options.dataset, "minutes": minutes} | {
        name: metrics[name] for name in names
    }
    result["calibration_error"] = metrics["calibration"]["expected_error"]
    if not options.no_swap:
        result["swapped_accuracy"] = compute_swapped_accuracy(output, rows["test"])
    print(json.dumps(result))


if __name__ == "__main__":
    main()
