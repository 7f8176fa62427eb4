"""The training loop's batching, schedule, precision and best-epoch selection."""

import dataclasses

import pytest
import torch
from support.samples import NLI, NLI_ROWS
from support.training_runs import create_task

from dinex.errors import RunError
from dinex.hardware import Hardware
from dinex.training import strategy
from dinex.training.config import TrainingConfig
from dinex.training.context import MemoryConfig, WorkerContext
from dinex.training.loop import compute_learning_rate_scale, plan_batches, train_model

CONFIG = TrainingConfig(epochs=6, batch_size=4, learning_rate=3e-3, precision="fp32")


@pytest.fixture
def create_tiny_task(create_tiny_model):
    return lambda kind, *rows: create_task(
        kind, create_tiny_model("t5" if kind == "generator" else "bert"), *rows
    )


def get_validation_losses(state):
    return [epoch["validation_loss"] for epoch in state.epochs]


@pytest.mark.parametrize("kind", ["generator", "predictor", "scorer"])
def test_losses_do_not_depend_on_micro_batch_size(create_tiny_task, kind):
    full_batch_losses, micro_batch_losses = (
        get_validation_losses(
            train_model(
                create_tiny_task(kind), CONFIG, 0, WorkerContext(memory=MemoryConfig(max_tokens))
            )
        )
        for max_tokens in (4096, 1)
    )
    assert full_batch_losses[-1] < full_batch_losses[0]
    assert micro_batch_losses == pytest.approx(full_batch_losses, rel=5e-3)


@pytest.mark.parametrize("kind", ["generator", "predictor"])
def test_sparse_embedding_gradient_matches_dense(create_tiny_task, kind, monkeypatch):
    embedding_weights = []
    for min_size in (1, 10**12):
        monkeypatch.setattr(strategy, "_MIN_SPARSE_EMBEDDING_SIZE", min_size)
        training_task = create_tiny_task(kind)
        train_model(training_task, CONFIG, 0, WorkerContext(memory=MemoryConfig(40)))
        embedding = next(
            module
            for module in training_task.model.modules()
            if isinstance(module, torch.nn.Embedding)
        )
        assert embedding.sparse == (min_size == 1)
        embedding_weights.append(embedding.weight)
    torch.testing.assert_close(*embedding_weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["generator", "predictor"])
def test_bf16_loss_tracks_fp32(create_tiny_task, kind):
    states = [
        train_model(
            create_tiny_task(kind),
            TrainingConfig(epochs=1, precision=precision),
            0,
            WorkerContext(),
        )
        for precision in ("fp32", "bf16")
    ]
    fp32_losses, bf16_losses = map(get_validation_losses, states)
    assert bf16_losses != fp32_losses and bf16_losses == pytest.approx(fp32_losses, rel=0.05)


def test_best_epoch_weights_are_restored(create_tiny_task):
    # Fitting the training labels increases the loss on these rows.
    next_label = dict(zip(NLI.labels, (*NLI.labels[1:], NLI.labels[0]), strict=True))
    mislabelled_rows = [dataclasses.replace(row, label=next_label[row.label]) for row in NLI_ROWS]
    training_task = create_tiny_task("predictor", mislabelled_rows)
    state = train_model(training_task, CONFIG, 0, WorkerContext())
    assert state.best_epoch < CONFIG.epochs
    loss = training_task.model(
        training_task.build_examples(training_task.validation, None)
    ).loss.item() / len(mislabelled_rows)
    assert loss == pytest.approx(get_validation_losses(state)[state.best_epoch - 1], rel=1e-4)


def test_nan_loss_stops_training(create_tiny_task):
    training_task = create_tiny_task("generator")
    training_task.model.network.encoder.final_layer_norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="step 1 of 12 is nan"):
        train_model(training_task, CONFIG, 0, WorkerContext())


def test_each_epoch_is_a_distinct_seeded_permutation():
    first, second = (list(plan_batches(10, 4, 0, epoch)) for epoch in (0, 1))
    assert [len(batch) for batch in first] == [4, 4, 2]
    assert sorted(index for batch in first for index in batch) == list(range(10))
    assert first != second and first == list(plan_batches(10, 4, 0, 0))


def test_learning_rate_warms_up_and_decays_without_reaching_zero():
    scales = [compute_learning_rate_scale(step, 6, warmup=0.34) for step in range(6)]
    assert scales == pytest.approx([1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4])


@pytest.mark.parametrize(
    ("features", "precision"), [({"avx2": True}, "fp32"), ({"amx_bf16": True}, "bf16")]
)
def test_auto_precision_follows_cpu_features(monkeypatch, features, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert (
        TrainingConfig().resolve_defaults(Hardware.detect_local(use_gpu=False)).precision
        == precision
    )
