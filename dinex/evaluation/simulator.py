"""Train a simulator to predict another model's labels, for the simulatability metric."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dinex.data.sampling import compute_fingerprint
from dinex.data.schema import Row, Task
from dinex.hashing import compute_hash
from dinex.models.config import PredictorConfig
from dinex.models.networks.predictor import Predictor
from dinex.models.ops.batching import run_batched
from dinex.models.ops.onednn import use_onednn
from dinex.training.config import PerturbationConfig, TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import ExplainedRow, create_predictor_task

VIEWS = ("both", "context", "explanation")
MIN_ROWS = 16

ViewResults = dict[str, bool]


def run_simulator(
    model_directory: Path,
    rows: Sequence[Row],
    task: Task,
    max_input_tokens: int,
    training_config: TrainingConfig,
    device: str,
) -> list[ViewResults | None]:
    """Return whether each row's label is predicted from each of `VIEWS`, with two folds.

    `model_directory` holds the pretrained encoder. Every result is None if there are fewer than
    `MIN_ROWS` rows or a fold is empty.
    """
    folds = [int(compute_hash("half", compute_fingerprint(row)), 16) % 2 for row in rows]
    results: list[ViewResults | None] = [None] * len(rows)
    if len(rows) < MIN_ROWS or len(set(folds)) < 2:
        return results
    predictor_config = PredictorConfig(
        "bp", "gold", overlap_guard=0, max_input_tokens=max_input_tokens
    )
    for fold in (0, 1):
        pairs = zip(rows, folds, strict=True)
        train_items = [
            view for row, row_fold in pairs if row_fold != fold for view in _create_views(row)
        ]
        torch.manual_seed(fold)
        training_task = create_predictor_task(
            model_directory,
            train_items,
            train_items[: training_config.batch_size],
            task,
            predictor_config,
            PerturbationConfig(0),
        )
        train_model(training_task, training_config, fold, WorkerContext(device=device))
        test_indices = [index for index, row_fold in enumerate(folds) if row_fold == fold]
        test_items = [view for index in test_indices for view in _create_views(rows[index])]
        examples: Any = training_task.build_examples(test_items, None)
        assert isinstance(training_task.model, Predictor)
        use_onednn(training_task.model)
        is_correct = iter(run_batched(training_task.model.eval().is_correct, examples, device))
        for index in test_indices:
            results[index] = {view: next(is_correct) for view in VIEWS}
    return results


def _create_views(row: Row) -> list[ExplainedRow]:
    return [(row, row.explanations), (row, [""]), (row.strip_context(), row.explanations)]
