"""Stage keys, shard names, checkpoints and saved jobs of release 0.3.0 remain valid."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.commands import run_cli
from support.samples import FIXTURES, read_jsonl
from support.stored_job import DEFAULTS_BEFORE_0_5
from typer.testing import CliRunner

from dinex.cli import app
from dinex.storage.store import Artifact, ArtifactStore
from dinex.training.checkpoints import discard_corrupt_checkpoints

RELEASE = FIXTURES / "release-0.3"
STAGE_NAMES = set(
    """answers cr eda explanations generator interpretations layers predictions predictor probes
    rep replies rewrites scorer scores sss svg""".split()
)
CACHED_COMMANDS = [
    "run explain.yaml",
    "run outputs/explain/job.yaml",
    "run layers.yaml",
    "run outputs/layers/job.yaml",
    "run outputs/svg.jsonl.report/job.yaml augment.svg.share=0.5",
    "run rep.yaml",
    "run cr.yaml",
    "study study.yaml",
    "predict outputs/explain/model rows.jsonl --output outputs/predictions.csv store=store",
]


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    """A writable copy of the release's jobs, store and outputs, as the working directory."""
    for name in ("store-v1", "model-format-1"):
        (tmp_path / name).symlink_to(FIXTURES / name)
    directory = shutil.copytree(RELEASE, tmp_path / "release")
    monkeypatch.chdir(directory)
    return directory


def list_stored_results(store_directory):
    """Return `STAGE-KEY/FILE` for each completion marker and shard."""
    patterns = ("[a-z]*/done.json", "[a-z]*/shard-*.json")
    root = store_directory / "v1"
    return {str(path.relative_to(root)) for pattern in patterns for path in root.glob(pattern)}


def run_without_ray(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    overrides = DEFAULTS_BEFORE_0_5 if command.startswith(("run", "study")) else ()
    result = CliRunner().invoke(app, [*command.split(), *overrides], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_fixture_store_has_every_stage_name():
    stored_results = list_stored_results(RELEASE / "store")
    assert {name.partition("-")[0] for name in stored_results} == STAGE_NAMES


@pytest.mark.parametrize("command", CACHED_COMMANDS)
def test_command_reuses_released_keys_and_shards(release_directory, monkeypatch, command):
    run_without_ray(command, monkeypatch)
    assert list_stored_results(Path("store")) == list_stored_results(RELEASE / "store")


@pytest.mark.parametrize("name", ["explain", "layers"])
def test_saved_job_republishes_released_predictions(release_directory, monkeypatch, name):
    run_without_ray(f"run outputs/{name}/job.yaml output=republished", monkeypatch)
    expected_rows = read_jsonl(RELEASE / "outputs" / name / "predictions.jsonl")
    actual_rows = read_jsonl(Path("republished/predictions.jsonl"))
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        # The model is published again, in the current format.
        del expected["model_hash"]
        assert {column: actual[column] for column in expected} == expected


def test_released_checkpoint_is_not_taken_for_corrupt(release_directory):
    store = ArtifactStore.from_location("interrupted-store")
    (path,) = Path(store.artifacts_path).glob("predictor-*")
    discard_corrupt_checkpoints(Artifact(store.filesystem, str(path), key=""))
    assert {entry.name for entry in (path / "checkpoints").iterdir()} == {"best-1", "step-20"}


@pytest.mark.long
def test_released_checkpoint_resumes_to_uninterrupted_losses(release_directory):
    run_cli(release_directory, "run", "checkpoint.yaml", *DEFAULTS_BEFORE_0_5)
    training = json.loads(Path("outputs/checkpoint/metrics.json").read_text())["training"]
    expected_losses = json.loads(Path("checkpoint-losses.json").read_text())
    actual_losses = [epoch["validation_loss"] for epoch in training["predictor"]["epochs"]]
    assert training["predictor"]["resumed_at"] == [20]
    assert actual_losses == pytest.approx(expected_losses, rel=1e-3)
