"""Training hyperparameters."""

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from dinex.hardware import Hardware


@dataclass(frozen=True)
class TrainingConfig:
    """AdamW's hyperparameters and schedule.

    `new_layers_learning_rate` applies to adapters, and to the layers outside a pretrained encoder.
    `warmup` is a fraction of all steps.
    """

    epochs: int = field(default=3, metadata={"ge": 1})
    batch_size: int = field(default=16, metadata={"ge": 1})
    """The global batch size: rows per optimizer step, over all workers."""
    learning_rate: float | None = field(default=1e-4, metadata={"gt": 0})
    """None selects a rate by the encoder's size, and must be resolved before training."""
    new_layers_learning_rate: float = field(default=1e-3, metadata={"gt": 0})
    weight_decay: float = field(default=0.01, metadata={"ge": 0})
    warmup: float = field(default=0.1, metadata={"ge": 0, "lt": 1})
    max_gradient_norm: float = field(default=1.0, metadata={"gt": 0})
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """fp16 is not offered: T5 overflows in it."""

    @property
    def peak_learning_rate(self) -> float:
        """`learning_rate`, once it is resolved."""
        assert self.learning_rate is not None
        return self.learning_rate

    def resolve_defaults(self, hardware: Hardware) -> TrainingConfig:
        """Return a copy in which the precision "auto" is bf16 if that is fast on `hardware`."""
        if self.precision != "auto":
            return self
        return dataclasses.replace(self, precision="bf16" if hardware.has_fast_bf16 else "fp32")


@dataclass(frozen=True)
class LoraConfig:
    """LoRA adapters of `rank` on every linear layer. A `rank` of None trains all weights."""

    rank: int | None = field(default=None, metadata={"ge": 1})
    alpha: float | None = field(default=None, metadata={"gt": 0})
    """An adapter's output is scaled by alpha / rank. The default is `rank`."""


@dataclass(frozen=True)
class PerturbationConfig:
    """The initial `probability` of masking an explanation token, and its `decay` per epoch."""

    probability: float = field(default=0.1, metadata={"ge": 0, "le": 1})
    decay: float = field(default=0.5, metadata={"ge": 0})

    def get_probability(self, epoch: int) -> float:
        """Return the masking probability in the 0-based `epoch`."""
        return self.probability / (1 + self.decay * epoch)
