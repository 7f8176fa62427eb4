"""Two DeepSpeed ranks compared with a single process, and resuming after a kill."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import training_runs
from support.samples import NLI, NLI_ROWS
from support.training_runs import (
    MEMORY_CONFIGS,
    MODEL_KINDS,
    ONE_EPOCH,
    THREE_EPOCHS,
    TWENTY_STEPS,
    run_training,
)

from dinex.data.schema import ExplanationSet
from dinex.engines.config import EngineConfig
from dinex.engines.factory import create_engine
from dinex.inference.label_predictor import LabelPredictor
from dinex.inference.schema import InferenceOptions
from dinex.inference.text_scorer import TextScorer
from dinex.models.config import PredictorConfig
from dinex.training.context import WorkerContext

# A relative tolerance, which docs/clusters.md documents.
LOSS_TOLERANCE = 1e-3


def copy_with_dropout(source, destination, **dropout_rates):
    config = json.loads((shutil.copytree(source, destination) / "config.json").read_text())
    (destination / "config.json").write_text(json.dumps(config | dropout_rates))
    return destination


@pytest.fixture(scope="module")
def bert_with_dropout(create_tiny_model, tmp_path_factory):
    return copy_with_dropout(
        create_tiny_model("bert"),
        tmp_path_factory.mktemp("model") / "model",
        hidden_dropout_prob=0.2,
    )


@pytest.fixture(scope="module")
def flan_without_dropout(flan_directory, tmp_path_factory):
    return copy_with_dropout(
        flan_directory, tmp_path_factory.mktemp("model") / "model", dropout_rate=0.0
    )


@pytest.fixture(scope="module")
def distributed_runs(create_tiny_model, bert_with_dropout, flan_without_dropout, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("distributed")
    model_directories = {
        "t5": create_tiny_model("t5"),
        "llama": create_tiny_model("llama"),
        "bert": create_tiny_model("bert"),
        "bert with dropout": bert_with_dropout,
        "flan": flan_without_dropout,
    }
    workers = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                training_runs.__name__,
                rank,
                output_directory,
                json.dumps(model_directories, default=str),
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in "01"
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return output_directory, json.loads((output_directory / "results.json").read_text())


def get_losses(state):
    return [step["loss"] for step in state["steps"]] + [
        epoch["validation_loss"] for epoch in state["epochs"]
    ]


def get_learning_rates(state):
    return [step["learning_rate"] for step in state["steps"]]


def compute_outputs(kind, model_directory):
    texts = [row.explanation for row in NLI_ROWS]
    if kind in ("generator", "lora"):
        return create_engine(model_directory, EngineConfig("transformers"), "cpu").generate(
            texts, 8
        )
    if kind == "scorer":
        return TextScorer(model_directory, "cpu")(texts)
    predictions = LabelPredictor(model_directory, NLI, PredictorConfig(), "cpu")(
        [(row, ExplanationSet.from_gold_row(row)) for row in NLI_ROWS], InferenceOptions()
    )
    return [
        probability
        for prediction in predictions
        for probability in prediction["probabilities"].values()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMORY_CONFIGS)
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_two_ranks_match_single_process_losses_and_outputs(
    distributed_runs, create_tiny_model, tmp_path, kind, name
):
    output_directory, results = distributed_runs
    model_directory = create_tiny_model(MODEL_KINDS[kind])
    single_process = run_training(
        kind, model_directory, THREE_EPOCHS, WorkerContext(), export_directory=tmp_path / "single"
    )
    assert get_losses(results[f"{kind} {name}"]) == pytest.approx(
        get_losses(single_process), rel=LOSS_TOLERANCE
    )
    expected = compute_outputs(kind, tmp_path / "single")
    approximate = expected if kind in ("generator", "lora") else pytest.approx(expected, abs=1e-3)
    assert compute_outputs(kind, output_directory / f"{kind} {name}") == approximate


@pytest.mark.slow
def test_lora_resumes_under_zero_3_from_a_checkpoint_of_its_adapters_alone(distributed_runs):
    output_directory, results = distributed_runs
    assert results["resumed lora"]["resumed_at"] == [4]
    expected_losses = pytest.approx(get_losses(results["lora ZeRO-3"]), rel=LOSS_TOLERANCE)
    assert get_losses(results["resumed lora"]) == expected_losses
    weights_path = next((output_directory / "lora store").rglob("weights.safetensors"))
    assert all(".lora_" in name for name in load_file(weights_path))
    resumed, uninterrupted = (
        load_file(output_directory / name / "model.safetensors")
        for name in ("resumed lora", "lora ZeRO-3")
    )
    torch.testing.assert_close(resumed, uninterrupted)


@pytest.mark.slow
def test_zero_3_preserves_untied_flan_lm_head(distributed_runs, flan_without_dropout, tmp_path):
    output_directory, results = distributed_runs
    single_process = run_training(
        "generator",
        flan_without_dropout,
        ONE_EPOCH,
        WorkerContext(),
        export_directory=tmp_path / "single",
    )
    assert get_losses(results["flan"]) == pytest.approx(
        get_losses(single_process), rel=LOSS_TOLERANCE
    )
    before, after = (
        load_file(directory / "model.safetensors")
        for directory in (flan_without_dropout, output_directory / "flan")
    )
    assert 0 < (after["lm_head.weight"] - before["lm_head.weight"]).abs().max() < 1e-3
    assert not torch.allclose(after["lm_head.weight"], after["shared.weight"], atol=1)
    assert compute_outputs("generator", output_directory / "flan") == compute_outputs(
        "generator", tmp_path / "single"
    )


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [2, 3])
def test_zero_bf16_tracks_fp32_and_resumed_run_matches_uninterrupted(distributed_runs, zero_stage):
    output_directory, results = distributed_runs
    bf16_losses = get_losses(results[f"bf16 {zero_stage}"])
    fp32_losses = get_losses(results[f"predictor ZeRO-{zero_stage}"])
    assert bf16_losses != fp32_losses and bf16_losses == pytest.approx(fp32_losses, rel=0.1)
    uninterrupted = results[f"uninterrupted {zero_stage}"]
    resumed = results[f"resumed {zero_stage}"]
    assert (resumed["resumed_at"], len(resumed["steps"])) == ([10], 20)
    assert get_learning_rates(resumed) == get_learning_rates(uninterrupted)
    assert get_losses(resumed) == pytest.approx(get_losses(uninterrupted), rel=1e-6)
    exported = [
        compute_outputs("predictor", output_directory / f"{name} {zero_stage}")
        for name in ("resumed", "uninterrupted")
    ]
    assert exported[0] == pytest.approx(exported[1], abs=1e-6)


@pytest.mark.slow
def test_single_process_resumes_two_rank_zero_3_checkpoint(distributed_runs, create_tiny_model):
    uninterrupted = run_training(
        "predictor", create_tiny_model("bert"), TWENTY_STEPS, WorkerContext()
    )
    resumed = run_training(
        "predictor",
        create_tiny_model("bert"),
        TWENTY_STEPS,
        WorkerContext(),
        store=distributed_runs[0] / "interrupted store",
    )
    assert resumed["resumed_at"] == [10] and get_learning_rates(resumed) == get_learning_rates(
        uninterrupted
    )
    assert get_losses(resumed) == pytest.approx(get_losses(uninterrupted), rel=LOSS_TOLERANCE)


@pytest.mark.parametrize("kill_after_step", [3, 10, 19])
def test_killed_run_resumes_exactly_and_retains_best_and_last_two_checkpoints(
    bert_with_dropout, tmp_path, kill_after_step
):
    arguments = ("predictor", bert_with_dropout, TWENTY_STEPS, WorkerContext())
    uninterrupted = run_training(*arguments, export_directory=tmp_path / "uninterrupted")
    run_training(*arguments, store=tmp_path, kill_after_step=kill_after_step)
    resumed = run_training(*arguments, store=tmp_path, export_directory=tmp_path / "resumed")
    assert resumed["resumed_at"] == [kill_after_step // 2 * 2]
    assert (get_learning_rates(resumed), get_losses(resumed)) == (
        get_learning_rates(uninterrupted),
        get_losses(uninterrupted),
    )
    assert compute_outputs("predictor", tmp_path / "resumed") == compute_outputs(
        "predictor", tmp_path / "uninterrupted"
    )
    checkpoint_names = sorted(path.name for path in tmp_path.glob("v1/*/checkpoints/*"))
    assert [name.partition("-")[0] for name in checkpoint_names] == ["best", "step", "step"]
    assert checkpoint_names[1:] == ["step-16", "step-18"]
