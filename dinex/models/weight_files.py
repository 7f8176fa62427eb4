"""Recognize the weight files that DINEX saves. This imports neither torch nor transformers."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

WEIGHTS_FILE = "model.safetensors"
# The encoder's tensors have this name prefix in a saved predictor, layer model or scorer.
ENCODER_PREFIX = "encoder.network."


def has_prefixed_encoder(directory: Path) -> bool:
    """Whether `directory` holds a predictor, layer model or scorer that DINEX saved."""
    try:
        with safe_open(directory / WEIGHTS_FILE, "numpy") as weights:
            tensor_names: list[str] = weights.keys()
    except OSError, SafetensorError:
        # The loader reports missing and corrupt weights.
        return False
    return any(name.startswith(ENCODER_PREFIX) for name in tensor_names)
