"""Select the engine and the precision that run a model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from dinex.engines.endpoint_config import EndpointConfig
from dinex.engines.reasoning import MAX_REASONING_TOKENS
from dinex.errors import InputError, RunError
from dinex.hardware import Hardware
from dinex.models.sources import ModelSource

# The default language models. docs/results.md has the measurements behind the first two.
GENERATOR_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VLLM_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
# Its weights, and room for the KV cache and the meaning check.
_VLLM_MODEL_BYTES = {"bf16": 14e9, "fp32": 23e9}

_SUPPORTED_PRECISIONS = {
    "packed": ("fp32", "bf16", "int8"),
    "ctranslate2": ("fp32", "int8"),
    "transformers": ("fp32", "bf16"),
    "static": ("fp32", "bf16"),
    "vllm": ("fp32", "bf16"),
}


@dataclass(frozen=True)
class EngineConfig:
    """The engine and the precision of a local model."""

    name: Literal["auto", "packed", "ctranslate2", "transformers", "static", "vllm"] = "auto"
    precision: Literal["fp32", "bf16", "int8"] = "fp32"
    """Only fp32 reproduces the output of the reference engine, transformers."""

    @classmethod
    def from_names(cls, name: Any, precision: Any) -> EngineConfig:
        """Create a config from a `name` and a `precision` that no job file has validated."""
        if name not in ("auto", *_SUPPORTED_PRECISIONS):
            raise InputError(
                f"unknown engine {name!r}; choose from auto, {', '.join(_SUPPORTED_PRECISIONS)}"
            )
        return cls(name, precision)

    def resolve_defaults(self, device: str) -> EngineConfig:
        """Replace `auto` by the default engine for `device`, and validate the precision."""
        name, precision = self.name, self.precision
        if name == "auto" and device == "cpu":
            name = "packed"
        elif name == "auto":
            name = "transformers"
            # int8 runs only on a CPU. In bf16, a row's text would depend on its batch.
            if precision == "int8":
                precision = "fp32"
        if precision not in _SUPPORTED_PRECISIONS[name]:
            raise InputError(
                f"the engine {name} runs in {' or '.join(_SUPPORTED_PRECISIONS[name])}, "
                f"not in {precision}"
            )
        return EngineConfig(name, precision)

    def resolve_effective(self, hardware: Hardware, model_type: str | None = "t5") -> EngineConfig:
        """Return the effective engine and precision, which an artifact key must include.

        `hardware` describes the workers, and `model_type` is from the model's config.json.
        """
        config = delegate_unsupported_model(self.resolve_defaults(hardware.device), model_type)
        if config.name == "packed" and config.precision not in hardware.cpu_precisions:
            return EngineConfig("packed", "fp32")
        return config


@dataclass(frozen=True)
class LanguageModelEngineConfig:
    """Like `EngineConfig`, but the engine can be remote and the precision can be `auto`."""

    name: Literal["auto", "packed", "ctranslate2", "transformers", "static", "vllm", "openai"] = (
        "auto"
    )
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"


@dataclass(frozen=True)
class LanguageModelConfig:
    """The keys that SVG, a study's judge and a study's reader have in common."""

    model: str | None = None
    """A hub name or a directory, or the name that the endpoint serves."""
    engine: LanguageModelEngineConfig = LanguageModelEngineConfig()
    endpoint: EndpointConfig = EndpointConfig()
    max_reasoning_tokens: int = field(default=MAX_REASONING_TOKENS, metadata={"ge": 0})
    """Added to the token limit when retrying a prompt whose limit was spent on reasoning."""

    @property
    def is_remote(self) -> bool:
        return self.engine.name == "openai" or bool(self.endpoint.url)


def resolve_engine_config[Config: LanguageModelConfig](
    config: Config, hardware: Hardware, section: str, resolve_model: Callable[[str], ModelSource]
) -> Config:
    """Return `config` with its default model and its effective engine and precision.

    `hardware` describes the workers. `section` is the dotted key of `config`, for error messages.
    `resolve_model` looks up a local model by name.
    """
    name, precision = config.engine.name, config.engine.precision
    if config.is_remote:
        if name not in ("auto", "openai"):
            raise InputError(f"{section}.endpoint.url is for the engine openai, not {name}")
        if not config.endpoint.url or not config.model:
            raise InputError(
                f"an endpoint needs both {section}.endpoint.url and, in {section}.model, "
                "the name that it serves"
            )
        return dataclasses.replace(config, engine=LanguageModelEngineConfig("openai"))
    is_encoder_decoder = bool(config.model and resolve_model(config.model).is_encoder_decoder)
    has_gpu = hardware.device == "cuda"
    supports_vllm = has_gpu and hardware.has_vllm and not is_encoder_decoder
    if name == "auto" and supports_vllm and precision != "int8":
        name = "vllm"
    if name == "vllm" and is_encoder_decoder:
        raise InputError(f"{section}.engine.name: vLLM needs a chat model, not {config.model}")
    is_vllm_on_gpu = name == "vllm" and has_gpu
    if precision == "auto":
        precision = "bf16" if is_vllm_on_gpu and hardware.has_fast_bf16 else "fp32"
    engine = EngineConfig.from_names(name, precision).resolve_defaults(hardware.device)
    # A GPU without bf16, such as a T4, runs fp32, in which VLLM_MODEL alone fills 16 GB.
    has_memory = not 0 < hardware.gpu_memory_bytes < _VLLM_MODEL_BYTES.get(precision, 0)
    gpu_model = VLLM_MODEL if has_memory else CPU_MODEL
    model = config.model or (gpu_model if is_vllm_on_gpu else CPU_MODEL)
    engine = engine.resolve_effective(hardware, resolve_model(model).model_type)
    effective_engine = LanguageModelEngineConfig(engine.name, engine.precision)
    return dataclasses.replace(config, model=model, engine=effective_engine)


def check_precision(config: EngineConfig) -> None:
    """Raise RunError if this worker's CPU does not support the effective `config` of its key."""
    precision = config.precision
    if (
        config.name == "packed"
        and precision not in Hardware.detect_local(use_gpu=False).cpu_precisions
    ):
        raise RunError(
            f"a worker's CPU has no {precision} instructions, unlike the node that the job was "
            "planned on; use nodes of one type, or the precision fp32"
        )


def resolve_generator_engine(
    name: Any, precision: Any, saved_precision: str, model_type: str | None, hardware: Hardware
) -> EngineConfig:
    """Return the effective engine of a local generator of `model_type`, on `hardware`.

    A `precision` of None selects `saved_precision`. A chat model's is adapted to the engine: int8
    applies only on `packed`, and a GPU uses bf16 if it can.
    """
    if model_type == "t5":
        if name == "vllm":
            raise InputError("vLLM does not run T5 generators; use the engine 'auto'")
        if name == "static":
            saved_precision = "bf16" if hardware.has_fast_bf16 else "fp32"
        config = EngineConfig.from_names(name, precision or saved_precision)
        return config.resolve_effective(hardware)
    if name == "static":
        raise InputError("the engine static runs only T5 models; use the engine auto")
    has_gpu = hardware.device == "cuda"
    if name == "auto" and has_gpu and hardware.has_vllm and precision != "int8":
        name = "vllm"
    if name == "vllm" and not hardware.has_vllm:
        raise InputError('the engine vllm is not installed: pip install ".[vllm]"')
    if precision is None:
        default = EngineConfig.from_names(name, "fp32").resolve_effective(hardware, model_type)
        if default.name == "packed":
            precision = saved_precision
        elif default.name != "ctranslate2" and has_gpu and hardware.has_fast_bf16:
            precision = "fp32" if saved_precision == "fp32" else "bf16"
        else:
            precision = "fp32"
    return EngineConfig.from_names(name, precision).resolve_effective(hardware, model_type)


def delegate_unsupported_model(config: EngineConfig, model_type: str | None) -> EngineConfig:
    """Replace the engine `packed` by another one if it does not implement `model_type`."""
    precision = config.precision
    if config.name != "packed" or model_type in ("t5", "llama"):
        return config
    return EngineConfig("transformers" if precision == "bf16" else "ctranslate2", precision)
