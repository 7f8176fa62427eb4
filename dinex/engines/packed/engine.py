"""Batch the prompts, select each next token, and remove finished rows from the batch.

Shapes: B batch, V vocabulary, K candidate tokens of top-p sampling.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from dinex.engines.base import TOP_P, Sampling
from dinex.engines.local_engine import GeneratedIds, LocalEngine
from dinex.engines.packed.kv_cache import DecodeState
from dinex.engines.packed.llama import Llama
from dinex.engines.packed.t5 import T5
from dinex.heartbeat import mark_progress
from dinex.models.config import WeightLayout
from dinex.models.ops.onednn import is_x86, use_onednn
from dinex.models.ops.thread_pool import get_thread_count, map_in_threads

# Every decode step reads all weights, and a large batch amortizes that. The KV cache limits it.
_MAX_BATCH_ROWS = 64
_MAX_CACHE_VALUES = 500_000_000
# With fewer rows, a thread would spend its time reading the same weights as the other threads.
_MIN_ROWS_PER_THREAD = 16


class PackedEngine(LocalEngine):
    """Runs the T5 or Llama model in `model_directory` on the CPU, with weights in `precision`."""

    def __init__(
        self, model_directory: Path, precision: str, weight_layout: WeightLayout = WeightLayout.ANY
    ) -> None:
        super().__init__(model_directory)
        quantize = precision == "int8" and is_x86()
        self._model = (
            T5(model_directory)
            if self.codec.is_encoder_decoder
            else Llama(model_directory, quantize=quantize)
        )
        self._batch_multiplier = 1
        if quantize and isinstance(self._model, T5):
            self._model.use_int8()
            # The int8 model's KV cache is fp16, so twice as many rows fit.
            self._batch_multiplier = 2
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        use_onednn(self._model.network, dtype, self._model.is_decode_layer, weight_layout)

    def _generate_ids(
        self,
        prefix: list[int],
        prompts: list[list[int]],
        max_new_tokens: int,
        sampling: Sampling | None,
    ) -> list[GeneratedIds]:
        generated_ids: list[list[int]] = [[] for _ in prompts]
        random_generators = [Random(seed) for seed in sampling.seeds] if sampling else []
        with torch.inference_mode():
            create_state = self._model.create_state_factory(prefix)

        def decode_batch(rows: list[int]) -> None:
            state = create_state([prompts[row] for row in rows])
            logits_BV = state.prefill_batch()
            for remaining_steps in reversed(range(max_new_tokens)):
                if sampling:
                    uniform_samples = [random_generators[row].random() for row in rows]
                    ids_B = sample_nucleus(
                        logits_BV.float() / sampling.temperature, uniform_samples
                    )
                else:
                    ids_B = logits_BV.max(1).indices
                for row, token_id in zip(rows, ids_B.tolist(), strict=True):
                    generated_ids[row].append(token_id)
                mark_progress()
                is_active = [generated_ids[row][-1] not in self.codec.end_ids for row in rows]
                if remaining_steps == 0 or not any(is_active):
                    break
                rows = _remove_finished_rows(state, rows, is_active)
                logits_BV = state.decode_token(
                    torch.tensor([generated_ids[row][-1] for row in rows])
                )

        map_in_threads(decode_batch, list(self._iter_batches(prompts, max_new_tokens)))
        return [GeneratedIds(ids) for ids in generated_ids]

    def _iter_batches(
        self, prompts: Sequence[list[int]], max_new_tokens: int
    ) -> Iterator[list[int]]:
        """Yield prompt indices in balanced batches, since a small one costs almost as much."""
        pending_rows = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        thread_count = get_thread_count()
        concurrency = thread_count if len(prompts) >= thread_count * _MIN_ROWS_PER_THREAD else 1
        while pending_rows:
            max_length = len(prompts[pending_rows[0]]) + max_new_tokens
            values_per_row = max_length * self._model.cache_values_per_token
            cache_row_capacity = _MAX_CACHE_VALUES // (thread_count * values_per_row)
            max_batch_rows = (
                max(1, min(_MAX_BATCH_ROWS, cache_row_capacity)) * self._batch_multiplier
            )
            round_count = math.ceil(len(pending_rows) / (concurrency * max_batch_rows))
            row_count = math.ceil(len(pending_rows) / round_count)
            # Round-robin assignment, so that the threads finish at the same time.
            for offset in range(min(concurrency, row_count)):
                yield pending_rows[offset:row_count:concurrency]
            del pending_rows[:row_count]


def sample_nucleus(logits_BV: Tensor, uniform_samples: Sequence[float]) -> Tensor:
    """Sample one token id per row by top-p. `uniform_samples` has one value in [0, 1) per row."""
    probabilities_BV = logits_BV.softmax(1)
    # Tokens below this probability sum to less than 1 - TOP_P, so they need not be sorted.
    candidate_count = int(
        (probabilities_BV >= (1 - TOP_P) / probabilities_BV.shape[1]).sum(1).max()
    )
    probabilities_BK, ids_BK = probabilities_BV.topk(candidate_count)
    cumulative_BK = (
        probabilities_BK * (probabilities_BK.cumsum(1) - probabilities_BK < TOP_P)
    ).cumsum(1)
    sampled_B1 = torch.searchsorted(
        cumulative_BK, torch.tensor(uniform_samples)[:, None] * cumulative_BK[:, -1:]
    )
    return ids_BK.gather(1, sampled_B1)[:, 0]


def _remove_finished_rows(
    state: DecodeState, rows: list[int], is_active: Sequence[bool]
) -> list[int]:
    """Remove the inactive rows from `state`, and return the remaining `rows` in their new order."""
    active_count = sum(is_active)
    free_indices = (index for index in range(active_count) if not is_active[index])
    moved_indices = (index for index in range(active_count, len(rows)) if is_active[index])
    moves = dict(zip(free_indices, moved_indices, strict=True))
    state.compact_batch(list(moves.items()), active_count)
    return [rows[moves.get(index, index)] for index in range(active_count)]
