"""Loading rejects incomplete checkpoints, and prints nothing."""

import json
import logging
import shutil
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import create_explain_model, create_layers_model
from support.samples import NLI, NLI_ROWS, create_fact_rows, write_jsonl

import dinex
from dinex.errors import InputError
from dinex.models.config import GeneratorConfig
from dinex.models.manifest import Manifest
from dinex.models.networks.encoder import Encoder
from dinex.models.networks.generator import Generator
from dinex.models.sources import ModelSource
from dinex.pipeline.stages.preflight import check_encoder
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job


def copy_without_tensor(source, destination, tensor_name):
    shutil.copytree(source, destination)
    tensors = load_file(source / "model.safetensors")
    del tensors[tensor_name]
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    return destination


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def model_directory(create_tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("explaining")
    config = GeneratorConfig(max_new_tokens=2)
    return create_explain_model(
        directory, create_tiny_model("bert"), create_tiny_model("t5"), NLI, NLI_ROWS, config
    )


@pytest.mark.parametrize("subdirectory", ["predictor", "layers"])
def test_encoder_loads_the_weights_of_a_saved_model(
    create_tiny_model, model_directory, tmp_path, subdirectory
):
    root = (
        model_directory
        if subdirectory == "predictor"
        else create_layers_model(tmp_path, create_tiny_model("roberta"), NLI_ROWS)
    )
    saved = load_file(root / subdirectory / "model.safetensors")
    loaded = Encoder(root / subdirectory).state_dict()
    assert len(loaded) > 30
    for name, tensor in loaded.items():
        assert torch.equal(tensor, saved[f"encoder.{name}"]), name


@pytest.mark.parametrize(
    ("family", "model_class", "tensor_name"),
    [
        ("bert", Encoder, "encoder.layer.1.output.dense.weight"),
        ("t5", Generator, "decoder.final_layer_norm.weight"),
    ],
)
def test_missing_tensor_is_rejected(create_tiny_model, tmp_path, family, model_class, tensor_name):
    directory = copy_without_tensor(create_tiny_model(family), tmp_path / "model", tensor_name)
    with pytest.raises(InputError, match=f"are missing, such as {tensor_name}"):
        model_class(directory)


def test_missing_pooler_is_accepted(create_tiny_model, tmp_path):
    directory = copy_without_tensor(
        create_tiny_model("bert"), tmp_path / "model", "pooler.dense.weight"
    )
    torch.testing.assert_close(
        Encoder(directory).state_dict(), Encoder(create_tiny_model("bert")).state_dict()
    )


def test_missing_untied_head_is_rejected(create_tiny_model, tmp_path):
    directory = shutil.copytree(create_tiny_model("t5"), tmp_path / "model")
    update_config(directory, tie_word_embeddings=False)
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        Generator(directory)


def test_mismatched_tensor_is_rejected(create_tiny_model, tmp_path):
    directory = shutil.copytree(create_tiny_model("bert"), tmp_path / "model")
    update_config(directory, intermediate_size=64)
    with pytest.raises(InputError, match="have another shape"):
        Encoder(directory)


def test_truncated_weights_are_rejected(create_tiny_model, tmp_path):
    weights = shutil.copytree(create_tiny_model("bert"), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="corrupt or incomplete"):
        Encoder(weights.parent)


def test_dry_run_rejects_an_incomplete_checkpoint(create_tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_without_tensor(
        create_tiny_model("bert"), tmp_path / "model", "embeddings.word_embeddings.weight"
    )
    write_jsonl(tmp_path / "rows.jsonl", create_fact_rows(30))
    path = tmp_path / "job.yaml"
    path.write_text("data: {train: rows.jsonl}\npredictor: {explanations: none, model: ./model}")
    with pytest.raises(InputError, match="word_embeddings"):
        run_job(load_job(path), dry_run=True)


@pytest.mark.parametrize(
    ("family", "tokenizer_family", "message"),
    [("roberta", None, "has no tokenizer"), ("bert", "roberta", "belongs to another model")],
)
def test_missing_or_foreign_tokenizer_is_rejected(
    create_tiny_model, tmp_path, family, tokenizer_family, message
):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(create_tiny_model(family) / name, tmp_path)
    if tokenizer_family:
        for path in create_tiny_model(tokenizer_family).glob("tokenizer*"):
            shutil.copy(path, tmp_path)
    with pytest.raises(InputError, match=message):
        check_encoder(ModelSource.from_name(str(tmp_path)), [["A dog runs."]], 128)


@pytest.mark.parametrize("engine", ["auto", "transformers"])
def test_load_is_silent_and_restores_logging(model_directory, tmp_path, capfd, engine):
    # Like Flan-T5's, this head differs from the embeddings, which transformers warns about.
    directory = shutil.copytree(model_directory, tmp_path / "model")
    tensors = load_file(model_directory / "generator" / "model.safetensors")
    tensors["lm_head.weight"] = tensors["shared.weight"] + 1
    save_file(tensors, directory / "generator" / "model.safetensors", {"format": "pt"})
    Manifest.load(directory).save_manifest(directory)
    logger, handler = logging.getLogger("transformers"), BufferingHandler(100)
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)
    transformers.logging.enable_progress_bar()
    capfd.readouterr()
    try:
        dinex.load(directory, engine=engine)
        assert (handler.buffer, *capfd.readouterr()) == ([], "", "")
        assert logger.level == logging.WARNING
        list(transformers.logging.tqdm(range(2), desc="The caller's bar"))
        assert "The caller's bar" in capfd.readouterr().err
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
