"""Rare labels are oversampled, and balanced labels are not."""

import dataclasses
from collections import Counter

import pytest
import torch
from support.samples import write_jsonl

from dinex.data.schema import Row, Task
from dinex.data.splits import load_splits
from dinex.models.config import PredictorConfig
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.plan import ExplainPlan, split_training_rows
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore
from dinex.training.config import PerturbationConfig, TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.label_balance import compute_epoch_indices, has_rare_labels
from dinex.training.loop import train_model
from dinex.training.tasks import create_predictor_task
from dinex.workflows.job_files import load_job

TASK = Task(("text",), ("a", "b"))


def create_rows(labels):
    return [
        Row(str(index), {"text": f"Case {index}"}, (), label) for index, label in enumerate(labels)
    ]


@pytest.mark.parametrize(
    ("counts", "expected"), [((600, 400), False), ((6, 2), False), ((300, 100), True)]
)
def test_imbalance_is_detected_beyond_sampling_noise(counts, expected):
    assert has_rare_labels(TASK, create_rows("a" * counts[0] + "b" * counts[1])) == expected


def test_rare_rows_repeat_by_the_root_of_their_rarity():
    repeats = Counter(compute_epoch_indices("a" * 100 + "b" * 25 + "c" * 4))
    assert list(repeats.values()) == [1] * 100 + [2] * 25 + [5] * 4


def test_long_tail_of_labels_only_doubles_an_epoch():
    labels = ["common"] * 1000 + [f"rare {index % 100}" for index in range(1000)]
    assert len(compute_epoch_indices(labels)) == 4000


@pytest.mark.parametrize(("period", "changes_key"), [(2, False), (10, True)])
def test_balancing_changes_the_key_only_for_rare_labels(
    create_tiny_model, tmp_path, period, changes_key
):
    records = [
        {"text": f"Case {index}", "label": "ab"[index % period == 0]} for index in range(100)
    ]
    path = tmp_path / "job.yaml"
    path.write_text(f"data: {{train: {write_jsonl(tmp_path / 'rows.jsonl', records)}}}")
    overrides = ["predictor.explanations=none", f"predictor.model={create_tiny_model('bert')}"]
    keys = set()
    for extra_overrides in ([], ["predictor.balance_labels=false"]):
        job = load_job(path, overrides + extra_overrides)
        context = RunContext(
            job, ArtifactStore.from_location(str(tmp_path)), Cluster(job.resources)
        )
        keys.add(ExplainPlan(context, load_splits(job.data)).predictor.artifact.key)
    assert len(keys) == 1 + changes_key


def test_best_epoch_is_selected_by_macro_f1(create_tiny_model):
    items = [(row, []) for row in create_rows("a" * 18 + "bb")]
    config = PredictorConfig("bp", "none")
    training_task = create_predictor_task(
        create_tiny_model("bert"),
        items,
        items,
        TASK,
        config,
        PerturbationConfig(0),
        balance_labels=True,
    )
    # The first epoch predicts only the majority. The second finds both rare rows, with 3 errors.
    predictions = iter([[0] * 20, [0] * 15 + [1] * 5])
    compute_logits = training_task.model.compute_logits

    def compute_scripted_logits(examples):
        if training_task.model.training:
            return compute_logits(examples)
        return torch.eye(2)[next(predictions)]

    training_task.model.compute_logits = compute_scripted_logits
    state = train_model(training_task, TrainingConfig(2, 12, precision="fp32"), 0, WorkerContext())
    scores = [
        (epoch["validation_accuracy"], epoch["validation_macro_f1"]) for epoch in state.epochs
    ]
    assert scores == [pytest.approx((0.9, 9 / 19)), pytest.approx((0.85, (10 / 11 + 4 / 7) / 2))]
    assert (state.best_epoch, len(state.steps)) == (2, 4)


def test_predictor_keeps_rows_of_the_only_explained_label():
    rows = create_rows("a" * 90 + "b" * 10)
    rows[90:] = [dataclasses.replace(row, explanations=("It is rare.",)) for row in rows[90:]]
    generator_rows, predictor_rows = split_training_rows(rows, 0.2, 0)
    assert generator_rows and sum(row.label == "b" for row in predictor_rows) >= 4
