"""A decoder-only generator's training loss, which covers the explanation and not the prompt.

Shapes: T packed tokens, N target tokens, H heads, D head dimension, V vocabulary.
"""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from dinex.models.networks.generator_base import GeneratorBase, GeneratorExample
from dinex.models.ops.attention import compute_packed_attention
from dinex.models.ops.batching import LossOutput
from dinex.models.ops.packing import Packing, StaticPacking, copy_to_device
from dinex.models.ops.passes import PackedInput, run_eagerly
from dinex.models.pretrained import load_pretrained

_ATTENTION_IMPLEMENTATION = "dinex_packed_causal"
# In these families only attention mixes tokens, with no logit cap and no attention sink.
_PACKABLE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


class CausalGenerator(GeneratorBase):
    """A trainable chat model from `directory`. It is padded only if it cannot be packed."""

    def __init__(self, directory: Path) -> None:
        model_type = AutoConfig.from_pretrained(directory, trust_remote_code=False).model_type
        self.supports_packing = model_type in _PACKABLE_FAMILIES
        options: dict[str, Any] = {}
        if self.supports_packing:
            options["attn_implementation"] = _ATTENTION_IMPLEMENTATION
        super().__init__(load_pretrained(AutoModelForCausalLM, directory, **options))

    def forward(self, examples: Sequence[GeneratorExample]) -> LossOutput:
        device = self.network.device
        sequences = [example.source + example.target[:-1] for example in examples]
        target_positions: list[int] = []
        for end, example in zip(accumulate(map(len, sequences)), examples, strict=True):
            # The last token of the prompt predicts the first of the explanation.
            target_positions += range(end - len(example.target), end)
        positions_N = copy_to_device(target_positions, device)
        if self.supports_packing:
            (states_TD,) = self.run_pass(self._compute_packed_states, [[sequences]], device)
            logits_NV = self.network.lm_head(states_TD.index_select(0, positions_N))
        else:
            (logits_TV,) = run_eagerly(self._compute_padded_logits, [[sequences]], device)
            logits_NV = logits_TV[positions_N]
        labels = [token_id for example in examples for token_id in example.target]
        labels_N = copy_to_device(labels, device)
        return LossOutput(functional.cross_entropy(logits_NV.float(), labels_N, reduction="sum"))

    def checkpoint_activations(self) -> None:
        """Enable activation checkpointing, in the reentrant variant that ZeRO-3 needs."""
        self.network.activation_checkpointing_enable({"use_reentrant": True})

    def _compute_packed_states(self, inputs: PackedInput) -> list[Tensor]:
        output = self.network.model(
            input_ids=inputs.values_KT,
            position_ids=inputs.packing.positions_T[None],
            use_cache=False,
            packing=inputs.packing,
        )
        return [output.last_hidden_state[0]]

    def _compute_padded_logits(self, inputs: PackedInput) -> list[Tensor]:
        (ids_T,), packing = inputs
        mask_BL = packing.attention_mask_BL.long()
        output = self.network(packing.to_padded(ids_T), attention_mask=mask_BL, use_cache=False)
        return [packing.to_packed(output.logits)]


def _forward_causal_attention(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    packing: Packing,
    scaling: float,
    dropout: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    query_THD = query[0].transpose(0, 1)
    group_size = query.shape[1] // key.shape[1]
    key_THD, value_THD = (
        states[0].transpose(0, 1).repeat_interleave(group_size, 1) for states in (key, value)
    )
    if (
        isinstance(packing, StaticPacking)
        and value.is_cuda
        and value.dtype == torch.bfloat16
        and not dropout
    ):
        # FlashAttention pads nothing, but has neither dropout nor T5's position bias.
        attended_THD: Any = varlen_attn(
            query_THD.to(value.dtype),
            key_THD.to(value.dtype),
            value_THD,
            packing.boundaries,
            packing.boundaries,
            len(query_THD),
            len(query_THD),
            scale=scaling,
            window_size=(sliding_window - 1 if sliding_window else -1, 0),
        )
        return attended_THD[None], None
    blocked_11LL = query.new_full((1, 1, packing.max_length, packing.max_length), -torch.inf)
    bias_11LL = blocked_11LL.triu(1)
    if sliding_window:
        # A finite value, so that a padding position's row is not all -inf.
        bias_11LL = bias_11LL + blocked_11LL.tril(-sliding_window).clamp(min=-1e9)
    output_THD = compute_packed_attention(
        query_THD,
        key_THD,
        value_THD,
        packing,
        packing,
        bias_11LL,
        scale=scaling,
        dropout_probability=dropout,
    )
    return output_THD[None], None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _forward_causal_attention)
