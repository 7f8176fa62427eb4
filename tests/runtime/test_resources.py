import pytest

from dinex.errors import InputError
from dinex.runtime.resources import (
    TRAINING_REQUEST,
    Node,
    ResourceRequest,
    ResourcesConfig,
    WorkerAllocation,
    compute_allocation,
    divide_resources,
)

LAPTOP = [Node(8)]
# A head that runs nothing, a CPU node, and two GPU nodes.
CLUSTER = [Node(0), Node(16), Node(32, 4), Node(32, 4)]


@pytest.mark.parametrize(
    ("nodes", "resources", "resource_request", "use_gpu", "task_count", "expected"),
    [
        (LAPTOP, ResourcesConfig(), ResourceRequest(), False, 99, WorkerAllocation(1, 8)),
        (
            LAPTOP,
            ResourcesConfig(),
            ResourceRequest(has_model=False),
            False,
            99,
            WorkerAllocation(8, 1),
        ),
        (
            LAPTOP,
            ResourcesConfig(workers=3, cpus=7),
            ResourceRequest(),
            False,
            99,
            WorkerAllocation(3, 2),
        ),
        (LAPTOP, ResourcesConfig(workers=4), ResourceRequest(), False, 2, WorkerAllocation(2, 4)),
        (
            LAPTOP,
            ResourcesConfig(workers=4),
            ResourceRequest(max_worker_count=1),
            False,
            9,
            WorkerAllocation(1, 8),
        ),
        (CLUSTER, ResourcesConfig(), ResourceRequest(), True, 99, WorkerAllocation(8, 8, 1)),
        (
            CLUSTER,
            ResourcesConfig(),
            ResourceRequest(gpu_count=2),
            True,
            99,
            WorkerAllocation(4, 16, 2),
        ),
        (
            CLUSTER,
            ResourcesConfig(),
            ResourceRequest(gpu_count=3),
            True,
            99,
            WorkerAllocation(2, 24, 3),
        ),
        (
            CLUSTER,
            ResourcesConfig(),
            ResourceRequest(default_worker_count=1),
            True,
            None,
            WorkerAllocation(1, 8, 1),
        ),
    ],
)
def test_allocation_fills_cluster_within_node_limits(
    nodes, resources, resource_request, use_gpu, task_count, expected
):
    assert compute_allocation(nodes, resources, resource_request, use_gpu, task_count) == expected


@pytest.mark.parametrize(
    ("resources", "resource_request"),
    [
        (ResourcesConfig(workers=9), ResourceRequest()),
        (ResourcesConfig(), ResourceRequest(gpu_count=8)),
    ],
)
def test_request_above_cluster_capacity_is_rejected(resources, resource_request):
    with pytest.raises(
        InputError, match="on one node for each, and Ray can give 80 CPUs and 8 GPUs"
    ):
        compute_allocation(CLUSTER, resources, resource_request, True, 1)


@pytest.mark.parametrize(
    ("nodes", "workers", "use_gpu", "expected"),
    [
        (LAPTOP, None, False, (WorkerAllocation(1, 8), 1)),
        (LAPTOP, 2, False, (WorkerAllocation(2, 4), 1)),
        (CLUSTER, None, False, (WorkerAllocation(1, 16), 3)),
        (CLUSTER, 4, True, (WorkerAllocation(4, 8, 1), 2)),
        (CLUSTER, 2, True, (WorkerAllocation(2, 8, 1), 3)),
    ],
)
def test_generators_train_concurrently_within_capacity(nodes, workers, use_gpu, expected):
    resources, concurrency = divide_resources(
        nodes, ResourcesConfig(workers=workers), ResourceRequest(), use_gpu, 3
    )
    assert (
        compute_allocation(nodes, resources, TRAINING_REQUEST, use_gpu),
        concurrency,
    ) == expected


@pytest.mark.parametrize(
    ("nodes", "workers", "use_gpu", "trial_count", "expected"),
    [
        ([Node(8, 0, 25e9)], None, False, 9, (ResourcesConfig(1, 4), 2)),
        ([Node(8, 0, 900e9)], None, False, 3, (ResourcesConfig(1, 2), 3)),
        ([Node(8, 0, 5e9)], None, False, 9, (ResourcesConfig(), 1)),
        (CLUSTER, None, False, 9, (ResourcesConfig(1, 16), 3)),
        (CLUSTER, 2, True, 9, (ResourcesConfig(2, 16), 4)),
    ],
)
def test_trial_concurrency_is_limited_by_memory(nodes, workers, use_gpu, trial_count, expected):
    request = ResourceRequest(has_model=use_gpu)
    assert (
        divide_resources(nodes, ResourcesConfig(workers), request, use_gpu, trial_count, 10e9)
        == expected
    )
