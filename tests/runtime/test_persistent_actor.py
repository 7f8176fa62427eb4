"""The persistent actor under SIGKILL and SIGSTOP."""

import json
import signal
import subprocess
import sys
import time

import pytest
from support.commands import (
    can_isolate,
    list_actors,
    list_leaked_processes,
    start_cli,
    wait_for_exit,
    wrap_in_namespace,
)
from support.samples import create_fact_rows, write_jsonl

pytestmark = pytest.mark.slow


def test_ray_call_after_shutdown_does_not_restart_ray():
    script = (
        "from dinex.runtime.cluster import Cluster, ResourcesConfig\n"
        "with Cluster(ResourcesConfig(cpus=1)) as cluster: cluster.connect_ray()\n"
        "import ray; ray.put(1)"
    )
    command = [sys.executable, "-c", script]
    result = subprocess.run(
        wrap_in_namespace(command) if can_isolate() else command, capture_output=True
    )
    assert b"Ray has not been started" in result.stderr


def test_actor_restarts_after_sigkill_and_times_out_after_sigstop(create_tiny_model, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", create_fact_rows(40))
    predictor = {
        "model": str(create_tiny_model("bert")),
        "explanations": "none",
        "training": {"epochs": 9000},
    }
    resources = {"checkpoint_steps": 250, "patience": 2, "cpus": 1}
    job = {"data": {"train": "rows.jsonl"}, "predictor": predictor, "resources": resources}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    process = start_cli(tmp_path, "run", "job.yaml")

    def get_checkpoint_step():
        markers = tmp_path.glob("runs/store/v1/*/checkpoints/step-*/done.json")
        return max((int(path.parent.name[5:]) for path in markers), default=0)

    for signal_number in (signal.SIGKILL, signal.SIGSTOP):
        # Signal soon after a checkpoint, since the stall timeout is extended while one is saved.
        previous_step, deadline = get_checkpoint_step(), time.monotonic() + 180
        while get_checkpoint_step() <= previous_step:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        time.sleep(1.5)
        (worker,) = list_actors(tmp_path, "PersistentActor")
        worker.send_signal(signal_number)
    stderr = wait_for_exit(process, 1).stderr
    assert "Restart 1 of 3" in stderr and "sent no heartbeat" in stderr
    assert "Traceback" not in stderr and not list_leaked_processes(tmp_path)
