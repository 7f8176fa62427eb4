"""Generation by transformers: the reference, and the engine for T5 on a GPU."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

from dinex.engines.base import TOP_P, Sampling
from dinex.engines.local_engine import GeneratedIds, LocalEngine
from dinex.heartbeat import mark_progress
from dinex.models.ops.batching import pad_sequences
from dinex.models.pretrained import load_pretrained

_BATCH_ROWS = {"cpu": 32, "cuda": 64}


class TransformersEngine(LocalEngine):
    """Runs the model in `model_directory` on `device`, in the `precision` fp32 or bf16."""

    def __init__(self, model_directory: Path, precision: str, device: str) -> None:
        super().__init__(model_directory)
        model_class = (
            AutoModelForSeq2SeqLM if self.codec.is_encoder_decoder else AutoModelForCausalLM
        )
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.network: Any = load_pretrained(model_class, model_directory, dtype=dtype)
        self.network.to(device).register_forward_hook(mark_progress)
        self._max_batch_rows = sys.maxsize
        # Replaced entirely, since the checkpoint's config may enable sampling or penalties.
        self.network.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
            do_sample=False,
            num_beams=1,
            eos_token_id=self.codec.end_ids,
            pad_token_id=self.codec.end_ids[0],
            decoder_start_token_id=getattr(self.network.config, "decoder_start_token_id", None),
        )

    def _generate_ids(
        self,
        prefix: list[int],
        prompts: list[list[int]],
        max_new_tokens: int,
        sampling: Sampling | None,
    ) -> list[GeneratedIds]:
        pending_indices = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        generated_ids: dict[int, list[int]] = {}
        while pending_indices:
            length = len(prefix) + len(prompts[pending_indices[0]])
            row_count = min(self.compute_batch_rows(length, max_new_tokens), self._max_batch_rows)
            batch, options = pending_indices[:row_count], {}
            if sampling:
                torch.manual_seed(sampling.seeds[batch[0]])
                options = {"do_sample": True, "temperature": sampling.temperature}
                options |= {"top_p": TOP_P, "top_k": 0}
            full_prompts = [prefix + prompts[index] for index in batch]
            try:
                new_ids = self.continue_ids(full_prompts, max_new_tokens, **options)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._max_batch_rows = len(batch) // 2
                self.release_memory()
            else:
                generated_ids.update(zip(batch, new_ids, strict=True))
                del pending_indices[:row_count]
        return [GeneratedIds(generated_ids[index]) for index in range(len(prompts))]

    def compute_batch_rows(self, source_length: int, max_new_tokens: int) -> int:
        """Return the batch size for prompts of up to `source_length` tokens."""
        return _BATCH_ROWS[self.network.device.type]

    def release_memory(self) -> None:
        """Called after an out-of-memory error, before a smaller batch is tried."""
        torch.cuda.empty_cache()

    def continue_ids(
        self, prompts: Sequence[list[int]], max_new_tokens: int, **options: Any
    ) -> list[list[int]]:
        """Return the new token ids for a batch of `prompts`. `options` go to `network.generate`."""
        padding_side = "right" if self.codec.is_encoder_decoder else "left"
        ids, attention_mask = pad_sequences(prompts, 0, self.network.device, padding_side)
        output = self.network.generate(
            ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens, **options
        )
        first_new_position = 1 if self.codec.is_encoder_decoder else ids.shape[1]
        new_ids: list[list[int]] = output[:, first_new_position:].tolist()
        return new_ids

    @torch.inference_mode()
    def compute_log_probabilities(self, prompt: list[int], target: list[int]) -> list[float]:
        """Return the log-probability of each token of `target`, given the token ids `prompt`."""
        target_ids = torch.tensor([target], device=self.network.device)
        if self.codec.is_encoder_decoder:
            logits = self.network(target_ids.new_tensor([prompt]), labels=target_ids).logits
        else:
            logits = self.network(target_ids.new_tensor([prompt + target[:-1]])).logits
        log_probabilities = (
            logits[:, -len(target) :].log_softmax(-1).gather(2, target_ids[:, :, None])
        )
        return list(log_probabilities.flatten().tolist())
