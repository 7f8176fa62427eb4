"""`dinex augment` on a real embedded Ray cluster, with process, engine and disk failures."""

import json
import os
import shutil
import signal
import subprocess
from collections import Counter

import pytest
from support.commands import list_actors, list_leaked_processes, run_cli, start_cli, wait_for_exit
from support.mock_endpoint import MockEndpoint, create_rewrite
from support.samples import create_fact_rows, read_jsonl, write_jsonl

from dinex.pipeline.stages.language_model import SHARD_ROWS

pytestmark = pytest.mark.slow

SHARD_ROW_COUNT = SHARD_ROWS["openai"]
ROWS = create_fact_rows(12 * SHARD_ROW_COUNT)


@pytest.mark.long
@pytest.mark.extended
def test_killed_or_stalled_run_loses_only_in_flight_shards(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", ROWS)

    def read_completed_texts():
        shards = tmp_path.glob("runs/store/v1/rewrites-*/shard-*")
        return {
            candidates[0]["text"]
            for shard in shards
            for candidates in json.loads(shard.read_text())
        }

    def run_augment(server, worker_count, status, min_shard_count=0, inject_fault=None):
        """Run the command, and call `inject_fault` once `min_shard_count` shards are complete."""
        previous_texts = read_completed_texts()
        previous_request_count = len(server.requests)
        injected_faults = []

        def handle_request(request_number, _text):
            with server.lock:
                if inject_fault and not injected_faults and request_number % 16 == 0:
                    shards = list(tmp_path.glob("runs/store/v1/rewrites-*/shard-*"))
                    if len(shards) >= min_shard_count:
                        injected_faults.append(inject_fault(process))

        server.fault = handle_request
        overrides = [
            f"endpoint.url={server.url}",
            "model=mock",
            "methods=[paraphrase]",
            "ratio=null",
        ]
        overrides += [
            "meaning.check=false",
            "resources.patience=4",
            f"resources.workers={worker_count}",
        ]
        arguments = ["augment", "in.jsonl", "--method", "svg", "--output", "out.jsonl", *overrides]
        process = start_cli(tmp_path, *arguments, f"resources.cpus={worker_count}", isolated=False)
        result = wait_for_exit(process, status)
        request_counts = Counter(
            create_rewrite(request["text"]) for request in server.requests[previous_request_count:]
        )
        assert not previous_texts & request_counts.keys() and max(request_counts.values()) == 1
        assert (
            len(request_counts.keys() - read_completed_texts())
            <= 2 * worker_count * SHARD_ROW_COUNT
        )
        assert len(read_completed_texts()) >= min_shard_count * SHARD_ROW_COUNT
        assert not list_leaked_processes(tmp_path)
        assert (tmp_path / "out.jsonl").exists() == (status == 0)
        assert "Traceback" not in result.stderr
        return result.stderr

    def create_signal_sender(signal_number):
        return lambda _: list_actors(tmp_path)[0].send_signal(signal_number)

    with MockEndpoint() as server:
        run_augment(server, 1, -signal.SIGKILL, 1, lambda driver: driver.kill())
        assert "a worker was lost" in run_augment(
            server, 2, 1, 4, create_signal_sender(signal.SIGKILL)
        )
        assert "sent no heartbeat" in run_augment(
            server, 1, 1, 7, create_signal_sender(signal.SIGSTOP)
        )
        run_augment(server, 2, 0)
    rewrites = [
        (row["source_id"], row["explanation"]) for row in read_jsonl(tmp_path / "out.jsonl")
    ]
    assert rewrites == [(row["id"], create_rewrite(row["explanation"])) for row in ROWS]


def test_engine_load_error_fails_run_with_cause(tmp_path, create_tiny_model):
    write_jsonl(tmp_path / "in.jsonl", create_fact_rows(8))
    os.truncate(
        shutil.copytree(create_tiny_model("t5"), tmp_path / "t5") / "model.safetensors", 100
    )
    overrides = ["model=./t5", "meaning.check=false", "resources.workers=2", "resources.cpus=2"]
    arguments = ["augment", "in.jsonl", "--method", "svg", "--output", "out.csv", *overrides]
    result = run_cli(tmp_path, *arguments, status=2)
    assert "are corrupt or incomplete" in result.stderr
    assert "Traceback" not in result.stderr and not (tmp_path / "out.csv").exists()


@pytest.mark.long
def test_run_fails_on_full_disk_and_resumes(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs permission to create a mount namespace")
    write_jsonl(tmp_path / "in.jsonl", create_fact_rows(30_000))
    (tmp_path / "disk").mkdir()
    arguments = ["augment", "in.jsonl", "--method", "eda", "ratio=null", "--output"]
    # The tmpfs is unmounted when the command exits, so its content is copied out first.
    script = 'mount -t tmpfs -o size=4400k none disk; "$@"; code=$?; cp -r disk grown; exit $code'
    small_disk_wrapper = ["unshare", "--mount", "sh", "-c", script, "sh"]
    result = run_cli(
        tmp_path,
        *arguments,
        "out.jsonl",
        "store=disk",
        "resources.cpus=1",
        wrapper=small_disk_wrapper,
        status=1,
    )
    assert "No space left on device" in result.stderr and "Traceback" not in result.stderr
    shard_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("grown/v1/*/shard-*")}
    assert 0 < len(shard_mtimes) < 4

    run_cli(tmp_path, *arguments, "out.jsonl", "store=grown")
    assert shard_mtimes == {path: path.stat().st_mtime_ns for path in shard_mtimes}
    added = read_jsonl(tmp_path / "out.jsonl")
    rejected = read_jsonl(tmp_path / "out.jsonl.report/rejected.jsonl")
    assert sorted(int(row["source_id"][1:]) for row in added + rejected) == list(range(30_000))
