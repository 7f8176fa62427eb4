"""Measure the accuracy cost of running the generator in int8. Only validation rows are scored.

One trained generator explains the rows in fp32 and in int8. A predictor is then trained on each set
of explanations with every seed, since the seed alone can change the accuracy by several points.
"""

import math
import tempfile
from pathlib import Path

import torch
from harness import (
    JOBS_DIRECTORY,
    TRAINING_ONLY,
    create_argument_parser,
    describe_agreement,
    fetch_model,
    time_dinex_command,
)
from scipy import stats

from dinex.config.job import JobConfig, extract_model_config
from dinex.data.schema import Task
from dinex.data.splits import load_splits
from dinex.hardware import Hardware
from dinex.inference.label_predictor import LabelPredictor
from dinex.inference.schema import InferenceOptions
from dinex.models.config import PredictorConfig
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.sources import ModelSource
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.plan import ExplainPlan
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore
from dinex.training.context import WorkerContext
from dinex.training.learning_rates import resolve_predictor_rate
from dinex.training.loop import train_model
from dinex.training.tasks import create_predictor_task
from dinex.workflows.job_files import load_job

VALIDATION_ROWS = {"ecqa": 1090, "esnli": 1300}


def generate_explanations(
    name: str, precision: str, root: str | None
) -> tuple[JobConfig, Task, list[list]]:
    """Return the job, its task, and explained rows for training, epoch selection and scoring."""
    path = JOBS_DIRECTORY / f"{name}.yaml"
    overrides = [f"data.root={root}"] if root else []
    overrides += [f"generator.engine.precision={precision}"]
    overrides += [f"data.limit.validation={VALIDATION_ROWS[name]}", "data.limit.test=1"]
    overrides += ["store=runs/precision/store", f"output=runs/precision/{name}-{precision}"]
    # The job's own predictor is not used.
    time_dinex_command("run", path, *overrides, "predictor.training.epochs=1", *TRAINING_ONLY)
    job, selection_row_count = load_job(path, overrides), load_job(path).data.limit.validation
    splits = load_splits(job.data)
    with Cluster(job.resources, None) as cluster:
        stage = ExplainPlan(
            RunContext(job, ArtifactStore.from_location(job.store), cluster), splits
        ).predictor
        train_rows, validation_rows = (
            list(stage.iter_explained_rows(split)) for split in ("train", "validation")
        )
    return (
        job,
        splits.task,
        [train_rows, validation_rows[:selection_row_count], validation_rows[selection_row_count:]],
    )


def score_predictor(
    job: JobConfig, task: Task, partitions: list[list], encoder_directory: Path, seed: int
) -> list[bool]:
    """Train a predictor with `seed`, and return whether each scored row is predicted correctly."""
    predictor_config = extract_model_config(PredictorConfig, job.predictor)
    hardware = Hardware.detect_local()
    items = (
        [(row, explanation_set.texts) for row, explanation_set in partition]
        for partition in partitions[:2]
    )
    torch.manual_seed(seed)
    training_task = create_predictor_task(
        encoder_directory, *items, task, predictor_config, job.predictor.perturbation
    )
    training_config = resolve_predictor_rate(
        job.predictor.training, ModelSource.from_name(job.predictor.model)
    )
    train_model(
        training_task,
        training_config.resolve_defaults(hardware),
        seed,
        WorkerContext(device=hardware.device),
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        training_task.model.save_weights(directory := Path(temporary_directory))
        Tokenizer(encoder_directory).save_files(directory)
        predictions = LabelPredictor(directory, task, predictor_config, hardware.device)(
            partitions[2], InferenceOptions()
        )
    return [
        prediction["label"] == row.label
        for prediction, (row, _) in zip(predictions, partitions[2], strict=True)
    ]


def format_comparison(fp32_results: list[list[bool]], int8_results: list[list[bool]]) -> str:
    """Both inputs are indexed by seed and row. The interval sums the variances over both axes."""
    fp32_scores, int8_scores = (
        torch.tensor(results).double() * 100 for results in (fp32_results, int8_results)
    )
    gains = int8_scores - fp32_scores
    standard_error = math.sqrt(sum(stats.sem(gains.mean(axis)) ** 2 for axis in (0, 1)))
    margin = standard_error * stats.t.ppf(0.975, len(gains) - 1)
    return (
        f"fp32 {fp32_scores.mean():.1f}%, int8 {int8_scores.mean():.1f}%: "
        f"{gains.mean():+.1f} ± {margin:.1f} "
        f"points on {gains.shape[1]} rows; fp32's seeds give {fp32_scores.mean(1).min():.1f} to "
        f"{fp32_scores.mean(1).max():.1f}"
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="each takes 4 minutes on two cores")
    options = parser.parse_args()
    for name in VALIDATION_ROWS:
        results, texts = [], []
        for precision in ("fp32", "int8"):
            job, task, partitions = generate_explanations(name, precision, options.root)
            encoder_directory = fetch_model(job.predictor.model)
            results.append(
                [
                    score_predictor(job, task, partitions, encoder_directory, seed)
                    for seed in range(options.seeds)
                ]
            )
            texts.append(
                [
                    explanation_set.texts
                    for partition in partitions
                    for _, explanation_set in partition
                ]
            )
        agreement = describe_agreement(*texts, "explanation")
        print(
            f"{name}: {format_comparison(*results)}; {agreement} of {len(texts[0]):,}", flush=True
        )


if __name__ == "__main__":
    main()
