"""Models and stores of earlier releases still load, and a corrupt model is rejected."""

import json
import shutil
import sys

import pytest
from support.samples import FIXTURES, read_jsonl
from support.stored_job import STORED_SETTINGS

import dinex
from dinex.data.sources.registry import get_dataset_files
from dinex.inference.model import Model
from dinex.models.config import WeightLayout
from dinex.models.model_directory import ModelDirectory
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job

EXPLAIN_MODEL, LAYERS_MODEL = "model-format-1", "layers-format-2"


def assert_matches_fixture(actual_rows, name):
    for actual, expected in zip(actual_rows, read_jsonl(FIXTURES / f"{name}.jsonl"), strict=True):
        for column, value in expected.items():
            is_approximate = column in ("probabilities", "layer_weights")
            if column != "row":
                assert actual[column] == (
                    pytest.approx(value, abs=1e-4) if is_approximate else value
                )


@pytest.mark.parametrize("engine", ["packed", "ctranslate2", "transformers"])
def test_format_1_model_reproduces_text_and_probabilities(engine):
    rows = read_jsonl(get_dataset_files("demo", "test", None)[0])
    assert_matches_fixture(
        dinex.load(FIXTURES / EXPLAIN_MODEL, engine=engine).predict(rows), EXPLAIN_MODEL
    )


def test_format_2_model_reproduces_layer_weights():
    rows = [record["row"] for record in read_jsonl(FIXTURES / f"{LAYERS_MODEL}.jsonl")]
    assert_matches_fixture(dinex.load(FIXTURES / LAYERS_MODEL).interpret(rows), LAYERS_MODEL)


def test_format_3_model_reproduces_probabilities():
    rows = [record["row"] for record in read_jsonl(FIXTURES / "nile-format-3.jsonl")]
    assert_matches_fixture(dinex.load(FIXTURES / "nile-format-3").predict(rows), "nile-format-3")


def test_format_4_model_reproduces_checks_and_abstention():
    rows = [record["row"] for record in read_jsonl(FIXTURES / "model-format-4.jsonl")]
    assert_matches_fixture(dinex.load(FIXTURES / "model-format-4").predict(rows), "model-format-4")


def test_loaded_model_is_unaffected_by_overwritten_files(tmp_path):
    model = dinex.load(directory := shutil.copytree(FIXTURES / EXPLAIN_MODEL, tmp_path / "copy"))
    for path in directory.glob("*/*.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))
    assert_matches_fixture(
        model.predict(read_jsonl(get_dataset_files("demo", "test", None)[0])), EXPLAIN_MODEL
    )


@pytest.mark.parametrize("weight_layout", [WeightLayout.FEW_ROWS, WeightLayout.REQUESTS])
def test_predictions_are_independent_of_weight_layout(weight_layout):
    model = Model(
        ModelDirectory.from_location(FIXTURES / EXPLAIN_MODEL), weight_layout=weight_layout
    )
    assert_matches_fixture(
        model.predict(read_jsonl(get_dataset_files("demo", "test", None)[0])), EXPLAIN_MODEL
    )


def test_job_is_fully_cached_in_v1_store(tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(FIXTURES / "store-v1", tmp_path / "copy"))
    monkeypatch.setitem(sys.modules, "ray", None)
    run_job(load_job(directory / "job.yaml", STORED_SETTINGS))
    assert_matches_fixture(read_jsonl(directory / "runs/job/predictions.jsonl"), EXPLAIN_MODEL)


@pytest.mark.parametrize("name", [EXPLAIN_MODEL, LAYERS_MODEL])
@pytest.mark.parametrize("file_name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_missing_or_truncated_file_is_reported_as_corrupt(tmp_path, name, file_name, kept_fraction):
    for index, original in enumerate((FIXTURES / name).glob(f"*/{file_name}")):
        copy = shutil.copytree(FIXTURES / name, tmp_path / str(index))
        path, content = copy / original.parent.name / file_name, original.read_bytes()
        if kept_fraction:
            path.write_bytes(content[: int(kept_fraction * len(content))])
        else:
            path.unlink()
        with pytest.raises(dinex.InputError, match="corrupt"):
            dinex.load(copy)


def test_loading_executes_no_code_from_model_directory(tmp_path):
    copy = shutil.copytree(FIXTURES / EXPLAIN_MODEL, tmp_path / "model")
    classes = ("AutoConfig", "AutoModel", "AutoModelForSeq2SeqLM")
    auto_map = dict.fromkeys(classes, "own.Own") | {"AutoTokenizer": ["own.Own", "own.Own"]}
    for path in copy.glob("*/*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))
        (path.parent / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for engine in ("packed", "ctranslate2", "transformers"):
        assert dinex.load(copy, engine=engine).predict([{"text": "Hi"}])[0]["explanation"]
    assert not (tmp_path / "ran").exists()
