"""Llama decoding, in which all rows share one KV cache of their common prompt prefix.

No sum in attention depends on the batch's size or padding. Quantization would amplify a difference
in the last bit, and a row's text would then depend on the other rows.

Shapes: B batch, T packed tokens, L prompt length, M cached positions, P prefix length, H query
heads, K key-value heads, Q queries of one key-value head, D head dimension or hidden size. A
leading 2 stacks keys and values.
"""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, LlamaForCausalLM

from dinex.engines.packed.kv_cache import DecodeStateFactory, KVCache, RowMoves, compact_rows
from dinex.heartbeat import mark_progress
from dinex.models.ops.int8 import Int8Head, use_int8
from dinex.models.ops.packing import Packing
from dinex.models.pretrained import load_pretrained

_ATTENTION_IMPLEMENTATION = "dinex_shared_prefix"
_PREFILL_CHUNK_TOKENS = 1024
_QUERY_TILE_SIZE = 16


class Llama:
    """The Llama model in `model_directory`, with the KV caches of its latest prefixes."""

    def __init__(self, model_directory: Path, *, quantize: bool = False) -> None:
        # Weights that will be quantized stay memory-mapped, and are never all held in fp32.
        self.network: Any = load_pretrained(
            LlamaForCausalLM,
            model_directory,
            dtype="auto" if quantize else torch.float32,
            attn_implementation=_ATTENTION_IMPLEMENTATION,
        )
        if quantize:
            use_int8(self.network.model, rotate=True)
            self.network.lm_head = Int8Head(self.network.lm_head, rotate=True)
            self.network.float()
        config: Any = self.network.config
        self._cache_shape = (config.num_hidden_layers, config.num_key_value_heads, config.head_dim)
        self.cache_values_per_token = 2 * math.prod(self._cache_shape)
        self._get_prefix_cache = functools.lru_cache(8)(self._prefill_prefix)

    def is_decode_layer(self, _layer: str) -> bool:
        """Return whether a layer runs for each new token, as every Llama layer does."""
        return True

    def create_state_factory(self, prefix: list[int]) -> DecodeStateFactory:
        """Return the factory for batches whose prompts all follow the token ids `prefix`."""
        prefix_cache = self._get_prefix_cache(tuple(prefix))
        return functools.partial(_LlamaDecodeState, self.network, self._cache_shape, prefix_cache)

    def _prefill_prefix(self, ids: tuple[int, ...]) -> KVCache:
        layer_count, head_count, head_dim = self._cache_shape
        empty_cache = KVCache(layer_count, 1, head_count, 0, head_dim)
        if not ids:
            return empty_cache
        state = _LlamaDecodeState(self.network, self._cache_shape, empty_cache, [list(ids)])
        state.prefill_batch()
        return state.cache


class _LlamaDecodeState:
    def __init__(
        self,
        network: Any,
        shape: tuple[int, int, int],
        prefix: KVCache,
        prompts: Sequence[list[int]],
    ) -> None:
        self._network, self._prefix_cache, self._prompts = network, prefix, prompts
        layer_count, head_count, head_dim = shape
        packing = Packing(list(map(len, prompts)), network.device)
        self.cache = KVCache(layer_count, len(prompts), head_count, packing.max_length, head_dim)
        self._padding_bias, self._next_positions_B = (
            packing.key_bias,
            packing.lengths_B + prefix.length,
        )

    def prefill_batch(self) -> Tensor:
        chunk_rows = max(1, _PREFILL_CHUNK_TOKENS // self.cache.length)
        starts = range(0, len(self._prompts), chunk_rows)
        last_states = [self._prefill_rows(start, start + chunk_rows) for start in starts]
        logits: Tensor = self._network.lm_head(torch.cat(last_states))
        return logits

    def decode_token(self, ids_B: Tensor) -> Tensor:
        self.cache.append_position()
        self._padding_bias = functional.pad(self._padding_bias, (0, 1))
        config = self._network.config
        group_size = config.num_attention_heads // config.num_key_value_heads
        multiply_keys, multiply_values = self.cache.create_matmuls(group_size)

        def compute_attention(layer: int, query_BHD: Tensor, new_2BHD: Tensor) -> Tensor:
            for buffer_BHMD, new_BHD in zip(self.cache[layer], new_2BHD, strict=True):
                buffer_BHMD[:, :, -1] = new_BHD
            (key_KPD,), (value_KPD,) = self._prefix_cache[layer]
            row_scores_BHM = multiply_keys(layer, query_BHD) + self._padding_bias[:, 0]
            prefix_weights_BHP, row_weights_BHM = _compute_joint_softmax(
                _multiply_tiled(query_BHD, key_KPD.mT), row_scores_BHM
            )
            prefix_output_BHD = _multiply_tiled(prefix_weights_BHP, value_KPD)
            return prefix_output_BHD + multiply_values(layer, row_weights_BHM)

        logits: Tensor = self._network.lm_head(
            self._run_decoder(ids_B, self._next_positions_B, compute_attention)
        )
        self._next_positions_B += 1
        return logits

    def compact_batch(self, moves: RowMoves, row_count: int) -> None:
        self.cache.compact_batch(moves, row_count)
        self._padding_bias = compact_rows(self._padding_bias, moves, row_count)
        self._next_positions_B = compact_rows(self._next_positions_B, moves, row_count)

    def _prefill_rows(self, start: int, end: int) -> Tensor:
        """Prefill rows `start` to `end`, and return each prompt's last hidden state."""
        prompts = self._prompts[start:end]
        packing = Packing(list(map(len, prompts)), self._network.device)
        lengths = list(map(len, prompts))

        def compute_attention(layer: int, query_THD: Tensor, new_2THD: Tensor) -> Tensor:
            row_inputs = zip(
                torch.split(query_THD, lengths), torch.split(new_2THD, lengths, 1), strict=True
            )
            outputs = [
                self._prefill_attention(layer, row, query_LHD, new_2LKD)
                for row, (query_LHD, new_2LKD) in enumerate(row_inputs, start)
            ]
            return torch.cat(outputs)

        ids_T = torch.tensor([token_id for prompt in prompts for token_id in prompt])
        states_TD = self._run_decoder(
            ids_T, packing.positions_T + self._prefix_cache.length, compute_attention
        )
        return states_TD[packing.lengths_B.cumsum(0) - 1]

    def _run_decoder(self, ids_T: Tensor, positions_T: Tensor, compute_attention: object) -> Tensor:
        output = self._network.model(
            input_ids=ids_T[None],
            position_ids=positions_T[None],
            use_cache=False,
            compute_attention=compute_attention,
        )
        states_TD: Tensor = output.last_hidden_state[0]
        return states_TD

    def _prefill_attention(
        self, layer: int, row: int, query_LHD: Tensor, new_2LKD: Tensor
    ) -> Tensor:
        """Cache the keys and values of one prompt, and return its grouped-query attention."""
        mark_progress()
        length, head_count, head_dim = query_LHD.shape
        (key_KPD,), (value_KPD,) = self._prefix_cache[layer]
        key_KLD, value_KLD = new_2KLD = new_2LKD.transpose(1, 2).contiguous()
        for buffer_BKMD, new_KLD in zip(self.cache[layer], new_2KLD, strict=True):
            buffer_BKMD[row, :, :length] = new_KLD
        query_KQD = query_LHD.transpose(0, 1).reshape(len(key_KLD), -1, head_dim)
        row_scores_KQL = query_KQD @ key_KLD.mT
        row_scores_KQL.view(head_count, length, length).add_(
            torch.full((length, length), -torch.inf).triu(1)
        )
        weights = torch.cat([query_KQD @ key_KPD.mT, row_scores_KQL], -1).softmax(-1)
        prefix_weights_KQP, row_weights_KQL = weights.tensor_split([key_KPD.shape[1]], -1)
        output_KQD: Tensor = prefix_weights_KQP @ value_KPD + row_weights_KQL @ value_KLD
        return output_KQD.view(head_count, length, head_dim).transpose(0, 1)


def _multiply_tiled(vectors_BHX: Tensor, matrices_KXY: Tensor) -> Tensor:
    """Multiply each head's vectors by its group's matrix, in matmuls of one fixed shape."""
    row_count, head_count, _ = vectors_BHX.shape
    vectors_KQX = torch.unflatten(vectors_BHX.transpose(0, 1), 0, (len(matrices_KXY), -1)).flatten(
        1, 2
    )
    query_count = vectors_KQX.shape[1]
    padded_KQX = functional.pad(vectors_KQX, (0, 0, 0, -query_count % _QUERY_TILE_SIZE))
    products = [tile @ matrices_KXY for tile in torch.split(padded_KQX, _QUERY_TILE_SIZE, 1)]
    products_KQY = torch.cat(products, 1)[:, :query_count]
    return products_KQY.reshape(head_count, row_count, matrices_KXY.shape[2]).transpose(0, 1)


def _compute_joint_softmax(
    prefix_scores_BHP: Tensor, row_scores_BHM: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the two parts of a softmax over the concatenated scores."""
    scores = torch.cat([prefix_scores_BHP, row_scores_BHM], -1)
    weights = scores.sub_(scores.amax(-1, keepdim=True)).exp_()
    # Unlike `sum`, `cumsum` adds sequentially, so the zeros of padding cannot change the total.
    weights /= weights.cumsum(-1)[..., -1:]
    prefix_weights, row_weights = weights.tensor_split([prefix_scores_BHP.shape[2]], -1)
    return prefix_weights, row_weights


def _dispatch_attention(
    module: Any, *tensors: Tensor, compute_attention: Any, scaling: float, **_: object
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface by the decode state's `compute_attention`."""
    query_THD, key_THD, value_THD = (tensor[0].transpose(0, 1).float() for tensor in tensors[:3])
    output_THD = compute_attention(
        module.layer_idx, query_THD * scaling, torch.stack([key_THD, value_THD])
    )
    return output_THD[None], None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _dispatch_attention)
