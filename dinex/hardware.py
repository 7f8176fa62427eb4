"""Detect a machine's device, memory, supported precisions and installed optional packages."""

import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
# PyPI's torch is built for CUDA 13.
MIN_DRIVER_VERSION = 580
DRIVER_ADVICE = f"Install NVIDIA driver {MIN_DRIVER_VERSION} or later"


@dataclass(frozen=True)
class Hardware:
    """A machine's capabilities. `device` is "cpu" or "cuda", and `has_fast_bf16` refers to it."""

    device: str
    has_fast_bf16: bool
    has_vllm: bool = False
    has_deepspeed: bool = False
    cpu_precisions: tuple[str, ...] = ("fp32", "bf16", "int8")
    """The precisions that the CPU has oneDNN kernels for. `packed` runs the others in fp32."""
    gpu_memory_bytes: int = 0
    """Of one GPU, or 0 if that is unknown."""

    @classmethod
    def detect_local(cls, *, use_gpu: bool = True) -> Hardware:
        """Inspect this machine. With `use_gpu=False`, report the CPU even if there is a GPU."""
        import torch

        # Without these instructions bf16 is emulated, several times slower than fp32.
        features = torch.cpu.get_capabilities()
        has_fast_bf16 = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
        cpu_precisions = ["fp32"]
        if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            cpu_precisions += ["int8", "bf16"] if has_fast_bf16 else ["int8"]
        device, gpu_memory_bytes = "cpu", 0
        if use_gpu and torch.cuda.is_available():
            device, has_fast_bf16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
            gpu_memory_bytes = torch.cuda.get_device_properties().total_memory
        return cls(
            device,
            has_fast_bf16,
            has_vllm=importlib.util.find_spec("vllm") is not None,
            has_deepspeed=importlib.util.find_spec("deepspeed") is not None,
            cpu_precisions=tuple(cpu_precisions),
            gpu_memory_bytes=gpu_memory_bytes,
        )


def read_driver_version() -> str | None:
    """Return the version of the loaded NVIDIA kernel module, or None if there is none."""
    if not _DRIVER_VERSION_FILE.exists():
        return None
    match = re.search(r"\b\d{3}\.\d+(\.\d+)?", _DRIVER_VERSION_FILE.read_text())
    return match[0] if match else None


def has_visible_gpu() -> bool:
    """Whether this process has an NVIDIA device that it was not told to ignore."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def read_memory_bytes() -> int:
    """Return this machine's memory, or its container's limit if that is lower."""
    byte_count = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CGROUP_MEMORY_LIMIT.read_text().strip() if _CGROUP_MEMORY_LIMIT.exists() else "max"
    return byte_count if limit == "max" else min(byte_count, int(limit))
