from types import SimpleNamespace

import pytest

from dinex.hardware import Hardware
from dinex.runtime.executors.in_process import InProcessExecutor
from dinex.runtime.executors.persistent_actor import PersistentActorExecutor
from dinex.runtime.executors.ray_executor import RayExecutor
from dinex.runtime.executors.selection import JobSize, Workload, select_executor
from dinex.runtime.resources import Node, ResourceRequest, ResourcesConfig

RULE_BASED = ResourceRequest(has_model=False)
ENDPOINT = ResourceRequest(has_model=False, max_concurrent_shards=2, default_worker_count=1)


def create_workload(request=None, *, resources=None, shard_count=4, **options):
    resources, request = ResourcesConfig(**resources or {}), request or ResourceRequest()
    return Workload(resources, request, shard_count=shard_count, **options)


def select_for_device(workload, device="cpu", address=None):
    nodes = [Node(8, gpu_count=int(device == "cuda"))]
    hardware = Hardware(device, has_fast_bf16=False)
    cluster = SimpleNamespace(address=address, nodes=nodes, hardware=hardware, actor_pool=None)
    return select_executor(workload, cluster)


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (create_workload(), PersistentActorExecutor),
        (create_workload(resources={"workers": 2}), RayExecutor),
        (create_workload(shard_count=None, uses_deepspeed=True), RayExecutor),
        (create_workload(job_size=JobSize("explain", 2000)), InProcessExecutor),
        (create_workload(job_size=JobSize("explain", 2001)), PersistentActorExecutor),
        (create_workload(job_size=JobSize("svg", 501)), PersistentActorExecutor),
        (create_workload(job_size=JobSize("svg", 1), resources={"workers": 2}), RayExecutor),
        (create_workload(RULE_BASED, row_count=100_000), InProcessExecutor),
        (create_workload(RULE_BASED, row_count=100_001), RayExecutor),
        (create_workload(ENDPOINT, shard_count=1), InProcessExecutor),
        (create_workload(ENDPOINT, job_size=JobSize("svg", 300)), RayExecutor),
    ],
)
def test_executor_on_a_cpu_follows_the_workload(workload, expected):
    assert type(select_for_device(workload)) is expected


def test_only_small_inference_uses_the_gpu_in_process():
    executor = select_for_device(create_workload(job_size=JobSize("explain", 1)), "cuda")
    assert (type(executor), executor.allocation.device) == (InProcessExecutor, "cuda")
    assert (
        type(select_for_device(create_workload(job_size=JobSize("svg", 1)), "cuda")) is RayExecutor
    )


@pytest.mark.parametrize("resource_request", [ResourceRequest(), RULE_BASED])
def test_cluster_address_always_selects_ray(resource_request):
    workload = create_workload(resource_request, shard_count=1, job_size=JobSize("augment", 1))
    assert type(select_for_device(workload, address="auto")) is RayExecutor
