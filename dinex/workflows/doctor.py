"""The command `doctor`: what a job would meet on this machine or a cluster, and how to fix it."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from dinex.config.job import JobConfig
from dinex.errors import InputError, RunError
from dinex.hardware import (
    DRIVER_ADVICE,
    Hardware,
    has_visible_gpu,
    read_driver_version,
    read_memory_bytes,
)
from dinex.runtime.cluster import Cluster
from dinex.runtime.resources import TRAINING_REQUEST, compute_allocation
from dinex.runtime.storage_checks import check_shared_storage
from dinex.storage.files import check_writable

_PACKAGES = ("dinex", "torch", "transformers", "ray")
_EXTRAS = {"deepspeed": "ZeRO", "vllm": "fast chat models on a GPU"}


@dataclass(frozen=True)
class Finding:
    """One line of the output. The `text` of a problem includes its fix."""

    subject: str
    text: str
    is_problem: bool = False

    def format_line(self) -> str:
        return f"{'PROBLEM' if self.is_problem else 'ok':<8} {self.subject}: {self.text}"


def iter_findings(job: JobConfig, address: str | None) -> Iterator[Finding]:
    """Inspect this machine, the store of `job`, and the cluster at `address` if there is one."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    yield Finding("versions", f"Python {platform.python_version()}, {versions}")
    yield Finding("memory", f"{read_memory_bytes() / 1e9:.0f} GB on this machine")
    try:
        check_writable("store", job.store)
        yield Finding("store", f"{job.store} is writable")
    except InputError as error:
        advice = "set store= to a writable location, or give this machine credentials for it"
        yield Finding("store", f"{error}; {advice}", is_problem=True)
    with Cluster(job.resources, address) as cluster:
        try:
            if cluster.address:
                yield from _inspect_cluster(job, cluster)
            yield from _inspect_hardware(job, cluster)
        except (InputError, RunError) as error:
            yield Finding("resources", str(error), is_problem=True)


def _inspect_cluster(job: JobConfig, cluster: Cluster) -> Iterator[Finding]:
    use_gpu = cluster.hardware.device == "cuda"
    allocation = compute_allocation(cluster.nodes, job.resources, TRAINING_REQUEST, use_gpu)
    allocation = cluster.wait_for_workers(allocation)
    nodes = [node["Resources"] for node in cluster.list_alive_nodes()]
    cpu_count, gpu_count = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    yield Finding("cluster", f"{len(nodes)} nodes, with {cpu_count:g} CPUs and {gpu_count:g} GPUs")
    yield Finding("training", f"the cluster provides {allocation.describe_workers()}")
    try:
        check_shared_storage(cluster, {"store": job.store}, {})
        yield Finding("shared store", "every running worker node reads and writes it")
    except InputError as error:
        yield Finding("shared store", str(error), is_problem=True)


def _inspect_hardware(job: JobConfig, cluster: Cluster) -> Iterator[Finding]:
    hardware = cluster.hardware
    yield Finding("CPU", f"runs {', '.join(hardware.cpu_precisions)}")
    yield _inspect_gpu(job, hardware, is_local=cluster.address is None)
    for extra, purpose in _EXTRAS.items():
        if getattr(hardware, f"has_{extra}"):
            yield Finding(extra, "installed")
        else:
            text = f'not installed; for {purpose}, run pip install ".[{extra}]"'
            yield Finding(extra, text, is_problem=extra == "vllm" and hardware.device == "cuda")
    job.resources.resolve_memory_config(hardware)


def _inspect_gpu(job: JobConfig, hardware: Hardware, *, is_local: bool) -> Finding:
    driver = f", driver {read_driver_version()}" if is_local else ""
    if hardware.device == "cuda":
        precision = "bf16" if hardware.has_fast_bf16 else "fp32"
        return Finding("GPU", f"{hardware.gpu_memory_bytes / 1e9:.0f} GB, in {precision}{driver}")
    if is_local and job.resources.gpu is not False and has_visible_gpu():
        return Finding("GPU", f"torch cannot use it{driver}. {DRIVER_ADVICE}", is_problem=True)
    return Finding("GPU", "none is used")
