"""Concurrent runs that share a store or an output, and concurrent garbage collection."""

import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyarrow import fs
from support.commands import run_cli, start_cli, wait_for_exit
from support.predictions import assert_equal_predictions
from support.samples import FIXTURES, create_fact_rows, read_jsonl, write_jsonl

import dinex as api
from dinex.storage.garbage_collection import pin_artifacts
from dinex.storage.leases import acquire_lock
from dinex.storage.store import ArtifactStore


def backdate_files(directory, age_days):
    for path in directory.rglob("*"):
        os.utime(path, (time.time() - age_days * 86_400,) * 2)


def test_garbage_collection_removes_only_old_unpinned_artifacts(tmp_path):
    def write_artifact(store, name, size):
        store.get_artifact(name).write_json("content", "x" * size)
        return store

    location = str(tmp_path / "runs/store")
    write_artifact(ArtifactStore.from_location(location), "idle", 300_000)
    reused_store, running_store = (
        write_artifact(ArtifactStore.from_location(location), "reused", 1),
        write_artifact(ArtifactStore.from_location(location), "held", 1),
    )
    (tmp_path / "runs/store/v1/mine").mkdir()
    (tmp_path / "runs/store/v1/mine/notes").touch()
    backdate_files(tmp_path, 40)
    with pin_artifacts(reused_store):
        pass
    with pin_artifacts(running_store):
        listing = run_cli(tmp_path, "store").stdout
        assert re.search(r"\n +0\.3 MB  \S+ \S+  idle-\w+\n", listing) and "removed" not in listing
        cleanup_output = run_cli(tmp_path, "store", "--remove-older-than", "30").stdout
    assert re.search(r"idle-\w+  removed", cleanup_output) and re.search(
        r"held-\w+  in use", cleanup_output
    )
    remaining_names = sorted(path.name[:4] for path in (tmp_path / "runs/store/v1").glob("[!.]*"))
    assert remaining_names == ["held", "mine", "reus"]


@pytest.mark.parametrize("is_local", [True, False])
def test_lock_is_mutually_exclusive(tmp_path, is_local):
    local_filesystem, semaphore = fs.LocalFileSystem(), threading.Semaphore()
    # A subtree file system simulates a store without native locks.
    filesystem = local_filesystem if is_local else fs.SubTreeFileSystem("/", local_filesystem)
    if not is_local:
        (tmp_path / "lock").mkdir()

    def hold_lock(_):
        with acquire_lock(filesystem, str(tmp_path / "lock"), "it"):
            is_exclusive = semaphore.acquire(blocking=False)
            time.sleep(0.1)
            semaphore.release()
            return is_exclusive

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(hold_lock, range(2))) == [True, True]


@pytest.mark.long
@pytest.mark.extended
def test_concurrent_runs_train_shared_stage_once(tmp_path):
    directory = shutil.copytree(FIXTURES / "store-v1", tmp_path / "copy")
    processes = [start_cli(directory, "run", "job.yaml", "predictor.kind=bp") for _ in range(2)]
    logs = [wait_for_exit(process, 0).stderr for process in processes]
    assert sum("Waiting for another run to finish 'Train" in log for log in logs) == 1
    assert sum("Train the predictor: " in log for log in logs) == 1
    predictions = read_jsonl(directory / "runs/job/predictions.jsonl")
    assert {row["model_hash"] for row in predictions} == {
        api.load(directory / "runs/job/model").hash
    }


@pytest.mark.long
def test_large_prediction_resumes_after_sigkill(tmp_path):
    rows = create_fact_rows(4000)
    write_jsonl(tmp_path / "in.jsonl", rows)
    command = ["predict", str(FIXTURES / "model-format-1"), "in.jsonl", "--output", "out.jsonl"]
    process = start_cli(tmp_path, *command)
    while not (shard_paths := list(tmp_path.glob("out.jsonl.partial/v1/answers-*/shard-*"))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert not (tmp_path / "out.jsonl").exists()
    # Mark the shard to detect a recomputation, and delete its checksum so that it is still valid.
    shard_paths[0].write_text(
        shard_paths[0].read_text().replace('"explanation": "', '"explanation": "kept ', 1)
    )
    shutil.rmtree(shard_paths[0].parent / "checksums")
    run_cli(tmp_path, *command)
    predictions = read_jsonl(tmp_path / "out.jsonl")
    assert [row["id"] for row in predictions] == [row["id"] for row in rows]
    assert sum(row["explanation"].startswith("kept ") for row in predictions) == 1
    expected = api.load(FIXTURES / "model-format-1").predict(rows[-20:])
    assert_equal_predictions(predictions[-20:], expected)
    assert predictions[0]["text"] == rows[0]["text"]
    assert not (tmp_path / "out.jsonl.partial").exists()
