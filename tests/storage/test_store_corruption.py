"""A corrupt artifact, shard, checkpoint or cached download is named and recomputed."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from support.mock_s3 import select_files
from support.samples import create_fact_rows, read_jsonl, write_jsonl
from support.stored_job import project, read_files, run_eda, run_stored_job, s3

from dinex.errors import RunError
from dinex.storage.filesystem import resolve_local_path
from dinex.storage.garbage_collection import pin_artifacts
from dinex.storage.shards import create_shards, enqueue_shards, iter_shard_results, process_shard
from dinex.storage.store import ArtifactStore
from dinex.training.state import TrainerState

__all__ = ["project", "s3"]

WEIGHTS = "predictor-*/model/model.safetensors"
ONE_EPOCH = "predictor.training.epochs=1"


def zero_bytes(path):
    """Corrupt the file as a disk does, without changing its size or modification time."""
    status, content = path.stat(), path.read_bytes()
    start, size = len(content) // 2, min(32_768, len(content) // 4)
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def empty_file(path):
    os.truncate(path, 0)


def find_stored_file(pattern, store="store"):
    return min(Path(store, "v1").glob(pattern))


def list_pending_stages(*overrides):
    return re.findall(r"^# to run: (.*) \(", run_stored_job(*overrides, dry_run=True), re.MULTILINE)


def remove_stored_predictor():
    for directory in Path("store/v1").glob("predict*"):
        shutil.rmtree(directory)


def test_corrupt_weights_are_named_and_retrained(project, caplog):
    remove_stored_predictor()
    run_stored_job(ONE_EPOCH)
    expected = read_files("runs/job/model")
    zero_bytes(path := find_stored_file(WEIGHTS))
    assert list_pending_stages(ONE_EPOCH) == ["Train the predictor", "Predict"]
    run_stored_job(ONE_EPOCH)
    assert re.search(f"{path.parents[1].name} is corrupt.*model/model.safetensors", caplog.text)
    assert read_files("runs/job/model") == expected
    assert list_pending_stages(ONE_EPOCH) == []


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [
        (WEIGHTS, truncate_file),
        (WEIGHTS, Path.unlink),
        ("predictor-*/model/tokenizer.json", zero_bytes),
        ("predictor-*/done.json", empty_file),
    ],
)
def test_corrupt_model_without_checksums_is_detected(project, pattern, corrupt):
    corrupt(find_stored_file(pattern))
    assert list_pending_stages() == ["Train the predictor", "Predict"]


def test_released_store_gains_checksums_on_first_use(project):
    run_stored_job()
    zero_bytes(find_stored_file("generator-*/model/model.safetensors"))
    expected = ["Train the generator", "Explain", "Train the predictor", "Predict"]
    assert list_pending_stages() == expected


def test_truncated_shard_without_checksum_is_recomputed(project, caplog):
    path = find_stored_file("predictions-*/shard-*")
    expected = [prediction["label"] for prediction in json.loads(path.read_text())]
    truncate_file(path)
    run_stored_job()
    assert [row["label"] for row in read_jsonl(Path("runs/job/predictions.jsonl"))] == expected
    assert caplog.text.count(f"{path.name} is corrupt") == 1


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("corrupt", [empty_file, truncate_file, Path.unlink])
def test_corrupt_added_rows_are_recomputed(project, caplog, corrupt, has_checksums):
    write_jsonl(Path("rows.jsonl"), create_fact_rows(40))
    run_eda("first.jsonl")
    path = find_stored_file("eda-*/added.jsonl", "runs/store")
    corrupt(path)
    if not has_checksums:
        path.with_name("checksums.json").unlink(missing_ok=True)
    run_eda("second.jsonl")
    assert Path("second.jsonl").read_text() == Path("first.jsonl").read_text() != ""
    assert re.search(f"{path.parent.name} is corrupt.*added.jsonl", caplog.text)


def test_altered_shard_that_still_parses_is_recomputed(tmp_path):
    def compute_squares():
        artifact = ArtifactStore.from_location(str(tmp_path)).get_artifact("squares")
        names, pending = enqueue_shards(artifact, create_shards(range(6), 3))
        for name in pending:
            process_shard(artifact, name, lambda numbers: [number**2 for number in numbers])
        return list(iter_shard_results(artifact, names)), len(pending)

    compute_squares()
    path = find_stored_file("squares-*/shard-*", tmp_path)
    path.write_text(path.read_text().replace("1", "7"))
    assert compute_squares() == ([0, 1, 4, 9, 16, 25], 1)


def test_recomputed_artifact_outdates_dependents_of_other_jobs(tmp_path):
    def run_job(dependent_name):
        store, computed = ArtifactStore.from_location(str(tmp_path)), []
        model = store.get_artifact("model")
        artifacts = {"model": model, "unrelated": store.get_artifact("unrelated")}
        artifacts[dependent_name] = store.get_artifact(dependent_name, [(model.key, 0.5)])
        with pin_artifacts(store):
            for name, artifact in artifacts.items():
                if not artifact.is_complete:
                    artifact.write_json("result", "content")
                    artifact.mark_complete({})
                    computed.append(name)
        return computed

    run_job("first")
    run_job("second")
    zero_bytes(find_stored_file("model-*/result", tmp_path))
    assert run_job("first") == ["model", "first"]
    assert run_job("second") == ["second"]
    assert run_job("first") == run_job("second") == []


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "resumed_at"), [("step-10", [8]), ("best-1", [])], ids=["last", "best"]
)
@pytest.mark.long
def test_training_resumes_before_corrupt_checkpoint(
    project, monkeypatch, caplog, corrupt_checkpoint, resumed_at
):
    remove_stored_predictor()
    overrides = ["predictor.training.epochs=2", "resources.checkpoint_steps=2"]
    add_step = TrainerState.add_step

    def add_step_or_fail(state, *arguments):
        if len(state.steps) == 10:
            raise RunError("interrupted")
        add_step(state, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="interrupted"):
        patch.setattr(TrainerState, "add_step", add_step_or_fail)
        run_stored_job(*overrides)
    zero_bytes(find_stored_file(f"predictor-*/checkpoints/{corrupt_checkpoint}/model/weights.*"))
    run_stored_job(*overrides)
    metrics = json.loads(Path("runs/job/metrics.json").read_text())
    assert metrics["training"]["predictor"]["resumed_at"] == resumed_at
    assert f"{corrupt_checkpoint} is corrupt" in caplog.text


def test_corrupt_artifact_on_s3_is_recomputed(project, s3):
    write_jsonl(Path("rows.jsonl"), create_fact_rows(40))
    run_eda("first.jsonl", f"store={s3.get_uri('store')}")
    (key,) = (name for name in select_files(s3.objects, "") if name.endswith("added.jsonl"))
    s3.put_object(key, s3.objects[key][0].swapcase())
    run_eda("second.jsonl", f"store={s3.get_uri('store')}")
    assert Path("second.jsonl").read_text() == Path("first.jsonl").read_text()


def test_large_remote_file_is_verified_on_download(s3, monkeypatch, tmp_path):
    monkeypatch.setattr("dinex.storage.checksums.LARGE_FILE_BYTES", 100)
    artifact = ArtifactStore.from_location(s3.get_uri("store")).get_artifact("model")
    artifact.write_json("model/weights", "x" * 200)
    artifact.mark_complete({})
    key = f"store/v1/{artifact.name}/model/weights"
    content, mtime = s3.objects[key]
    s3.objects[key] = (content.upper(), mtime)
    assert artifact.is_complete
    with pytest.raises(RunError, match="model/weights is corrupt"):
        artifact.copy_model(tmp_path)
    assert not ArtifactStore.from_location(s3.get_uri("store")).get_artifact("model").is_complete


def test_corrupt_cached_download_is_downloaded_again(s3):
    s3.put_object("rows.csv", content := b"text\n" + b"A sentence.\n" * 100)
    zero_bytes(resolve_local_path(s3.get_uri("rows.csv")))
    assert resolve_local_path(s3.get_uri("rows.csv")).read_bytes() == content
