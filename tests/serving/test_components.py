"""Unit tests of batching, configuration and request parsing, with no server."""

import pytest
from support.commands import run_cli
from support.samples import FIXTURES, write_jsonl

from dinex.data.schema import Task
from dinex.errors import InputError, RunError
from dinex.heartbeat import heartbeat
from dinex.inference.schema import InferenceOptions
from dinex.models.manifest import Manifest
from dinex.models.model_directory import ModelDirectory
from dinex.serving.batching import PendingRequest, process_batch
from dinex.serving.config import RequestLimits, ServeConfig, load_examples, parse_model_arguments
from dinex.serving.errors import ApiError
from dinex.serving.request_parsing import parse_request_rows


def test_requests_are_batched_and_failures_are_isolated():
    batches = []

    def compute_reciprocals(items, options):
        batches.append(items)
        if "bad" in items:
            raise InputError("bad row")
        suffix = "!" if options.show_input else ""
        return [f"{1 / item}{suffix}" for item in items]

    default_options, show_input_options = InferenceOptions(), InferenceOptions(show_input=True)
    requests = [
        PendingRequest([1, 2], default_options),
        PendingRequest([4], show_input_options),
        PendingRequest([5], default_options),
    ]
    assert process_batch(compute_reciprocals, requests) == [["1.0", "0.5"], ["0.25!"], ["0.2"]]
    assert batches == [[1, 2, 5], [4]]
    valid_result, invalid_result, failed_result = process_batch(
        compute_reciprocals, [PendingRequest([item], default_options) for item in (1, "bad", 0)]
    )
    assert (valid_result, type(invalid_result), type(failed_result)) == (
        ["1.0"],
        InputError,
        RunError,
    )


@pytest.mark.parametrize("engine", ["packed", "ctranslate2", "transformers"])
def test_generation_stops_when_all_requests_are_cancelled(create_tiny_model, engine, monkeypatch):
    from dinex.engines.config import EngineConfig
    from dinex.engines.factory import create_engine

    requests = [PendingRequest(items, InferenceOptions()) for items in (["a b c"], ["d"])]
    heartbeats, record_activity = [], heartbeat.record_activity

    def record_and_cancel(*_):
        heartbeats.append(None)
        for request, cancel_after_count in zip(requests, (5, 10), strict=True):
            request.is_active = len(heartbeats) < cancel_after_count
        record_activity()

    monkeypatch.setattr(heartbeat, "record_activity", record_and_cancel)
    generator = create_engine(create_tiny_model("t5"), EngineConfig(engine), "cpu")
    heartbeats.clear()
    results = process_batch(lambda texts, _: generator.generate(texts, 500), requests)
    assert len(heartbeats) == 10 and all(isinstance(result, RunError) for result in results)
    assert generator.generate(["a"], 3)[0].truncated


def test_model_name_defaults_to_run_directory():
    arguments = [
        "runs/my run/model",
        "s3://b/snli/model?region=x",
        "two=runs/a=b",
        "runs/lr=1/model",
    ]
    assert list(parse_model_arguments(arguments)) == ["my-run", "snli", "two", "lr-1"]
    with pytest.raises(InputError, match="NAME=MODEL"):
        parse_model_arguments(["a/x/model", "b/x"])


@pytest.mark.parametrize("key", ["", "short"])
def test_non_loopback_host_requires_valid_api_key(tmp_path, monkeypatch, key):
    monkeypatch.setenv("DINEX_API_KEY", key)
    assert "DINEX_API_KEY" in run_cli(tmp_path, "serve", "m", "--host", "0.0.0.0", status=2).stderr


def test_blank_field_is_rejected_only_if_the_row_needs_it():
    manifest = Manifest(Task(("title", "body"), ("a", "b")), {})
    (row,) = parse_request_rows({"title": "", "body": "Late parcel"}, manifest, RequestLimits())
    assert row.fields == {"title": "", "body": "Late parcel"}
    with pytest.raises(ApiError, match="'title' is null or blank"):
        parse_request_rows({"title": None, "body": " \u200b"}, manifest, RequestLimits())


def test_examples_hold_only_the_fields_of_a_model_that_can_read_them(tmp_path):
    rows = [{"text": f"Message {index}", "label": "a", "email": "x"} for index in range(9)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    locations = {"text": FIXTURES / "model-format-1", "nli": FIXTURES / "layers-format-2"}
    models = {name: ModelDirectory.from_location(str(path)) for name, path in locations.items()}
    config = ServeConfig(models={"unused": "unused"}, examples=str(tmp_path / "rows.jsonl"))
    expected_rows = [{"text": row["text"]} for row in rows[:5]]
    assert load_examples(config, models) == {"text": expected_rows, "nli": []}
    with pytest.raises(InputError, match="premise"):
        load_examples(config, {"nli": models["nli"]})
