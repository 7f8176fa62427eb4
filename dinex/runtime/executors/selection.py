"""Choose the executor for a stage's work. Every row-count threshold for that choice is here."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from dinex.runtime.cluster import Cluster
from dinex.runtime.executors.base import Executor
from dinex.runtime.executors.in_process import InProcessExecutor
from dinex.runtime.executors.persistent_actor import PersistentActorExecutor
from dinex.runtime.executors.ray_executor import RayExecutor
from dinex.runtime.resources import (
    ResourceRequest,
    ResourcesConfig,
    WorkerAllocation,
    compute_allocation,
)

JobKind = Literal["augment", "svg", "annotate", "explain", "interpret"]

# Up to these sizes, starting Ray would be a large part of a command's time, and a kill loses
# little work. "svg" is an augment job with that method, which is far slower than the others.
_MAX_IN_PROCESS_ROWS = {
    "augment": 2_000,
    "svg": 500,
    "annotate": 500,
    "explain": 2_000,
    "interpret": 5_000,
}
# For a stage that loads no model, in a job of any size.
_MAX_RULE_BASED_ROWS = 100_000
# Up to these sizes, copying a model's weights into a faster layout costs more than it saves.
_MAX_MAPPED_WEIGHT_ROWS = {"explain": 8, "interpret": 32}


@dataclass(frozen=True)
class JobSize:
    """The input size of a command that may run entirely in the driver."""

    kind: JobKind
    row_count: int

    @property
    def is_inference(self) -> bool:
        return self.kind in ("explain", "interpret")

    @property
    def prefers_mapped_weights(self) -> bool:
        return self.row_count <= _MAX_MAPPED_WEIGHT_ROWS.get(self.kind, 0)

    def is_small(self, resources: ResourcesConfig, address: str | None) -> bool:
        """Whether it needs no Ray. An `address` or a setting in `resources` asks for workers."""
        if self.is_inference and resources.gpu is False:
            resources = dataclasses.replace(resources, gpu=None)
        is_default = address is None and resources == ResourcesConfig()
        return is_default and self.row_count <= _MAX_IN_PROCESS_ROWS[self.kind]


@dataclass(frozen=True)
class Workload:
    """The remaining work of one stage."""

    resources: ResourcesConfig
    """The part of the job's resources that this stage may use."""
    resource_request: ResourceRequest
    job_size: JobSize | None = None
    shard_count: int | None = None
    """None for training."""
    row_count: int = 0
    uses_deepspeed: bool = False


def select_executor(workload: Workload, cluster: Cluster) -> Executor:
    """Return the executor with the least start-up time that can run `workload` on `cluster`."""
    if allocation := _allocate_in_process(workload, cluster):
        return InProcessExecutor(allocation)
    request, resources = workload.resource_request, workload.resources
    use_gpu = request.has_model and cluster.hardware.device == "cuda"
    allocation = compute_allocation(
        cluster.nodes, resources, request, use_gpu, workload.shard_count
    )
    has_one_cpu_worker = allocation.worker_count == 1 and not allocation.gpu_count
    # DeepSpeed needs the process group that Ray Train creates. An engine that batches across
    # shards has threads or processes that would outlive the stage.
    is_reusable = not workload.uses_deepspeed and request.max_concurrent_shards == 1
    if cluster.address is None and has_one_cpu_worker and is_reusable:
        return PersistentActorExecutor(cluster.actor_pool, allocation, resources.patience)
    return RayExecutor(cluster, allocation, resources.patience)


def _allocate_in_process(workload: Workload, cluster: Cluster) -> WorkerAllocation | None:
    """Return the driver's own device if `workload` runs there, and None otherwise."""
    request, job_size = workload.resource_request, workload.job_size
    is_sequential = request.max_concurrent_shards == 1
    if cluster.address is None and not request.has_model:
        has_few_rows = workload.row_count <= _MAX_RULE_BASED_ROWS
        if workload.shard_count == 1:
            return WorkerAllocation()
        if has_few_rows and is_sequential and not workload.resources.workers:
            return WorkerAllocation()
    if job_size and is_sequential and job_size.is_small(workload.resources, cluster.address):
        if cluster.hardware.device == "cpu":
            return WorkerAllocation()
        if job_size.is_inference:
            return WorkerAllocation(gpu_count=1)
    return None
