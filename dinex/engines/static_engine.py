"""Greedy T5 decoding with a static KV cache, in which a GPU replays one CUDA graph for each token.

Shapes: B batch, S source positions, M target positions, H heads, D head dimension or hidden size,
V vocabulary. A leading 2 stacks keys and values.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dinex.engines.transformers_engine import TransformersEngine
from dinex.errors import InputError, RunError
from dinex.heartbeat import mark_progress
from dinex.models.ops.batching import pad_sequences
from dinex.models.ops.cuda_graphs import GraphPool
from dinex.models.ops.passes import round_up_size

_MAX_BATCH_ROWS = 1024
# Each cached decoder holds a KV cache, and the encoder needs memory for its activations.
_MAX_CACHED_DECODERS, _CACHE_MEMORY_FRACTION = 3, 0.15
# Testing whether all rows have ended waits for the GPU.
_END_CHECK_INTERVAL = 8
_CHECKED_ROWS, _MAX_RELATIVE_LOGIT_GAP = 8, 0.1


class StaticEngine(TransformersEngine):
    """Runs the T5 model in `model_directory`. A request that samples falls back to transformers."""

    def __init__(self, model_directory: Path, precision: str, device: str) -> None:
        super().__init__(model_directory, precision, device)
        if self.network.config.model_type != "t5":
            raise InputError("the engine static runs only T5 models; use the engine auto")
        self._decoders: dict[tuple[int, int, int], _StaticDecoder] = {}
        self.seen_shapes: set[tuple[int, int, int]] = set()

    def compute_batch_rows(self, source_length: int, max_new_tokens: int) -> int:
        """Return the largest power of two whose KV cache fits in a part of the free memory."""
        if self.network.device.type != "cuda":
            return super().compute_batch_rows(source_length, max_new_tokens)
        config = self.network.config
        position_count = round_up_size(source_length, 32) + round_up_size(max_new_tokens, 16)
        position_bytes = 2 * config.num_decoder_layers * config.num_heads * config.d_kv
        row_bytes = position_count * position_bytes * self.network.dtype.itemsize
        # Memory that this process has reserved is free for it, except for the weights.
        free_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        free_bytes -= self.network.get_memory_footprint()
        row_count = max(1, int(_CACHE_MEMORY_FRACTION * free_bytes / row_bytes))
        return min(_MAX_BATCH_ROWS, 1 << (row_count.bit_length() - 1))

    @torch.inference_mode()
    def continue_ids(
        self, prompts: Sequence[list[int]], max_new_tokens: int, **options: Any
    ) -> list[list[int]]:
        if options:
            return super().continue_ids(prompts, max_new_tokens, **options)
        shape = (
            round_up_size(len(prompts), 8),
            round_up_size(max(map(len, prompts)), 32),
            round_up_size(max_new_tokens, 16),
        )
        # The dictionary's order is that of last use.
        decoder = self._decoders.pop(shape, None)
        if len(self._decoders) >= _MAX_CACHED_DECODERS:
            del self._decoders[next(iter(self._decoders))]
        self._decoders[shape] = decoder = decoder or _StaticDecoder(
            self.network, self.codec.end_ids, *shape
        )
        ids_BS, mask_BS = pad_sequences(prompts, 0, self.network.device)
        new_ids_BM = decoder.decode_batch(ids_BS, mask_BS, max_new_tokens)
        if shape not in self.seen_shapes:
            self._check_tokens(*(rows[:_CHECKED_ROWS] for rows in (ids_BS, mask_BS, new_ids_BM)))
            self.seen_shapes.add(shape)
        new_ids: list[list[int]] = new_ids_BM.tolist()
        return new_ids

    def release_memory(self) -> None:
        self._decoders.clear()
        super().release_memory()

    def _check_tokens(self, ids_BS: Tensor, mask_BS: Tensor, new_ids_BM: Tensor) -> None:
        """Require that transformers ranks each token first, apart from rounding errors."""
        labels_BM = new_ids_BM.contiguous()
        logits_BMV = self.network(ids_BS, attention_mask=mask_BS, labels=labels_BM).logits.float()
        best_BM = logits_BMV.amax(2)
        gaps_BM = best_BM - logits_BMV.gather(2, labels_BM[:, :, None])[:, :, 0]
        if not (gaps_BM <= _MAX_RELATIVE_LOGIT_GAP * (best_BM - logits_BMV.mean(2))).all():
            raise RunError("the engine static differs from transformers; use the engine auto")


class _StaticDecoder:
    """The buffers of one shape, and a decoding step that reads and writes only those."""

    def __init__(
        self, network: Any, end_ids: list[int], row_count: int, source_length: int, length: int
    ) -> None:
        self._network, config, weight = network, network.config, network.lm_head.weight
        shape = (config.num_decoder_layers, 2, row_count, config.num_heads)
        self._self_cache = weight.new_zeros(*shape, length, config.d_kv)
        self._cross_cache = weight.new_zeros(*shape, source_length, config.d_kv)
        self._cross_bias_B11S = weight.new_zeros(row_count, 1, 1, source_length)
        bias_1HMM = network.decoder.block[0].layer[0].SelfAttention.compute_bias(length, length)
        self._self_bias_1HMM = (
            (bias_1HMM + torch.full_like(bias_1HMM, -torch.inf).triu(1)).to(weight).contiguous()
        )
        self._end_ids = torch.tensor(end_ids, device=weight.device)
        self._position = self._end_ids.new_zeros(1)
        self._last_ids_B = self._end_ids.new_zeros(row_count)
        self._new_ids_BM = self._end_ids.new_zeros(row_count, length)
        self._run_step: Callable[[], None] = self._decode_token
        if weight.is_cuda:
            # The first call initializes the kernels, which a capture cannot do.
            self._decode_token()
            self._run_step, _ = GraphPool().capture_graph(self._decode_token)

    def decode_batch(self, ids_BS: Tensor, mask_BS: Tensor, max_new_tokens: int) -> Tensor:
        """Return each row's new tokens. Those after its first end token are arbitrary."""
        row_count, source_length = ids_BS.shape
        states_BSD = self._network.encoder(ids_BS, attention_mask=mask_BS).last_hidden_state
        for cache_2BHSD, block in zip(self._cross_cache, self._network.decoder.block, strict=True):
            attention = block.layer[1].EncDecAttention
            for cache_BHSD, projection in zip(cache_2BHSD, (attention.k, attention.v), strict=True):
                values_BSHD = projection(states_BSD).unflatten(2, (attention.n_heads, -1))
                cache_BHSD[:row_count, :, :source_length] = values_BSHD.transpose(1, 2)
        # The rows that pad the batch attend to every position, so that none is NaN.
        self._cross_bias_B11S.zero_()[:row_count] = -torch.inf
        self._cross_bias_B11S[:row_count, 0, 0, :source_length].masked_fill_(mask_BS.bool(), 0)
        self._position.zero_()
        self._last_ids_B.fill_(self._network.config.decoder_start_token_id)
        for token_count in range(1, max_new_tokens + 1):
            self._run_step()
            new_ids_BM = self._new_ids_BM[:row_count, :token_count]
            if token_count % _END_CHECK_INTERVAL == 0:
                mark_progress()
                if torch.isin(new_ids_BM, self._end_ids).any(1).all():
                    break
        return new_ids_BM

    def _decode_token(self) -> None:
        network = self._network
        bias_1H1M = self._self_bias_1HMM.index_select(2, self._position)
        states_BD = network.shared(self._last_ids_B)
        for index, block in enumerate(network.decoder.block):
            self_layer, cross_layer, feed_forward = block.layer
            attention, normed_BD = self_layer.SelfAttention, self_layer.layer_norm(states_BD)
            cache_2BHMD = self._self_cache[index]
            for cache_BHMD, projection in zip(cache_2BHMD, (attention.k, attention.v), strict=True):
                new_BH1D = projection(normed_BD).view(*cache_BHMD.shape[:2], 1, -1)
                cache_BHMD.index_copy_(2, self._position, new_BH1D)
            states_BD = states_BD + _run_attention(attention, normed_BD, cache_2BHMD, bias_1H1M)
            states_BD = states_BD + _run_attention(
                cross_layer.EncDecAttention,
                cross_layer.layer_norm(states_BD),
                self._cross_cache[index],
                self._cross_bias_B11S,
            )
            states_BD = feed_forward(states_BD)
        states_BD = network.decoder.final_layer_norm(states_BD)
        # T5's scaling of these states is omitted, since it changes no argmax.
        self._last_ids_B.copy_(network.lm_head(states_BD).argmax(1))
        self._new_ids_BM.index_copy_(1, self._position, self._last_ids_B[:, None])
        self._position += 1


def _run_attention(module: Any, states_BD: Tensor, cache_2BHMD: Tensor, bias: Tensor) -> Tensor:
    keys_BHMD, values_BHMD = cache_2BHMD
    query_BH1D = module.q(states_BD).view(*keys_BHMD.shape[:2], 1, -1)
    attended_BH1D = functional.scaled_dot_product_attention(
        query_BH1D, keys_BHMD, values_BHMD, bias, scale=1.0
    )
    output_BD: Tensor = module.o(attended_BH1D.flatten(1))
    return output_BD
