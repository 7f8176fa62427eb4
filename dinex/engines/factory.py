"""Create the engine that a configuration names."""

import json
from pathlib import Path

from dinex.engines.base import Engine
from dinex.engines.config import EngineConfig, delegate_unsupported_model
from dinex.models.config import WeightLayout


def create_engine(
    model_directory: Path,
    config: EngineConfig,
    device: str,
    gpu_count: int = 1,
    weight_layout: WeightLayout = WeightLayout.ANY,
) -> Engine:
    """Load the model in `model_directory` on `device`, with the engine that `config` selects.

    Only vLLM uses a `gpu_count` above 1, for tensor parallelism. Another engine replaces `packed`
    for a model type that it does not implement. Only `packed` uses `weight_layout`.
    """
    model_type = json.loads((model_directory / "config.json").read_bytes()).get("model_type")
    config = delegate_unsupported_model(config.resolve_defaults(device), model_type)
    precision = config.precision
    if config.name == "packed":
        from dinex.engines.packed.engine import PackedEngine

        return PackedEngine(model_directory, precision, weight_layout)
    if config.name == "ctranslate2":
        from dinex.engines.ctranslate2_engine import CTranslate2Engine

        return CTranslate2Engine(model_directory, precision)
    if config.name == "vllm":
        from dinex.engines.vllm_engine import VllmEngine

        return VllmEngine(model_directory, precision, device, gpu_count)
    if config.name == "static":
        from dinex.engines.static_engine import StaticEngine

        return StaticEngine(model_directory, precision, device)
    from dinex.engines.transformers_engine import TransformersEngine

    return TransformersEngine(model_directory, precision, device)
