"""The attention keys and values of the rows that are still being decoded.

Shapes: N layers, B batch, H heads, M cached positions, D head dimension.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

_MIN_CAPACITY_GROWTH = 32

LayerFunction = Callable[[int, Tensor], Tensor]
"""Its first argument is a layer index."""
RowMoves = Sequence[tuple[int, int]]
"""(target, source) batch indices. The last rows replace finished ones, which minimizes copies."""


class DecodeState(Protocol):
    """The decoding state of one batch."""

    def prefill_batch(self) -> Tensor:
        """Return each row's logits for its first new token."""

    def decode_token(self, ids_B: Tensor) -> Tensor:
        """Append the token `ids_B` to each row, and return the logits for the next token."""

    def compact_batch(self, moves: RowMoves, row_count: int) -> None:
        """Apply `moves`, and keep the first `row_count` rows."""


DecodeStateFactory = Callable[[Sequence[list[int]]], DecodeState]
"""Creates the state from a batch's prompts, excluding their shared prefix."""


class KVCache:
    """Keys and values of shape NBHMD, which start as zeros for `position_count` positions."""

    def __init__(
        self,
        layer_count: int,
        row_count: int,
        head_count: int,
        position_count: int,
        head_dim: int,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._buffers = _allocate_buffers(
            (layer_count, row_count, head_count), position_count, head_dim, dtype
        )
        self.length = position_count

    def __getitem__(self, layer: int) -> list[Tensor]:
        """Return views of the keys and the values of `layer`, each of shape BHMD."""
        return [buffer[layer, :, :, : self.length] for buffer in self._buffers]

    def append_position(self) -> None:
        """Increase `length` by one, and reallocate the buffers if they are full."""
        *shape, capacity, head_dim = self._buffers[0].shape
        if self.length == capacity:
            new_capacity = capacity + max(_MIN_CAPACITY_GROWTH, capacity // 2)
            new_buffers = _allocate_buffers(shape, new_capacity, head_dim, self._buffers[0].dtype)
            for new_buffer, old_buffer in zip(new_buffers, self._buffers, strict=True):
                new_buffer[:, :, :, :capacity] = old_buffer
            self._buffers = new_buffers
        self.length += 1

    def compact_batch(self, moves: RowMoves, row_count: int) -> None:
        """Apply `moves`, and keep the first `row_count` rows."""
        for buffer in self._buffers:
            for target, source in moves:
                buffer[:, target] = buffer[:, source]
        self._buffers = [buffer[:, :row_count] for buffer in self._buffers]

    def create_attention_function(self, bias_BH1M: Tensor) -> LayerFunction:
        """Return a function from a layer index and one query per row and head to attention output.

        `bias_BH1M` is added to the scores. The function is valid until the cache changes shape.
        """
        multiply_keys, multiply_values = self.create_matmuls()

        def compute_attention(layer: int, query: Tensor) -> Tensor:
            weights = (multiply_keys(layer, query)[:, :, None] + bias_BH1M).softmax(-1)
            return multiply_values(layer, weights).flatten(1)

        return compute_attention

    def create_matmuls(self, group_size: int = 1) -> tuple[LayerFunction, LayerFunction]:
        """Return functions from queries to scores BHM, and from attention weights to outputs BHD.

        `group_size` query heads share each cached head. Both are valid until the cache changes
        shape.
        """
        keys, values = self._buffers
        _, row_count, head_count, capacity, head_dim = keys.shape
        matrix_indices = torch.arange(row_count * head_count).repeat_interleave(group_size)
        sum_keys = _create_weighted_sum(matrix_indices, head_dim, head_dim)
        sum_values = _create_weighted_sum(matrix_indices, capacity, self.length)

        def multiply_keys(layer: int, query: Tensor) -> Tensor:
            return sum_keys(keys[layer].mT, query).view(row_count, -1, capacity)[..., : self.length]

        def multiply_values(layer: int, weights: Tensor) -> Tensor:
            return sum_values(values[layer], weights).view(row_count, -1, head_dim).float()

        return multiply_keys, multiply_values


def _allocate_buffers(
    shape: Sequence[int], position_count: int, head_dim: int, dtype: torch.dtype
) -> list[Tensor]:
    """Allocate keys and values. Keys are transposed, so both matmuls sum contiguous rows."""
    keys = torch.zeros(*shape, head_dim, position_count, dtype=dtype).mT
    return [keys, torch.zeros(*shape, position_count, head_dim, dtype=dtype)]


def _create_weighted_sum(
    matrix_indices: Tensor, matrix_length: int, used_length: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function that multiplies a vector by the first `used_length` rows of each indexed
    matrix.

    `embedding_bag` runs at memory bandwidth, several times faster than `bmm`. It also sums
    sequentially, so padding cannot change the last bit of a result.
    """
    indices = (matrix_indices[:, None] * matrix_length + torch.arange(used_length)).flatten()
    offsets = torch.arange(len(matrix_indices)) * used_length
    return lambda matrices, weights: functional.embedding_bag(
        indices,
        matrices.flatten(0, 2),
        offsets,
        mode="sum",
        per_sample_weights=weights.flatten().to(matrices),
    )


def compact_rows(tensor: Tensor, moves: RowMoves, row_count: int) -> Tensor:
    """Apply `moves` to the first dimension of `tensor` in place, and return `row_count` rows."""
    for target, source in moves:
        tensor[target] = tensor[source]
    return tensor[:row_count]
