"""A lazy connection to Ray, opened only when a stage has to run."""

import functools
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

from dinex.errors import InputError, RunError
from dinex.hardware import DRIVER_ADVICE, Hardware, has_visible_gpu
from dinex.runtime.actor_pool import PersistentActorPool
from dinex.runtime.autoscaling import is_autoscaling, request_workers
from dinex.runtime.environment import (
    NO_AUTO_CONNECT_ENVIRONMENT,
    NO_MALLOC_TRIM_ENVIRONMENT,
    WORKER_ENVIRONMENT,
    create_embedded_environment,
    create_private_home,
    create_ray_directory,
    get_submitted_address,
    override_environment,
)
from dinex.runtime.reaper import run_reaper
from dinex.runtime.resources import (
    Node,
    ResourceRequest,
    ResourcesConfig,
    WorkerAllocation,
    compute_allocation,
)
from dinex.runtime.token_transport import validate_gcs_address

log = logging.getLogger(__name__)


# An autoscaler's limits are unknown, so stages are planned as if it could add this many nodes.
_MAX_ADDED_NODE_COUNT = 64


class Cluster:
    """Connects to Ray at `address` on first use, or starts an embedded Ray if there is none.

    With `dry_run`, a GPU that `resources` requests is assumed to exist on this machine.
    """

    def __init__(
        self, resources: ResourcesConfig, address: str | None = None, *, dry_run: bool = False
    ) -> None:
        self.resources = resources
        self.address = address or get_submitted_address()
        self._is_dry_run = dry_run
        self._cleanup = ExitStack()
        self._is_connected = False
        # A list, because its append and pop are atomic across the stages' threads.
        self._running_stages: list[None] = []
        self.actor_pool = PersistentActorPool()
        self.temporary_directory: Path | None = None
        """The temporary directory of an embedded Ray, once it has started."""

    def __enter__(self) -> Cluster:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        self._cleanup.close()
        if (
            self.temporary_directory
            and isinstance(error, Exception)
            and not isinstance(error, InputError)
        ):
            log.info("Ray's logs are in %s", self.temporary_directory / "session_latest" / "logs")
        elif self.temporary_directory:
            shutil.rmtree(self.temporary_directory, ignore_errors=True)

    @functools.cached_property
    def hardware(self) -> Hardware:
        """The workers' hardware, which on a cluster is not the driver's."""
        requested_gpu = self.resources.gpu
        if self.address is None:
            hardware = Hardware.detect_local(use_gpu=requested_gpu is not False)
            if requested_gpu and self._is_dry_run and hardware.device != "cuda":
                return Hardware("cuda", has_fast_bf16=True, has_vllm=True, has_deepspeed=True)
            if requested_gpu is not False and hardware.device == "cpu" and has_visible_gpu():
                log.warning("torch cannot use this machine's GPU. %s", DRIVER_ADVICE)
        else:
            use_gpu = requested_gpu is not False and any(node.gpu_count for node in self.nodes)
            if use_gpu or not requested_gpu:
                hardware = self._detect_worker_hardware(use_gpu)
            else:
                hardware = Hardware("cpu", False)
        if requested_gpu and hardware.device != "cuda":
            raise InputError("resources.gpu is true, but there is no GPU, and none can be started")
        return hardware

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The nodes that stages are planned for. Cached, so that a failed node is waited for.

        On an autoscaling cluster this starts a worker node, and assumes that more are like it.
        """
        self.connect_ray()
        can_grow = self.address is not None and is_autoscaling()
        if self.address is not None:
            self._start_first_node(can_grow=can_grow)
        nodes = self._list_worker_nodes()
        if can_grow and nodes:
            usable_nodes = [
                node for node in nodes if not node.gpu_count or self.resources.gpu is not False
            ]
            template = max(usable_nodes or nodes, key=lambda node: (node.gpu_count, node.cpu_count))
            nodes += [template] * _MAX_ADDED_NODE_COUNT
        return nodes

    def _list_worker_nodes(self) -> list[Node]:
        nodes = (_create_node(node["Resources"]) for node in self.list_alive_nodes())
        return [node for node in nodes if node.cpu_count]

    def _start_first_node(self, *, can_grow: bool) -> None:
        """Start a node with a GPU if the job may use one and the autoscaler has such a type."""
        has_gpu = any(node.gpu_count for node in self._list_worker_nodes())
        if can_grow and not has_gpu and self.resources.gpu is not False:
            self._request_workers(WorkerAllocation(gpu_count=1), waits_if_busy=False)
        if not self._list_worker_nodes() and not (can_grow and self.resources.gpu):
            self._request_workers(WorkerAllocation())

    def list_alive_nodes(self) -> list[dict[str, Any]]:
        """Return Ray's record of each node that is alive now."""
        import ray

        return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]

    def wait_for_workers(self, allocation: WorkerAllocation) -> WorkerAllocation:
        """Have the cluster provision `allocation`, with fewer CPUs for each worker if it must.

        Raises InputError if it never can, and RunError after `resources.wait` seconds.
        """
        if self.address is None:
            return allocation
        while not self._request_workers(allocation):
            if allocation.cpu_count == 1:
                raise InputError(
                    f"the cluster's autoscaler cannot provide {allocation.describe_workers()}: "
                    "no node type is large enough, or its maximum node count is too low. Lower "
                    "resources.workers or resources.tensor_parallel"
                )
            allocation = replace(allocation, cpu_count=allocation.cpu_count // 2)
        return allocation

    @contextmanager
    def track_stage(self) -> Iterator[None]:
        """Mark a block in which a stage holds workers, which other stages may then wait for."""
        self._running_stages.append(None)
        try:
            yield
        finally:
            self._running_stages.pop()

    def _request_workers(self, allocation: WorkerAllocation, *, waits_if_busy: bool = True) -> bool:
        return request_workers(
            allocation,
            self.resources.wait,
            lambda: bool(self._running_stages),
            waits_if_busy=waits_if_busy,
        )

    def wait_for_first_worker(self, *, gpu: bool = False) -> None:
        """Wait until one worker can be scheduled, with a GPU if `gpu` is true."""
        # This raises immediately if the cluster can never satisfy the request.
        compute_allocation(
            self.nodes, self.resources, ResourceRequest(default_worker_count=1), gpu, None
        )
        self.wait_for_workers(WorkerAllocation(gpu_count=int(gpu)))

    def get_task_result(self, task: Any) -> Any:
        """Return the result of the short Ray `task`, with `resources.wait` as the timeout."""
        import ray

        try:
            return ray.get(task, timeout=self.resources.wait)
        except ray.exceptions.RayError as error:
            last_line = str(error).strip().splitlines()[-1]
            raise RunError(f"cannot query a worker's node: {last_line}") from error

    def _detect_worker_hardware(self, gpu: bool) -> Hardware:
        self.wait_for_first_worker(gpu=gpu)
        import ray

        detect_remotely = ray.remote(num_cpus=1, num_gpus=int(gpu))(
            lambda: Hardware.detect_local(use_gpu=gpu)
        )
        hardware: Hardware = self.get_task_result(detect_remotely.remote())
        if gpu and hardware.device != "cuda":
            raise InputError(
                f"Ray gave a worker a GPU that torch cannot use. {DRIVER_ADVICE}, or set "
                "resources.gpu=false"
            )
        return hardware

    def connect_ray(self) -> None:
        """Start the embedded Ray or connect to `address`. Later calls do nothing."""
        if self._is_connected:
            return
        # Ray prints events, such as a worker's death, to stdout, which is reserved for results.
        self._cleanup.enter_context(redirect_stdout(sys.stderr))
        if self.address is None:
            self._start_embedded()
        else:
            self._connect_to_address(self.address)
        self._is_connected = True

    def _start_embedded(self) -> None:
        log.info("Starting Ray")
        self._cleanup.enter_context(override_environment(create_embedded_environment()))
        self.temporary_directory = create_ray_directory()
        self._cleanup.enter_context(run_reaper(self.temporary_directory))
        import ray

        # Ray counts the machine's cores, and ignores this process's CPU affinity.
        affinity_cpu_count = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        )
        cpu_limit = affinity_cpu_count if affinity_cpu_count != os.cpu_count() else None
        self._cleanup.callback(ray.shutdown)
        with override_environment(create_private_home(self.temporary_directory)):
            ray.init(
                address="local",
                num_cpus=self.resources.cpus or cpu_limit,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(self.temporary_directory),
            )

    def _connect_to_address(self, address: str) -> None:
        with override_environment(NO_AUTO_CONNECT_ENVIRONMENT):
            import ray

        if address != get_submitted_address():
            validate_gcs_address(address)
        self._cleanup.callback(ray.shutdown)
        try:
            ray.init(
                address=address,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": WORKER_ENVIRONMENT | NO_MALLOC_TRIM_ENVIRONMENT},
            )
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise RunError(f"cannot reach Ray at {address}: {error}") from error


def get_caller_address() -> str | None:
    """Return the address of the Ray that this process has connected to, without importing Ray."""
    ray = sys.modules.get("ray")
    return str(ray.get_runtime_context().gcs_address) if ray and ray.is_initialized() else None


def _create_node(resources: Mapping[str, float]) -> Node:
    # Count the object store's memory too, since DINEX leaves it almost empty.
    memory = resources.get("memory", 0) + resources.get("object_store_memory", 0)
    return Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), memory)
