"""Incremental T5 decoding.

Shapes: B batch, T packed tokens, D hidden size.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from dinex.engines.packed.kv_cache import DecodeStateFactory, KVCache, RowMoves, compact_rows
from dinex.heartbeat import mark_progress
from dinex.models.networks.generator import Generator
from dinex.models.ops.int8 import Int8Head, use_int8
from dinex.models.ops.packing import Packing

# The encoder's batch size, which keeps its activations in the CPU cache.
_ENCODER_BATCH_ROWS = 16
# A softmax over fewer values than one vector register holds sums in a different order.
_MIN_SOURCE_POSITIONS = 16


class T5:
    """The T5 model in `model_directory`."""

    def __init__(self, model_directory: Path) -> None:
        self.generator = Generator(model_directory).eval()
        self.network = self.generator.network
        config = self.network.config
        self.cache_values_per_token = 2 * config.num_decoder_layers * config.num_heads * config.d_kv
        self._cache_dtype = torch.float32

    def use_int8(self) -> None:
        """Quantize the linear layers to int8, and store the KV cache in fp16."""
        use_int8(self.network.encoder, self.network.decoder)
        self.network.lm_head = Int8Head(self.network.lm_head)
        # With int8 weights, reading an fp32 KV cache would be the bottleneck.
        self._cache_dtype = torch.float16

    def is_decode_layer(self, layer: str) -> bool:
        """Return whether the module named `layer` runs for each new token, not once per prompt."""
        is_cross_projection = layer.endswith(("EncDecAttention.k", "EncDecAttention.v"))
        return not (is_cross_projection or layer.startswith("encoder."))

    def create_state_factory(self, _prefix: list[int]) -> DecodeStateFactory:
        """Return the factory of decode states. T5 prompts have no shared prefix."""
        return functools.partial(_T5DecodeState, self.generator, self._cache_dtype)


class _T5DecodeState:
    def __init__(
        self, generator: Generator, dtype: torch.dtype, prompts: Sequence[list[int]]
    ) -> None:
        self._generator, self._network = generator, generator.network
        config, self._blocks = self._network.config, self._network.decoder.block
        packing = Packing(list(map(len, prompts)), self._network.device)
        shape = (len(self._blocks), len(prompts), config.num_heads)
        self._self_cache = KVCache(*shape, 0, config.d_kv, dtype)
        position_count = max(packing.max_length, _MIN_SOURCE_POSITIONS)
        self._cross_cache = KVCache(*shape, position_count, config.d_kv, dtype)
        self._padding_bias = pad(
            packing.key_bias, (0, position_count - packing.max_length), value=-torch.inf
        )
        for start in range(0, len(prompts), _ENCODER_BATCH_ROWS):
            self._encode_prompts(prompts[start : start + _ENCODER_BATCH_ROWS], start)
            mark_progress()

    def prefill_batch(self) -> Tensor:
        start_id = self._network.config.decoder_start_token_id
        return self.decode_token(torch.full((len(self._padding_bias),), start_id))

    def decode_token(self, ids_B: Tensor) -> Tensor:
        self._self_cache.append_position()
        length = self._self_cache.length
        first_attention = self._blocks[0].layer[0].SelfAttention
        bias = first_attention.compute_bias(1, length, past_seen_tokens=length - 1)
        compute_self_attention = self._self_cache.create_attention_function(bias)
        compute_cross_attention = self._cross_cache.create_attention_function(self._padding_bias)
        states_BD = self._network.shared(ids_B)
        for layer_index, block in enumerate(self._blocks):
            self_layer, cross_layer, feed_forward = block.layer
            self_attention, cross_attention = self_layer.SelfAttention, cross_layer.EncDecAttention
            normed_BD = self_layer.layer_norm(states_BD)
            projections = (self_attention.k, self_attention.v)
            for buffer, projection in zip(self._self_cache[layer_index], projections, strict=True):
                buffer[:, :, -1] = projection(normed_BD).view(len(ids_B), buffer.shape[1], -1)
            query_BD = self_attention.q(normed_BD).float()
            states_BD = states_BD + self_attention.o(compute_self_attention(layer_index, query_BD))
            query_BD = cross_attention.q(cross_layer.layer_norm(states_BD)).float()
            states_BD = states_BD + cross_attention.o(
                compute_cross_attention(layer_index, query_BD)
            )
            states_BD = feed_forward(states_BD)
        return self._generator.compute_next_token_logits(
            self._network.decoder.final_layer_norm(states_BD)
        )

    def compact_batch(self, moves: RowMoves, row_count: int) -> None:
        self._self_cache.compact_batch(moves, row_count)
        self._cross_cache.compact_batch(moves, row_count)
        self._padding_bias = compact_rows(self._padding_bias, moves, row_count)

    def _encode_prompts(self, prompts: Sequence[list[int]], start: int) -> None:
        """Encode `prompts`, and fill the cross-attention cache from batch index `start`."""
        encoder_states_TD, packing = self._generator.encode_sources(prompts)
        for layer_index, block in enumerate(self._blocks):
            cross_attention = block.layer[1].EncDecAttention
            for buffer, projection in zip(
                self._cross_cache[layer_index], (cross_attention.k, cross_attention.v), strict=True
            ):
                padded_batch = packing.to_padded(
                    projection(encoder_states_TD).unflatten(1, (cross_attention.n_heads, -1))
                )
                buffer[start : start + len(prompts), :, : packing.max_length] = (
                    padded_batch.transpose(1, 2)
                )
