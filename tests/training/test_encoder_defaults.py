"""The learning rate and activation checkpointing suit the job's encoder."""

import json
import shutil

import pytest
import torch
import transformers
from support.samples import create_fact_rows, write_jsonl
from support.training_runs import create_task

from dinex.config.loader import to_yaml
from dinex.config.study import FaithfulnessConfig
from dinex.data.schema import Task
from dinex.data.splits import load_splits
from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.models.config import PredictorConfig
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.faithfulness import FaithfulnessEvaluator
from dinex.pipeline.stages.layer_attention import LayersTrainStage
from dinex.pipeline.stages.plan import ExplainPlan
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore
from dinex.training.config import TrainingConfig
from dinex.training.context import MemoryConfig, WorkerContext
from dinex.training.loop import train_model
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job

MODEL_DIMENSIONS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "vocab_size": 30522,
}


@pytest.fixture
def job_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", create_fact_rows(30))
    path = tmp_path / "job.yaml"
    path.write_text("data: {train: rows.jsonl}\npredictor: {explanations: none}")
    return path


def write_config(directory, hidden_size):
    directory.mkdir()
    config = {"model_type": "bert", "hidden_size": hidden_size}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def save_encoder(config, tokenizer_directory, directory):
    shutil.copytree(tokenizer_directory, directory)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    return directory


def create_plan(job):
    return ExplainPlan(
        RunContext(job, ArtifactStore.from_location(job.store), Cluster(job.resources)),
        load_splits(job.data),
    )


@pytest.mark.parametrize(("hidden_size", "rate"), [(384, 1e-4), (768, 2e-5), (1024, 1e-5)])
def test_default_learning_rate_follows_the_encoder(job_path, tmp_path, hidden_size, rate):
    directory = write_config(tmp_path / "encoder", hidden_size)

    def plan_job(*overrides):
        return create_plan(load_job(job_path, [f"predictor.model={directory}", *overrides]))

    plan = plan_job()
    key = plan.predictor.artifact.key
    explicit_plan = plan_job(f"predictor.training.learning_rate={rate}")
    assert key == explicit_plan.predictor.artifact.key
    other_plan = plan_job("predictor.training.learning_rate=3e-4")
    assert other_plan.context.job.predictor.training.learning_rate == 3e-4

    (tmp_path / "saved.yaml").write_text(to_yaml(plan.context.job))
    saved_job = load_job(tmp_path / "saved.yaml")
    assert saved_job.predictor.training.learning_rate == rate
    assert create_plan(saved_job).predictor.artifact.key == key

    config = FaithfulnessConfig(simulator=str(directory))
    evaluator = FaithfulnessEvaluator.from_config(
        config, Task(("text",)), PredictorConfig(), Hardware("cpu", False)
    )
    assert evaluator.training.learning_rate == rate


@pytest.mark.parametrize(("hidden_size", "rate"), [(384, 4e-5), (768, 4e-5), (1024, 1e-5)])
def test_layer_model_learning_rate_follows_the_encoder(job_path, tmp_path, hidden_size, rate):
    directory = write_config(tmp_path / "encoder", hidden_size)
    job = load_job(job_path, ["kind=layers", f"layers.model={directory}"])
    context = RunContext(job, ArtifactStore.from_location(job.store), Cluster(job.resources))
    assert (
        LayersTrainStage(context, load_splits(job.data)).context.job.layers.training.learning_rate
        == rate
    )


def test_generator_learning_rate_cannot_be_null(job_path):
    with pytest.raises(InputError, match=r"generator\.training\.learning_rate"):
        load_job(job_path, ["generator.training.learning_rate=null"])


def test_deberta_learns_the_same_with_activation_checkpointing(create_tiny_model, tmp_path):
    config = transformers.DebertaV2Config(
        **MODEL_DIMENSIONS,
        relative_attention=True,
        position_buckets=256,
        norm_rel_ebd="layer_norm",
        pos_att_type=["p2c", "c2p"],
    )
    directory = save_encoder(config, create_tiny_model("bert"), tmp_path / "deberta")
    weights = []
    for memory in (MemoryConfig(), MemoryConfig(activation_checkpointing=True)):
        training_task = create_task("predictor", directory)
        train_model(
            training_task, TrainingConfig(1, 3, precision="fp32"), 0, WorkerContext(memory=memory)
        )
        weights.append(training_task.model.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    ("config_class", "overrides"),
    [
        (transformers.MPNetConfig, []),
        (transformers.AlbertConfig, ["kind=layers"]),
        (transformers.DebertaV2Config, ["resources.zero=3"]),
    ],
)
def test_unsupported_checkpointing_is_rejected_by_a_dry_run(
    create_tiny_model, job_path, tmp_path, config_class, overrides
):
    directory = save_encoder(
        config_class(**MODEL_DIMENSIONS), create_tiny_model("bert"), tmp_path / "encoder"
    )
    models = [f"predictor.model={directory}", f"layers.model={directory}"]
    job = load_job(job_path, [*models, "resources.activation_checkpointing=true", *overrides])
    with pytest.raises(InputError, match=r"activation_checkpointing: .* does not support it"):
        run_job(job, dry_run=True)
