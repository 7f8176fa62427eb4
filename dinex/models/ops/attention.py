"""Attention over packed sequences.

Shapes: T packed tokens, B sequences, L query length, M key length, H heads, D head dimension.
"""

import torch
from torch import Tensor
from torch.nn import functional

from dinex.models.ops.dropout import apply_dropout
from dinex.models.ops.packing import Packing

# In CPU training, this many padded attention scores cost as much as one more bucket's calls.
_MAX_PADDED_SCORES = 8000


def compute_packed_attention(
    query_THD: Tensor,
    key_THD: Tensor,
    value_THD: Tensor,
    query_packing: Packing,
    key_packing: Packing,
    bias_1HLM: Tensor | None = None,
    *,
    scale: float,
    dropout_probability: float,
) -> Tensor:
    """Let sequence b of `query_packing` attend to sequence b of `key_packing`.

    The scores are multiplied by `scale`, and `bias_1HLM` is added. On a CPU the sequences are
    bucketed by length, with little padding in training and none in inference.
    """
    options = (bias_1HLM, scale, dropout_probability)
    if not (query_THD.is_cpu and key_packing.is_contiguous):
        return _compute_padded_attention(
            query_THD, key_THD, value_THD, query_packing, key_packing, *options
        )
    # Activation checkpointing runs its first pass without gradients, and must draw the same masks.
    is_training = dropout_probability != 0 or torch.is_grad_enabled()
    max_padding = _MAX_PADDED_SCORES if is_training else 0
    query_buckets, key_buckets = query_packing.split_buckets(key_packing, max_padding)
    bucket_inputs = zip(
        _split_by_bucket(query_THD, query_buckets),
        _split_by_bucket(key_THD, key_buckets),
        _split_by_bucket(value_THD, key_buckets),
        query_buckets,
        key_buckets,
        strict=True,
    )
    return torch.cat([_compute_padded_attention(*inputs, *options) for inputs in bucket_inputs])


def _split_by_bucket(states_THD: Tensor, buckets: list[Packing]) -> tuple[Tensor, ...]:
    return states_THD.split_with_sizes([len(bucket.positions_T) for bucket in buckets])


def _compute_padded_attention(
    query_THD: Tensor,
    key_THD: Tensor,
    value_THD: Tensor,
    query_packing: Packing,
    key_packing: Packing,
    bias_1HLM: Tensor | None,
    scale: float,
    dropout_probability: float,
) -> Tensor:
    query_BHLD = query_packing.to_padded(query_THD).transpose(1, 2)
    key_BHMD, value_BHMD = (
        key_packing.to_padded(states_THD).transpose(1, 2) for states_THD in (key_THD, value_THD)
    )
    bias_BHLM = key_packing.key_bias
    if bias_1HLM is not None:
        bias_BHLM = (
            bias_BHLM + bias_1HLM[:, :, : query_packing.max_length, : key_packing.max_length]
        )
    if dropout_probability and query_THD.is_cpu:
        # The fused CPU kernel has no dropout, and torch's fallback draws its mask slowly.
        scores_BHLM = torch.add(bias_BHLM, query_BHLD @ key_BHMD.transpose(2, 3), alpha=scale)
        output_BHLD = (
            apply_dropout(scores_BHLM.softmax(-1).to(value_BHMD.dtype), dropout_probability)
            @ value_BHMD
        )
    else:
        output_BHLD = functional.scaled_dot_product_attention(
            query_BHLD,
            key_BHMD,
            value_BHMD,
            bias_BHLM.to(query_BHLD.dtype),
            dropout_probability,
            scale=scale,
        )
    return query_packing.to_packed(output_BHLD.transpose(1, 2))
