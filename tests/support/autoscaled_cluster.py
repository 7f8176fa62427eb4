"""Ray's real autoscaler, with a head that has no CPU and with local processes as worker nodes.

As a script, this runs the checks that its arguments name. `run_checks` starts it in network and PID
namespaces of its own, so that it reaches no other host and leaves no process behind.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx2

from dinex.runtime.environment import create_embedded_environment, create_private_home
from support.commands import wait_until, wrap_in_namespace
from support.mock_endpoint import MockEndpoint
from support.samples import FIXTURES, create_fact_rows, read_jsonl, write_jsonl

HEAD_NODE_ID = "f" * 51 + "00000"
DASHBOARD, ADDRESS = "http://127.0.0.1:8265", "127.0.0.1:6379"
CPU_NODES = {"resources": {"CPU": 1}, "max_workers": 3}
GPU_NODES = {"resources": {"CPU": 4, "GPU": 2}, "max_workers": 2}
TIMEOUT_SECONDS = 300


def run_checks(directory, *names):
    command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command += [sys.executable, "-m", __name__, *names]
    # Ray's socket paths must be short. A job's entry point finds `python` on the PATH.
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        result = subprocess.run(
            wrap_in_namespace(command),
            cwd=directory,
            env=os.environ | {"RAY_TMPDIR": ray_directory, "PATH": search_path},
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert result.returncode == 0, result.stderr


def run_program(name, *arguments, status=0):
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == status, result.stdout
    return result.stdout


def start_head(worker_type):
    memory = {"object_store_memory": 100_000_000}
    config = {
        "cluster_name": "test",
        "max_workers": worker_type["max_workers"],
        "idle_timeout_minutes": 0.25,
        "provider": {
            "type": "external",
            "module": "support.local_node_provider.LocalNodeProvider",
            "gcs_address": ADDRESS,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
            "worker": worker_type
            | {"resources": worker_type["resources"] | memory, "node_config": {}},
        },
        **{name: [] for name in ("head_start_ray_commands", "worker_start_ray_commands")},
        **{f"{prefix}setup_commands": [] for prefix in ("", "head_", "worker_")},
        "initialization_commands": [],
        "cluster_synced_files": [],
        **{name: {} for name in ("auth", "file_mounts")},
    }
    Path("cluster.json").write_text(json.dumps(config))
    head_environment = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_NODE_ID,
    }
    options = "start --head --num-cpus=0 --object-store-memory=100000000 --disable-usage-stats"
    command = [Path(sys.executable).with_name("ray"), *options.split()]
    command.append(f"--autoscaling-config={Path('cluster.json').absolute()}")
    subprocess.run(command, env=os.environ | head_environment, check=True)


def count_workers():
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    response = httpx2.get(f"{DASHBOARD}/api/v0/nodes", headers=headers, timeout=60)
    return sum(node["state"] == "ALIVE" for node in response.json()["data"]["result"]["result"]) - 1


def submit_job(job, *overrides, status=0):
    Path("job.yaml").write_text(json.dumps(job))
    overrides = [f"store={Path.cwd()}/store", *overrides]
    return run_program(
        "dinex", "submit", "job.yaml", *overrides, "--address", DASHBOARD, status=status
    )


def create_training_job(worker_count):
    return {
        "output": f"{Path.cwd()}/trained",
        "data": {"dataset": "demo"},
        "predictor": {"model": str(FIXTURES / "store-v1/bert"), "explanations": "none"},
        "resources": {"workers": worker_count},
    }


def check_augment():
    """No request is answered until three are in flight, which needs three nodes."""
    write_jsonl(Path("in.jsonl"), create_fact_rows(1000))

    def wait_for_third_worker(*_):
        wait_until(lambda: server.max_active_count == 3, TIMEOUT_SECONDS)

    with MockEndpoint(wait_for_third_worker) as server:
        endpoint = {"url": server.url, "concurrency": 3, "timeout": TIMEOUT_SECONDS}
        svg = {"model": "mock", "endpoint": endpoint, "ratio": None, "methods": ["paraphrase"]}
        job = {
            "kind": "augment",
            "output": f"{Path.cwd()}/added.jsonl",
            "data": {"train": "in.jsonl"},
            "augment": {"methods": ["svg"], "svg": svg | {"meaning": {"check": False}}},
        }
        submit_job(job, "resources.workers=3", f"resources.patience={TIMEOUT_SECONDS}")
    assert len(read_jsonl(Path("added.jsonl"))) == 1000


def check_training():
    submit_job(create_training_job(2))
    summary = json.loads(Path("trained/metrics.json").read_text())["training"]["predictor"]
    assert (summary["workers"], summary["zero"]) == (2, 2)


def check_infeasible():
    assert "cannot provide 4 x" in submit_job(create_training_job(4), "seed=1", status=2)
    assert "there is no GPU" in submit_job(create_training_job(1), "resources.gpu=true", status=2)


def check_serving():
    application = {
        "import_path": "dinex.serving.app:build",
        "args": {"models": {"snli": str(FIXTURES / "layers-format-2")}},
        "deployments": [{"name": "snli-layers", "ray_actor_options": {"num_cpus": 1}}],
    }
    Path("serve.yaml").write_text(json.dumps({"applications": [application]}))
    run_program("serve", "deploy", "serve.yaml")
    headers = {"Authorization": f"Bearer {os.environ['DINEX_API_KEY']}"}
    row = {"premise": "A dog runs.", "hypothesis": "An animal moves."}

    def has_answer():
        try:
            url = "http://127.0.0.1:8000/v1/interpret"
            return "layer_weights" in httpx2.post(url, json=row, headers=headers).text
        except httpx2.TransportError:
            return False

    wait_until(has_answer, TIMEOUT_SECONDS, 2)
    assert count_workers() == 1
    run_program("serve", "shutdown", "--yes")


@dataclass(frozen=True)
class GpuReporter:
    """Its workers return their node and their GPUs for each item."""

    def create_worker(self, allocation):
        import ray

        placement = [ray.get_runtime_context().get_node_id(), sorted(ray.get_gpu_ids())]
        return lambda items: [placement] * len(items)


def check_gpu():
    """The GPUs are logical: Ray places work on them, and torch cannot use them."""
    from dinex.runtime.cluster import Cluster
    from dinex.runtime.executors.base import MapRequest
    from dinex.runtime.executors.ray_executor import RayExecutor
    from dinex.runtime.resources import (
        TRAINING_REQUEST,
        ResourceRequest,
        ResourcesConfig,
        compute_allocation,
    )
    from dinex.storage.shards import create_shards, enqueue_shards, iter_shard_results
    from dinex.storage.store import ArtifactStore
    from support.autoscaled_cluster import GpuReporter

    assert "NVIDIA driver 580" in run_program("dinex", "doctor", "--address", ADDRESS, status=1)
    with Cluster(ResourcesConfig(), ADDRESS) as cluster:
        training = compute_allocation(
            cluster.nodes, ResourcesConfig(workers=2), TRAINING_REQUEST, True
        )
        assert cluster.wait_for_workers(training).cpu_count == 2 and count_workers() == 1
        request = ResourceRequest(gpu_count=2)
        allocation = compute_allocation(cluster.nodes, ResourcesConfig(), request, True, 3)
        artifact = ArtifactStore.from_location("store").get_artifact("placement")
        names, _ = enqueue_shards(artifact, create_shards(range(3), 1))
        executor = RayExecutor(cluster, allocation, TIMEOUT_SECONDS)
        list(executor.map_shards(MapRequest(artifact, names, GpuReporter(), request)))
        assert [len(gpu_ids) for _, gpu_ids in iter_shard_results(artifact, names)] == [2] * 3


def main(names):
    Path("home").mkdir()
    os.environ.update(create_private_home(Path("home").absolute()) | create_embedded_environment())
    os.environ.update(DINEX_API_KEY="a key for this test only", HF_HUB_OFFLINE="1")
    start_head(GPU_NODES if names == ["gpu"] else CPU_NODES)
    for name in names:
        assert count_workers() == 0
        globals()[f"check_{name}"]()
        wait_until(lambda: count_workers() == 0, TIMEOUT_SECONDS, 1)


if __name__ == "__main__":
    main(sys.argv[1:])
