"""T5's training loss over packed sequences.

transformers' forward pass would build a position bias that is quadratic in the total packed length.
This one calls the same submodules, and builds the bias for the longest sequence only.

Shapes: T packed tokens, H heads, D hidden size or head dimension.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import T5ForConditionalGeneration

from dinex.models.networks.generator_base import GeneratorBase, GeneratorExample
from dinex.models.ops.attention import compute_packed_attention
from dinex.models.ops.batching import LossOutput
from dinex.models.ops.dropout import use_pooled_dropout
from dinex.models.ops.packing import Packing
from dinex.models.ops.passes import PackedInput, run_eagerly
from dinex.models.pretrained import load_pretrained


class Generator(GeneratorBase):
    """A trainable T5 explanation generator, loaded from `directory`."""

    def __init__(self, directory: Path) -> None:
        super().__init__(load_pretrained(T5ForConditionalGeneration, directory))
        self.activation_checkpointing = False
        use_pooled_dropout(self.network)
        if self.network.config.dense_act_fn == "gelu_new":
            # The fused GELU computes the same function in one kernel instead of eight.
            for block in (*self.network.encoder.block, *self.network.decoder.block):
                block.layer[-1].DenseReluDense.act = nn.GELU(approximate="tanh")

    def forward(self, examples: Sequence[GeneratorExample]) -> LossOutput:
        sources = [example.source for example in examples]
        targets = [example.target for example in examples]
        return LossOutput(self.compute_token_losses(sources, targets).sum())

    def compute_token_losses(
        self,
        sources: Sequence[list[int]],
        targets: Sequence[list[int]],
        cross_attention_packing: Packing | None = None,
    ) -> Tensor:
        """Return the cross-entropy of every token of `targets`, concatenated.

        `cross_attention_packing` locates each target's source in the packed `sources`. By default,
        target i belongs to source i.
        """
        start_id = self.network.config.decoder_start_token_id
        shifted_targets = [[start_id, *target[:-1]] for target in targets]
        run_pass = run_eagerly if cross_attention_packing else self.run_pass
        forward = functools.partial(self._compute_losses, cross_attention_packing)
        return run_pass(forward, [[sources], [shifted_targets, targets]], self.network.device)[0]

    def encode_sources(self, sources: Sequence[list[int]]) -> tuple[Tensor, Packing]:
        """Return the encoder's packed states for the token ids `sources`, and their packing."""
        network = self.network
        packing = Packing(list(map(len, sources)), network.device)
        ids_T = torch.tensor(
            [token_id for source in sources for token_id in source], device=network.device
        )
        return self._run_stack(network.encoder, network.shared(ids_T), packing), packing

    def compute_next_token_logits(self, states_TD: Tensor) -> Tensor:
        """Project the decoder's final `states_TD` onto the vocabulary."""
        config = self.network.config
        if config.scale_decoder_outputs:
            states_TD = states_TD * config.d_model**-0.5
        logits: Tensor = self.network.lm_head(states_TD)
        return logits

    def checkpoint_activations(self) -> None:
        self.activation_checkpointing = True

    def _compute_losses(
        self, cross_attention_packing: Packing | None, source: PackedInput, target: PackedInput
    ) -> list[Tensor]:
        network, (source_ids_T,), (shifted_ids_T, labels_T) = (
            self.network,
            source.values_KT,
            target.values_KT,
        )
        # A single embedding lookup, since each one allocates a vocabulary-sized gradient.
        embedded_TD = network.shared(torch.cat([source_ids_T, shifted_ids_T]))
        source_TD, target_TD = embedded_TD.split([len(source_ids_T), len(shifted_ids_T)])
        encoder_states_TD = self._run_stack(network.encoder, source_TD, source.packing)
        encoder_output = (
            _cast_to_autocast_dtype(encoder_states_TD),
            cross_attention_packing or source.packing,
        )
        states_TD = self._run_stack(network.decoder, target_TD, target.packing, encoder_output)
        logits = self.compute_next_token_logits(states_TD).float()
        return [functional.cross_entropy(logits, labels_T, reduction="none")]

    def _run_stack(
        self,
        stack: Any,
        states_TD: Tensor,
        packing: Packing,
        encoder_output: tuple[Tensor, Packing] | None = None,
    ) -> Tensor:
        """Run the encoder `stack`, or with `encoder_output` the causal decoder `stack`."""
        length = packing.max_length
        bias = stack.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous()
        if encoder_output is not None:
            bias = bias + torch.full_like(bias, -torch.inf).triu(1)
        states_TD = stack.dropout(states_TD)
        encoder_states_TD, source_packing = encoder_output or (None, packing)
        for block in stack.block:
            run_block = functools.partial(_run_block, block, packing, source_packing)
            if self.activation_checkpointing and self.training:
                # ZeRO-3 frees weights after each layer, which only the reentrant variant supports.
                states_TD = checkpoint(
                    run_block, states_TD, bias, encoder_states_TD, use_reentrant=True
                )
            else:
                states_TD = run_block(states_TD, bias, encoder_states_TD)
        final_TD: Tensor = stack.dropout(stack.final_layer_norm(states_TD))
        return final_TD


def _run_block(
    block: Any,
    packing: Packing,
    source_packing: Packing,
    states_TD: Tensor,
    bias: Tensor,
    encoder_states_TD: Tensor | None,
) -> Tensor:
    layer = block.layer[0]
    normed_TD = _cast_to_autocast_dtype(layer.layer_norm(states_TD))
    update_TD = _run_attention(layer.SelfAttention, normed_TD, packing, normed_TD, packing, bias)
    states_TD = states_TD + layer.dropout(update_TD)
    if encoder_states_TD is not None:
        layer = block.layer[1]
        normed_TD = layer.layer_norm(states_TD)
        update_TD = _run_attention(
            layer.EncDecAttention, normed_TD, packing, encoder_states_TD, source_packing, None
        )
        states_TD = states_TD + layer.dropout(update_TD)
    layer = block.layer[-1]
    update_TD = _run_feed_forward(
        layer.DenseReluDense, _cast_to_autocast_dtype(layer.layer_norm(states_TD))
    )
    output_TD: Tensor = states_TD + layer.dropout(update_TD)
    return output_TD


def _cast_to_autocast_dtype(states_TD: Tensor) -> Tensor:
    """Cast once, since autocast would create and retain a copy for each layer that reads them."""
    device_type = states_TD.device.type
    is_autocast_enabled = torch.is_autocast_enabled(device_type)
    return states_TD.to(torch.get_autocast_dtype(device_type)) if is_autocast_enabled else states_TD


def _run_feed_forward(dense: Any, states_TD: Tensor) -> Tensor:
    """Run `dense` without transformers' upcast to fp32, which autocast would only undo."""
    if hasattr(dense, "wi"):
        intermediate = dense.act(dense.wi(states_TD))
    else:
        intermediate = dense.act(dense.wi_0(states_TD)) * dense.wi_1(states_TD)
    output_TD: Tensor = dense.wo(dense.dropout(intermediate))
    return output_TD


def _run_attention(
    module: Any,
    states_TD: Tensor,
    query_packing: Packing,
    key_states_TD: Tensor,
    key_packing: Packing,
    bias: Tensor | None,
) -> Tensor:
    query_THD, key_THD, value_THD = (
        projected.unflatten(1, (module.n_heads, -1))
        for projected in (module.q(states_TD), module.k(key_states_TD), module.v(key_states_TD))
    )
    dropout_probability = module.dropout if module.training else 0.0
    attended_THD = compute_packed_attention(
        query_THD,
        key_THD,
        value_THD,
        query_packing,
        key_packing,
        bias,
        scale=1.0,
        dropout_probability=dropout_probability,
    )
    output_TD: Tensor = module.o(attended_THD.flatten(1))
    return output_TD
