"""Compute the number of workers of a stage, and the CPUs and GPUs that each reserves."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.training.context import MemoryConfig


@dataclass(frozen=True)
class ResourcesConfig:
    """The `resources` section of a job. No field is part of a stage's key."""

    workers: int | None = field(default=None, metadata={"ge": 1})
    """By default, one worker for training, and as many as fit for sharded stages."""
    cpus: int | None = field(default=None, metadata={"ge": 1})
    """The total for all workers. By default, all of Ray's CPUs."""
    gpu: bool | None = None
    """Whether each worker reserves a GPU. By default, true if Ray has any."""
    tensor_parallel: int = field(default=1, metadata={"ge": 1})
    """The number of GPUs over which each vLLM actor shards its model."""
    zero: int | None = field(default=None, metadata={"ge": 0, "le": 3})
    """The ZeRO stage. By default 2 with several workers or offloading, and otherwise 0."""
    offload_optimizer: bool = False
    activation_checkpointing: bool = False
    cuda_graphs: bool = False
    micro_batch_tokens: int = field(default=4096, metadata={"ge": 1})
    patience: float = field(default=120, metadata={"gt": 0})
    """The stall timeout, in seconds, for a worker's heartbeat or an endpoint's response."""
    checkpoint_steps: int | None = field(default=None, metadata={"ge": 1})
    """Steps between checkpoints. By default, a checkpoint is saved every ten minutes."""
    restarts: int = field(default=3, metadata={"ge": 0})
    wait: float = field(default=900, metadata={"gt": 0})
    """The provisioning timeout: seconds that a stage waits for the cluster's workers."""

    def resolve_memory_config(self, hardware: Hardware) -> MemoryConfig:
        """Resolve the ZeRO stage for `hardware`. Raise InputError if the options are invalid."""
        zero = self.zero
        if zero is None:
            can_shard = (self.workers or 1) > 1 and hardware.has_deepspeed
            zero = 2 if can_shard or self.offload_optimizer else 0
        if zero and not hardware.has_deepspeed:
            raise InputError(
                f'ZeRO-{zero} needs DeepSpeed on every worker: pip install ".[deepspeed]"'
            )
        if self.offload_optimizer and not zero:
            raise InputError("resources.offload_optimizer needs a resources.zero above 0")
        if self.cuda_graphs and (zero or (self.workers or 1) > 1 or self.activation_checkpointing):
            raise InputError(
                "resources.cuda_graphs needs one worker, without ZeRO or activation checkpointing"
            )
        return MemoryConfig(
            self.micro_batch_tokens,
            zero,
            self.offload_optimizer,
            self.activation_checkpointing,
            self.cuda_graphs,
        )


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that one worker of a stage can use, and the bounds on the worker count."""

    has_model: bool = True
    """Without a model, a worker uses one core and no GPU."""
    gpu_count: int = 1
    max_concurrent_shards: int = 1
    """Above 1 for an engine that batches across calls, so that its queue is never empty."""
    default_worker_count: int | None = None
    """By default, as many as fit."""
    max_worker_count: int | None = None


@dataclass(frozen=True)
class Node:
    """The resources of one Ray node."""

    cpu_count: int
    gpu_count: int = 0
    memory_bytes: float = 0
    """0 if it is unknown."""


@dataclass(frozen=True)
class WorkerAllocation:
    """`worker_count` workers, each of which reserves `cpu_count` CPUs and `gpu_count` GPUs."""

    worker_count: int = 1
    cpu_count: int = 1
    gpu_count: int = 0

    @property
    def device(self) -> str:
        return "cuda" if self.gpu_count else "cpu"

    def describe_workers(self) -> str:
        return f"{self.worker_count} x ({self.cpu_count} CPUs and {self.gpu_count} GPUs)"


TRAINING_REQUEST = ResourceRequest(default_worker_count=1)


def compute_allocation(
    nodes: Sequence[Node],
    resources: ResourcesConfig,
    request: ResourceRequest,
    use_gpu: bool,
    task_count: int | None = None,
) -> WorkerAllocation:
    """Return the workers of one stage, which has work for at most `task_count` of them.

    Raises InputError if `nodes` cannot hold them, since Ray would wait for them indefinitely.
    """
    gpu_count = request.gpu_count if use_gpu else 0
    usable_nodes = [node for node in nodes if node.cpu_count and node.gpu_count >= gpu_count]
    usable_cpus = sum(node.cpu_count for node in usable_nodes)
    usable_cpus = min(resources.cpus or usable_cpus, usable_cpus)

    def count_slots(cpus_per_worker: int) -> int:
        # A worker cannot span nodes.
        slot_count = 0
        for node in usable_nodes:
            node_slots = node.cpu_count // cpus_per_worker
            slot_count += min(node_slots, node.gpu_count // gpu_count) if gpu_count else node_slots
        return min(slot_count, usable_cpus // cpus_per_worker)

    if request.has_model and not gpu_count:
        # On CPUs, the fastest layout is one copy of the model on each node, with all its cores.
        default_count = min(len(usable_nodes), usable_cpus)
    else:
        default_count = count_slots(1)
    worker_count = resources.workers or request.default_worker_count or max(default_count, 1)
    if count_slots(1) < worker_count:
        requirement = "a CPU"
        if gpu_count:
            requirement += f" and {gpu_count} {'GPUs' if gpu_count > 1 else 'GPU'} on one node"
        raise InputError(
            f"resources.workers={worker_count} needs {requirement} for each, and Ray can give "
            f"{resources.cpus or sum(node.cpu_count for node in nodes)} CPUs and "
            f"{sum(node.gpu_count for node in nodes)} GPUs"
        )
    worker_count = min(filter(None, (worker_count, task_count, request.max_worker_count)))
    max_cpus = usable_cpus // worker_count if request.has_model else 1
    if gpu_count:
        # A worker with more than its GPUs' share of the CPUs would leave the node's others idle.
        shares = (node.cpu_count * gpu_count // node.gpu_count for node in usable_nodes)
        max_cpus = min(max_cpus, max(1, *shares))
    cpu_count = next(cpus for cpus in range(max_cpus, 0, -1) if count_slots(cpus) >= worker_count)
    return WorkerAllocation(worker_count, cpu_count, gpu_count)


def divide_resources(
    nodes: Sequence[Node],
    resources: ResourcesConfig,
    request: ResourceRequest,
    use_gpu: bool,
    task_count: int,
    worker_bytes: float | None = None,
) -> tuple[ResourcesConfig, int]:
    """Return the resources of each of `task_count` tasks, and how many run concurrently.

    The workers of all concurrent tasks are at most as many as `request` gets by default. On CPUs
    they must also fit in memory, with `worker_bytes` each.
    """
    workers_per_task = resources.workers or 1
    unlimited = dataclasses.replace(resources, workers=None)
    slot_count = compute_allocation(nodes, unlimited, request, use_gpu).worker_count
    if worker_bytes and not use_gpu:
        memory_slots = sum(
            min(node.cpu_count, max(1, int(node.memory_bytes // worker_bytes))) for node in nodes
        )
        slot_count = min(slot_count, memory_slots)
    concurrency = max(1, min(task_count, slot_count // workers_per_task))
    if concurrency == 1:
        return resources, 1
    combined = dataclasses.replace(resources, workers=concurrency * workers_per_task)
    model_request = ResourceRequest(gpu_count=request.gpu_count)
    cpus_per_worker = compute_allocation(nodes, combined, model_request, use_gpu).cpu_count
    task_cpus = workers_per_task * cpus_per_worker
    return dataclasses.replace(resources, workers=workers_per_task, cpus=task_cpus), concurrency
