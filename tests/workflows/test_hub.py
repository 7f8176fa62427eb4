"""`dinex push`, and commands that take a hub id, through the real hub client."""

import json
import shutil

import pytest
from support.commands import run_cli
from support.mock_hub import MockHub
from support.samples import FIXTURES, NLI_ROWS, read_jsonl, write_jsonl

import dinex
from dinex.models.hub import is_hub_id
from dinex.models.manifest import Manifest


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub/cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "test",
            "no_proxy": "*",
        }.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.mark.slow
def test_pushed_model_is_private_has_only_its_files_and_predicts_by_its_id(hub, tmp_path):
    model = shutil.copytree(FIXTURES / "model-format-1", tmp_path / "model")
    (model / "notes.txt").write_text("private")
    run_cli(tmp_path, "push", "model", "owner/name", isolated=False)
    assert hub.is_private and "notes.txt" not in hub.files
    rows = [{"text": row.explanation} | {"Label": "mine", "team": 7} for row in NLI_ROWS]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    run_cli(
        tmp_path, "predict", "owner/name", "rows.jsonl", "--output", "out.jsonl", isolated=False
    )
    pairs = zip(NLI_ROWS, dinex.load(model).predict(rows), strict=True)
    expected = [
        {"text": row.explanation} | {"source_Label": "mine", "team": 7} | values
        for row, values in pairs
    ]
    assert read_jsonl(tmp_path / "out.jsonl") == expected


def test_push_asks_before_demonstrations_or_a_public_repository(hub, tmp_path):
    model = FIXTURES / "model-format-4"
    assert Manifest.load(model).prompts
    result = run_cli(tmp_path, "push", model, "owner/name", status=2, isolated=False)
    assert "training rows as demonstrations" in result.stderr and hub.is_private is None
    hub.is_private = False
    result = run_cli(tmp_path, "push", model, "owner/name", "--yes", status=2, isolated=False)
    assert "add --public" in result.stderr and not hub.files


def test_hub_model_cannot_send_rows_to_its_endpoint(hub, tmp_path):
    manifest = json.loads((FIXTURES / "model-format-4/dinex.json").read_text())
    hub.files["dinex.json"] = json.dumps(manifest | {"endpoint": {"url": hub.url}}).encode()
    command = ["predict", "owner/name", "rows.jsonl", "--output", "out.jsonl"]
    assert "If you trust" in run_cli(tmp_path, *command, status=2, isolated=False).stderr


def test_mistyped_path_is_no_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert is_hub_id("owner/name") and is_hub_id("owner/name@v1")
    assert not any(map(is_hub_id, ["runs/demo", "./demo", "../demo", "a/b/model", "model"]))
