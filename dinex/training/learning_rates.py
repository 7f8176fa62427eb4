"""Choose an encoder's default learning rate from its size. This imports no transformers."""

import dataclasses
import json

from dinex.errors import InputError
from dinex.models.sources import ModelSource
from dinex.training.config import TrainingConfig

_BASE_HIDDEN_SIZE, _LARGE_HIDDEN_SIZE = 768, 1024
# The name differs between model families.
_HIDDEN_SIZE_KEYS = ("hidden_size", "dim", "d_model", "emb_dim")


def resolve_learning_rate(
    config: TrainingConfig, source: ModelSource, *, small_rate: float, base_rate: float
) -> TrainingConfig:
    """Return `config` with a learning rate that suits the encoder `source`, unless it has one.

    `small_rate` applies below a hidden size of 768, and `base_rate` below 1,024. Larger encoders
    diverge at such rates, and get 1e-5.
    """
    if config.learning_rate is not None:
        return config
    hidden_size = _read_hidden_size(source)
    if hidden_size >= _LARGE_HIDDEN_SIZE:
        learning_rate = 1e-5
    elif hidden_size >= _BASE_HIDDEN_SIZE:
        learning_rate = base_rate
    else:
        learning_rate = small_rate
    return dataclasses.replace(config, learning_rate=learning_rate)


def resolve_predictor_rate(config: TrainingConfig, source: ModelSource) -> TrainingConfig:
    """Apply `resolve_learning_rate` with the defaults of a predictor or simulator."""
    return resolve_learning_rate(config, source, small_rate=1e-4, base_rate=2e-5)


def resolve_layers_rate(config: TrainingConfig, source: ModelSource) -> TrainingConfig:
    """Apply `resolve_learning_rate` with the defaults of a layer-attention model."""
    return resolve_learning_rate(config, source, small_rate=4e-5, base_rate=4e-5)


def _read_hidden_size(source: ModelSource) -> int:
    try:
        config = json.loads((source.config_directory / "config.json").read_bytes())
        return next(int(config[key]) for key in _HIDDEN_SIZE_KEYS if key in config)
    except (OSError, ValueError, TypeError, StopIteration) as error:
        raise InputError(
            f"{source.name} is not a text encoder, such as BERT or RoBERTa: "
            "it needs a config.json with a hidden_size"
        ) from error
