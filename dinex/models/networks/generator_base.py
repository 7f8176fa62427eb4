"""What the trainable generators share: their examples, LoRA adapters and export."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from dinex.models.ops.passes import PassRunner, run_eagerly


@dataclass(frozen=True, slots=True)
class GeneratorExample:
    """The token ids of a prompt, `source`, and of its explanation, `target`."""

    source: list[int]
    target: list[int]

    @property
    def token_count(self) -> int:
        return len(self.source) + len(self.target)

    @property
    def target_count(self) -> int:
        return len(self.target)


class GeneratorBase(nn.Module, ABC):
    """Wraps the transformers model `network`."""

    supports_packing = True

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network: Any = network
        self.run_pass: PassRunner = run_eagerly
        self._merge_adapters: Any = None

    @abstractmethod
    def checkpoint_activations(self) -> None:
        """Enable activation checkpointing in every block."""

    def add_adapters(self, rank: int, alpha: float) -> None:
        """Freeze the network, and add LoRA to each linear layer except the output layer."""
        import peft

        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear")  # type: ignore[arg-type]
        # peft modifies the network itself. Its wrapper is kept out of this module's children.
        self._merge_adapters = peft.get_peft_model(self.network, config).merge_and_unload
        # A reentrant checkpoint whose input needs no gradient would compute none for its adapters.
        self.network.enable_input_require_grads()

    def get_new_parameters(self) -> list[nn.Parameter]:
        """Return the adapters' parameters, which have a separate learning rate."""
        if not self._merge_adapters:
            return []
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def save_weights(self, directory: Path) -> None:
        """Write a transformers checkpoint to `directory`, after merging any adapters into it."""
        if self._merge_adapters:
            self._merge_adapters()
            self._merge_adapters = None
        self.network.save_pretrained(directory)
