"""Aggregate attention between subword tokens into attention between words.

Shapes: N layers, T tokens of the sequence, W words of a field.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dinex.inference.schema import AttentionByField, WordAttention
from dinex.models.preprocessing.tokenizer import Tokenizer

_DECIMALS = 6


def compute_word_attention(
    attention_NTT: Tensor,
    texts: Mapping[str, str],
    field_spans: Sequence[tuple[int, int]],
    tokenizer: Tokenizer,
) -> WordAttention:
    """Return the attention from each field to each other field, or from a single field to itself.

    `texts` is keyed by field name, and `field_spans` has each field's token range. Attention is
    summed over a target word's tokens and averaged over a source word's tokens.
    """
    attention_NTT = attention_NTT.cpu().double()
    words, word_masks = {}, {}
    for (name, text), (start, end) in zip(texts.items(), field_spans, strict=True):
        words[name], word_indices = tokenizer.split_words(text, end - start - 1)
        word_masks[name] = attention_NTT.new_zeros(len(words[name]), attention_NTT.shape[1])
        word_masks[name][word_indices, torch.arange(start, end - 1)] = 1
    attention: AttentionByField = {name: {} for name in texts}
    field_pairs = list(itertools.permutations(texts, 2))
    if not field_pairs:
        field_pairs = [(name, name) for name in texts]
    for source, target in field_pairs:
        means_WT = word_masks[source] / word_masks[source].sum(1, keepdim=True)
        merged_NWW = means_WT @ attention_NTT @ word_masks[target].T
        attention[source][target] = merged_NWW.round(decimals=_DECIMALS).tolist()
    return {"words": words, "attention": attention}
