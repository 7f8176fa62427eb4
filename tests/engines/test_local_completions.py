"""SVG on every CPU engine, with small real models whose output is scripted by their weights."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub.errors import GatedRepoError
from support.language_models import (
    CHAT_TEMPLATE,
    create_scripted_model,
    read_added,
    read_rejected,
    run_augment,
)
from support.samples import FIXTURES

from dinex.errors import InputError
from dinex.inference.entailment import EntailmentScorer
from dinex.models.sources import ModelSource

ROWS = [{"id": "short", "explanation": "dogs bark loudly"}]
REWRITE = "hounds yap noisily"
ENGINES = ["packed", "ctranslate2", "transformers"]
SCRIPTED_MODELS = {
    "think block": {"scripts": [f"<|assistant|> <think> plan </think> {REWRITE} </s>"]},
    "special think tokens": {
        "scripts": [f"<|assistant|> [THINK] plan [/THINK] {REWRITE} </s>"],
        "special": ["[THINK]", "[/THINK]"],
    },
    "opened by the template": {
        "scripts": [f"<think> a b c d e f g h </think> {REWRITE} </s>"],
        "template": CHAT_TEMPLATE + " <think>",
    },
    "switched off by the template": {
        "scripts": ["<|assistant|> <think> endless", f"</think> {REWRITE} </s>"],
        "template": CHAT_TEMPLATE + "{% if enable_thinking is false %} <think> </think>{% endif %}",
    },
    "end id in generation_config": {
        "scripts": [f"<|assistant|> {REWRITE} <|done|>"],
        "special": ["<|done|>"],
        "end_token": "<|done|>",
    },
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.fixture
def chat_model(tmp_path):
    return create_scripted_model(tmp_path / "model", [f"<|assistant|> {REWRITE} </s>"])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", SCRIPTED_MODELS)
def test_reasoning_is_excluded_from_added_rows(tmp_path, name, engine):
    model = create_scripted_model(tmp_path / "model", **SCRIPTED_MODELS[name])
    run_augment(ROWS, f"model={model}", f"engine.name={engine}", "max_new_tokens=8")
    assert read_added() == [REWRITE]


@pytest.mark.parametrize("engine", ENGINES)
def test_prompt_over_the_context_window_rejects_its_row(chat_model, engine):
    rows = [*ROWS, {"id": "long", "explanation": "dogs " * 190}]
    run_augment(rows, f"model={chat_model}", f"engine.name={engine}")
    assert (read_added(), read_rejected()) == ([REWRITE], {"long": "prompt_too_long"})


@pytest.mark.parametrize("engine", ENGINES)
def test_checkpoint_with_a_missing_tensor_is_rejected(chat_model, engine):
    tensors = safetensors.torch.load((chat_model / "model.safetensors").read_bytes())
    del tensors["model.layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, chat_model / "model.safetensors")
    with pytest.raises(InputError, match=r"mlp\.up_proj\.weight"):
        run_augment(ROWS, f"model={chat_model}", f"engine.name={engine}")


def test_meaning_model_without_a_trained_classifier_is_rejected():
    with pytest.raises(InputError, match=r"classifier\.weight"):
        EntailmentScorer(FIXTURES / "store-v1/bert", "cpu", "encoder")


def test_bf16_without_cpu_support_is_stored_as_fp32(chat_model, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    run_augment(ROWS, f"model={chat_model}", "engine.precision=bf16")
    run_augment(ROWS, f"model={chat_model}", "engine.precision=fp32")
    assert len(list(Path("runs/store/v1").glob("rewrites-*"))) == 1

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert "to run" in run_augment(
        ROWS, f"model={chat_model}", "engine.precision=bf16", dry_run=True
    )


def test_delegated_model_is_stored_under_the_engine_that_ran_it(chat_model):
    chat_model = shutil.copytree(chat_model, Path("mistral").absolute())
    changes = {
        "config.json": {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
        "tokenizer_config.json": {"unk_token": "<unk>"},
    }
    for name, values in changes.items():
        path = chat_model / name
        path.write_text(json.dumps(json.loads(path.read_text()) | values))
    for engine in ("packed", "ctranslate2"):
        run_augment(ROWS, f"model={chat_model}", f"engine.name={engine}", "engine.precision=int8")
    assert len(list(Path("runs/store/v1").glob("rewrites-*"))) == 1


def test_hub_model_without_safetensors_is_rejected_before_any_download(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    listing = [SimpleNamespace(path="pytorch_model.bin")]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: listing)
    source = ModelSource("someone/model", "0" * 40, False, tmp_path)
    with pytest.raises(InputError, match="safetensors"):
        source.fetch_files(weights=False)
    listing.append(SimpleNamespace(path="model-00001-of-00002.safetensors"))
    assert source.fetch_files(weights=False) == tmp_path


def test_gated_model_error_names_the_token_variable(monkeypatch):
    def reject_download(*_arguments):
        response = httpx2.Response(401, request=httpx2.Request("GET", "http://127.0.0.1/model"))
        raise GatedRepoError("401 Client Error.", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", reject_download)
    with pytest.raises(InputError, match=r"gated.*HF_TOKEN"):
        run_augment(ROWS, "model=someone/gated")
