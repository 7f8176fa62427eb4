"""Concatenate sequences into one packed tensor, so that linear layers process no padding.

Only attention needs a padded batch, and the sequences are padded only for it.

Shapes: T packed tokens, B sequences, L padded length, D hidden size.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

LengthBuckets = tuple[list["Packing"], list["Packing"]]


class Packing:
    """The `lengths` and offsets of sequences in a packed tensor on `device`.

    By default the sequences are contiguous. With explicit `starts`, they may overlap or repeat.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, starts: Sequence[int] | None = None
    ) -> None:
        self.lengths_B = torch.tensor(lengths)
        self.max_length = max(lengths)
        ends_B = self.lengths_B.cumsum(0)
        starts_B = ends_B - self.lengths_B if starts is None else torch.tensor(starts)
        positions_L = torch.arange(self.max_length)
        attention_mask_BL = positions_L < self.lengths_B[:, None]
        self.attention_mask_BL = attention_mask_BL.to(device)
        self.positions_T = positions_L.expand_as(attention_mask_BL)[attention_mask_BL].to(device)
        self._padded_indices = (
            ((starts_B[:, None] + positions_L) * attention_mask_BL).flatten().to(device)
        )
        self._packed_indices = attention_mask_BL.flatten().nonzero().squeeze(1).to(device)
        self.key_bias = torch.where(self.attention_mask_BL, 0.0, -torch.inf)[:, None, None, :]
        """The additive attention mask that excludes padding."""
        self.is_contiguous = starts is None
        self._is_unpadded = self.is_contiguous and min(lengths) == self.max_length
        self._lengths = tuple(lengths)
        self._bucket_cache: dict[object, LengthBuckets] = {}

    def to_padded(self, packed: Tensor) -> Tensor:
        """Convert (T, ...) to (B, L, ...). Padding positions repeat the first packed token."""
        is_reshape_only = self._is_unpadded and len(packed) == len(self._padded_indices)
        tokens = packed if is_reshape_only else packed.index_select(0, self._padded_indices)
        return torch.unflatten(tokens, 0, (-1, self.max_length))

    def to_packed(self, padded_batch: Tensor) -> Tensor:
        """Convert (B, L, ...) to (T, ...), dropping the padding."""
        tokens = padded_batch.flatten(0, 1)
        return tokens if self._is_unpadded else tokens.index_select(0, self._packed_indices)

    def split_buckets(self, key_packing: Packing, max_padding: int) -> LengthBuckets:
        """Split this packing and `key_packing` into aligned buckets of consecutive sequences.

        Each bucket's attention matrices contain at most `max_padding` padded scores.
        """
        # Cached, since every layer needs the same buckets.
        cache_key = (key_packing._lengths, max_padding)
        if cache_key not in self._bucket_cache:
            bounds = list(
                itertools.pairwise(
                    _iter_bucket_boundaries(self._lengths, key_packing._lengths, max_padding)
                )
            )
            query_buckets = self._create_buckets(bounds)
            self._bucket_cache[cache_key] = (
                query_buckets,
                query_buckets if key_packing is self else key_packing._create_buckets(bounds),
            )
        return self._bucket_cache[cache_key]

    def _create_buckets(self, bounds: Sequence[tuple[int, int]]) -> list[Packing]:
        return [
            Packing(self._lengths[start:end], self.attention_mask_BL.device)
            for start, end in bounds
        ]


class StaticPacking(Packing):
    """A packing of `token_count` tokens that ends in padding. Unused sequences have length 0.

    No shape depends on the values of `lengths_B`, and the host reads none, as a CUDA graph needs.
    """

    def __init__(self, lengths_B: Tensor, token_count: int, max_length: int) -> None:
        self.lengths_B, self.max_length = lengths_B, max_length
        self.is_contiguous = self._is_unpadded = False
        positions_L = torch.arange(max_length, device=lengths_B.device)
        indices_T = torch.arange(token_count, device=lengths_B.device)
        ends_B = lengths_B.cumsum(0)
        starts_B, is_real_T = ends_B - lengths_B, indices_T < ends_B[-1]
        rows_T = torch.searchsorted(ends_B, indices_T, right=True) * is_real_T
        self.attention_mask_BL = positions_L < lengths_B[:, None]
        self.positions_T = (indices_T - starts_B[rows_T]) * is_real_T
        # Padding repeats many tokens, since additions to one token's gradient would be serialized.
        self._padded_indices = (starts_B[:, None] + positions_L).flatten() % token_count
        self._packed_indices = rows_T * max_length + self.positions_T
        # A softmax over no key would be NaN.
        is_key_BL = self.attention_mask_BL | (positions_L == 0)
        self.key_bias = torch.where(is_key_BL, 0.0, -torch.inf)[:, None, None, :]
        boundaries = functional.pad(functional.pad(ends_B, (1, 0)), (0, 1), value=token_count)
        self.boundaries = boundaries.int()
        """The cumulative lengths for variable-length attention. The padding is a last sequence."""


def copy_to_device(values: Sequence[object], device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, without waiting for a GPU's queued work."""
    return torch.tensor(values, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def _iter_bucket_boundaries(
    query_lengths: Sequence[int], key_lengths: Sequence[int], max_padding: int
) -> Iterator[int]:
    yield (start := 0)
    max_query_length = max_key_length = score_count = 0
    for index, (query_length, key_length) in enumerate(
        zip(query_lengths, key_lengths, strict=True)
    ):
        max_query_length = max(max_query_length, query_length)
        max_key_length = max(max_key_length, key_length)
        score_count = score_count + query_length * key_length
        if (index + 1 - start) * max_query_length * max_key_length - score_count > max_padding:
            yield (start := index)
            max_query_length = query_length
            max_key_length = key_length
            score_count = query_length * key_length
    yield len(query_lengths)


def compute_span_means(states_TD: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
    """Return the mean of `states_TD` over each (start, end) in `spans`."""
    starts, ends = copy_to_device(spans, states_TD.device).T[:, :, None]
    positions_T = torch.arange(len(states_TD), device=states_TD.device)
    pooling_weights: Tensor = ((positions_T >= starts) & (positions_T < ends)) / (ends - starts)
    return pooling_weights.to(states_TD.dtype) @ states_TD
