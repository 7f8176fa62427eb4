"""Give a batch's tokens to a network's forward pass: as they are, or padded to a static shape.

Shapes: T packed tokens, K values of a token, such as its id and its segment.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from dinex.models.ops.packing import Packing, StaticPacking, copy_to_device

# Indexed by value, sequence and token. An encoder reads one of these, and T5 two.
TokenValues = Sequence[Sequence[Sequence[int]]]


class PackedInput(NamedTuple):
    values_KT: Tensor
    packing: Packing


# Takes a `PackedInput` for each `TokenValues`. Each result has a row for each token of the last.
ForwardPass = Callable[..., Sequence[Tensor]]
PassRunner = Callable[[ForwardPass, Sequence[TokenValues], torch.device], Sequence[Tensor]]


def run_eagerly(
    forward: ForwardPass, inputs: Sequence[TokenValues], device: torch.device
) -> Sequence[Tensor]:
    """The `PassRunner` that pads nothing."""
    packed_inputs = (
        PackedInput(
            torch.tensor([list(chain(*sequences)) for sequences in values], device=device),
            Packing(list(map(len, values[0])), device),
        )
        for values in inputs
    )
    return forward(*packed_inputs)


class StaticShape(NamedTuple):
    """The sizes of a `TokenValues`, rounded up so that a training run meets few of them."""

    value_count: int
    token_count: int
    sequence_count: int
    max_length: int

    @classmethod
    def from_values(cls, values: TokenValues) -> StaticShape:
        lengths = list(map(len, values[0]))
        return cls(
            len(values),
            round_up_size(sum(lengths), 256),
            round_up_size(len(lengths), 8),
            round_up_size(max(lengths), 64),
        )

    def create_buffer(self, values: TokenValues, device: torch.device) -> Tensor:
        """Return the lengths and then each value in one vector, all padded with zeros."""
        parts = [list(map(len, values[0])), *(list(chain(*sequences)) for sequences in values)]
        sizes = [self.sequence_count, *[self.token_count] * self.value_count]
        padded = (part + [0] * (size - len(part)) for part, size in zip(parts, sizes, strict=True))
        return copy_to_device(list(chain(*padded)), device)

    def unpack_buffer(self, buffer: Tensor) -> PackedInput:
        lengths_B, values = buffer.tensor_split([self.sequence_count])
        packing = StaticPacking(lengths_B, self.token_count, self.max_length)
        return PackedInput(values.view(self.value_count, self.token_count), packing)


def round_up_size(size: int, min_step: int) -> int:
    """Round up to a multiple of `min_step`, with at most two results for each power of two."""
    step = max(min_step, (1 << size.bit_length()) // 4)
    return -(-size // step) * step
