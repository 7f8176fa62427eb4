"""Estimate each stage's workers and memory, for dry runs. Memory is a rough upper bound."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dinex.hardware import Hardware
from dinex.models.sources import ModelSource
from dinex.runtime.resources import ResourcesConfig
from dinex.training.context import MemoryConfig

_PROCESS_BYTES = 1e9
# Activations that a layer saves for its backward pass, in multiples of hidden_size per token.
_ACTIVATIONS_PER_LAYER = 30
_WEIGHT_BYTES = {"fp32": 4, "bf16": 2, "int8": 1}


@dataclass(frozen=True)
class ModelDimensions:
    """The sizes of a transformer that determine its memory use."""

    parameter_count: int
    layer_count: int
    hidden_size: int
    vocabulary_size: int = 0

    @classmethod
    @functools.cache
    def from_source(cls, source: ModelSource) -> ModelDimensions:
        """Read the dimensions from the config of `source`, without loading its weights."""
        import torch
        from transformers import AutoConfig, AutoModel

        config: Any = AutoConfig.from_pretrained(source.config_directory, trust_remote_code=False)
        with torch.device("meta"):
            network = AutoModel.from_config(config)  # type: ignore[no-untyped-call]
        parameter_count = network.num_parameters()
        # The base model lacks a generator's output layer, which may be untied.
        if config.is_encoder_decoder:
            parameter_count += config.vocab_size * config.hidden_size
        return cls(parameter_count, config.num_hidden_layers, config.hidden_size, config.vocab_size)


def estimate_training_bytes(
    dimensions: ModelDimensions,
    memory: MemoryConfig,
    worker_count: int,
    *,
    frozen: bool = False,
    has_adapters: bool = False,
) -> float:
    """Return the memory of each of `worker_count` workers, on its GPU if it has one.

    A `frozen` model has no gradients, optimizer state or saved activations. The state of
    adapters is negligible.
    """
    weight_bytes = 4 * dimensions.parameter_count
    if frozen:
        return _PROCESS_BYTES + weight_bytes
    local_weight_bytes = weight_bytes / worker_count if memory.zero == 3 else weight_bytes
    if has_adapters:
        optimizer_bytes = 0.0
    elif not memory.zero:
        optimizer_bytes = 3.0 * weight_bytes
    else:
        # One partition of the gradients, of AdamW's two moments, and of the master weights.
        optimizer_bytes = 0.0 if memory.offload_optimizer else 4 * weight_bytes / worker_count
    activation_count = dimensions.layer_count * _ACTIVATIONS_PER_LAYER
    if memory.activation_checkpointing:
        activation_count = dimensions.layer_count + _ACTIVATIONS_PER_LAYER
    activation_bytes = 4 * memory.micro_batch_tokens * dimensions.hidden_size * activation_count
    return _PROCESS_BYTES + local_weight_bytes + optimizer_bytes + activation_bytes


def describe_training_resources(
    source: ModelSource,
    resources: ResourcesConfig,
    hardware: Hardware,
    *,
    frozen: bool,
    has_adapters: bool = False,
) -> str:
    """Describe the workers that train `source`. A `frozen` model's weights are not updated."""
    worker_count, memory = resources.workers or 1, resources.resolve_memory_config(hardware)
    byte_count = estimate_training_bytes(
        ModelDimensions.from_source(source),
        memory,
        worker_count,
        frozen=frozen,
        has_adapters=has_adapters,
    )
    zero_suffix = f", ZeRO-{memory.zero}" if memory.zero else ""
    workers = _format_workers(worker_count, hardware.device == "cuda")
    return f"{workers}{zero_suffix}; {_format_worker_memory(byte_count)}"


def describe_inference_resources(
    models: Sequence[tuple[ModelSource, str]],
    resources: ResourcesConfig,
    gpu_count: int,
    worker_count: int | None = None,
) -> str:
    """Describe workers that each have `gpu_count` GPUs and load `models`, as (source, precision).

    `worker_count` applies unless `resources.workers` is set. The estimate excludes the KV cache,
    with which vLLM fills its GPUs.
    """
    weight_bytes = sum(
        ModelDimensions.from_source(model).parameter_count * _WEIGHT_BYTES.get(precision, 4)
        for model, precision in models
    )
    byte_count = 1.2 * weight_bytes + _PROCESS_BYTES * (1 if models else 0.3)
    workers = _format_workers(resources.workers or worker_count, gpu_count)
    return f"{workers}; {_format_worker_memory(byte_count)}"


def _format_workers(worker_count: int | None, gpu_count: int) -> str:
    if not worker_count:
        workers = "as many workers as fit"
    elif worker_count == 1:
        workers = "1 worker"
    else:
        workers = f"{worker_count} workers"
    if not gpu_count:
        return f"{workers}, on CPUs"
    unit = "GPUs" if gpu_count > 1 else "GPU"
    return f"{workers}, {gpu_count:d} {unit} each"


def _format_worker_memory(byte_count: float) -> str:
    return f"about {byte_count / 1e9:.1f} GB each"
