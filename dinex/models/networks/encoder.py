"""A pretrained text encoder that runs on packed sequences.

Shapes: T packed tokens, B sequences, L padded length, H heads, D head dimension.
"""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AttentionInterface, AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from dinex.models.config import WeightLayout
from dinex.models.ops.attention import compute_packed_attention
from dinex.models.ops.dropout import use_pooled_dropout
from dinex.models.ops.onednn import use_onednn
from dinex.models.ops.packing import Packing
from dinex.models.ops.passes import ForwardPass, PackedInput, PassRunner, run_eagerly
from dinex.models.preprocessing.predictor import TokenSequence
from dinex.models.pretrained import load_pretrained, silence_transformers
from dinex.models.weight_files import ENCODER_PREFIX, WEIGHTS_FILE

_ATTENTION_IMPLEMENTATION = "dinex_packed"
# Families with pluggable attention, mapped to whether their position ids start after the pad id.
_PACKABLE_FAMILIES = {"bert": False, "electra": False, "roberta": True, "xlm-roberta": True}


class Encoder(nn.Module):
    """A transformers encoder without its pooler. It is padded only if it cannot be packed."""

    def __init__(self, directory: Path, *, pretrained: bool = True) -> None:
        """Load from `directory`. With `pretrained=False`, the caller loads the weights."""
        super().__init__()
        self.config: Any = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        self.supports_packing = self.config.model_type in _PACKABLE_FAMILIES
        options: dict[str, Any] = {"dtype": torch.float32}
        if self.supports_packing:
            options["attn_implementation"] = _ATTENTION_IMPLEMENTATION
        if pretrained:
            self.network: Any = load_encoder_network(directory, **options)
        else:
            with silence_transformers(), no_init_weights():
                self.network = AutoModel.from_config(self.config, **options)  # type: ignore[no-untyped-call]
        if hasattr(self.network, "pooler"):
            self.network.pooler = None
        use_pooled_dropout(self.network)
        self.run_pass: PassRunner = run_eagerly

    @property
    def hidden_size(self) -> int:
        return int(self.config.hidden_size)

    def forward(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return the last hidden state of every token, with `sequences` concatenated."""
        return self._encode_sequences(self.run_pass, self._compute_last_states, sequences)[0]

    def compute_layer_states(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return the packed hidden states after each layer, excluding the embeddings."""
        return list(self._encode_sequences(self.run_pass, self._compute_all_states, sequences))

    def compute_attention(self, sequence: TokenSequence) -> Tensor:
        """Return attention weights of shape (layer, query, key), averaged over the heads."""
        forward = self.eager_view._compute_attention_weights
        return torch.cat(list(self._encode_sequences(run_eagerly, forward, [sequence]))).mean(1)

    @functools.cached_property
    def eager_view(self) -> Encoder:
        """A copy that shares all tensors and uses eager attention, which alone returns weights.

        Switching this encoder's kernel instead would let the packed rows of another thread attend
        to each other.
        """
        attributes = (value for module in self.modules() for value in vars(module).values())
        shared_tensors = {
            id(value): value
            for value in (*self.parameters(), *self.buffers(), *attributes)
            if isinstance(value, Tensor)
        }
        view = copy.deepcopy(self, shared_tensors)
        with silence_transformers():
            view.network.set_attn_implementation("eager")
        return view

    def _encode_sequences(
        self, run_pass: PassRunner, forward: ForwardPass, sequences: Sequence[TokenSequence]
    ) -> Sequence[Tensor]:
        values = [[sequence.ids for sequence in sequences]]
        if getattr(self.config, "type_vocab_size", 0) > 1:
            values.append([sequence.segments for sequence in sequences])
        return run_pass(forward, [values], self.network.device)

    def _compute_last_states(self, inputs: PackedInput) -> list[Tensor]:
        output, to_packed = self._run_network(inputs, packed=self.supports_packing)
        return [to_packed(output.last_hidden_state)]

    def _compute_all_states(self, inputs: PackedInput) -> list[Tensor]:
        output, to_packed = self._run_network(
            inputs, packed=self.supports_packing, output_hidden_states=True
        )
        return [to_packed(states) for states in output.hidden_states[1:]]

    def _compute_attention_weights(self, inputs: PackedInput) -> list[Tensor]:
        return list(self._run_network(inputs, packed=False, output_attentions=True)[0].attentions)

    def _run_network(
        self, inputs: PackedInput, *, packed: bool, **output_options: bool
    ) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """Return the network's output, and a function that packs its hidden states."""
        values_KT, packing = inputs
        packed_inputs = dict(zip(("input_ids", "token_type_ids"), values_KT, strict=False))
        if not packed:
            padded_inputs = {
                name: packing.to_padded(values_T) for name, values_T in packed_inputs.items()
            }
            output = self.network(
                **padded_inputs, attention_mask=packing.attention_mask_BL.long(), **output_options
            )
            return output, packing.to_packed
        packed_inputs.setdefault("token_type_ids", torch.zeros_like(packed_inputs["input_ids"]))
        packed_inputs["position_ids"] = packing.positions_T + _get_first_position(self.config)
        batch_of_one = {name: values_T[None] for name, values_T in packed_inputs.items()}
        return self.network(
            **batch_of_one, packing=packing, **output_options
        ), lambda states: states[0]


def load_encoder_network(directory: Path, **options: Any) -> Any:
    """Load a hub checkpoint's encoder, or that of a predictor or layer model that DINEX saved.

    `options` are arguments of `load_pretrained`.
    """
    return load_pretrained(
        AutoModel,
        directory,
        unused_prefixes=("pooler.",),
        key_mapping={f"^{re.escape(ENCODER_PREFIX)}": ""},
        **options,
    )


def supports_checkpointing(config: Any) -> bool:
    """Whether transformers implements activation checkpointing for the encoder of `config`."""
    model_class: Any = MODEL_MAPPING[type(config)]
    return bool(model_class.supports_gradient_checkpointing)


def supports_reentrant_checkpointing(config: Any) -> bool:
    """Whether the encoder works with the reentrant variant, the only one that ZeRO-3 allows."""
    # DeBERTa passes one computed tensor, its relative embeddings, to every layer by keyword.
    return not config.model_type.startswith("deberta")


def get_max_input_tokens(config: Any) -> int:
    """Return the longest sequence that the position embeddings of `config` allow."""
    return int(config.max_position_embeddings) - _get_first_position(config)


def _get_first_position(config: Any) -> int:
    starts_after_padding = _PACKABLE_FAMILIES.get(config.model_type) or config.model_type in (
        "mpnet",
        "camembert",
    )
    return int(config.pad_token_id) + 1 if starts_after_padding else 0


def _forward_packed_attention(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    packing: Packing,
    scaling: float,
    dropout: float,
    **_: object,
) -> tuple[Tensor, None]:
    query_THD, key_THD, value_THD = (
        states.transpose(1, 2).squeeze(0) for states in (query, key, value)
    )
    output_THD = compute_packed_attention(
        query_THD, key_THD, value_THD, packing, packing, scale=scaling, dropout_probability=dropout
    )
    return output_THD[None], None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _forward_packed_attention)


class EncoderModel(nn.Module):
    """Base class of the models that add new layers to a pretrained `encoder`."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def get_new_parameters(self) -> list[nn.Parameter]:
        """Return the parameters outside the encoder, which have a separate learning rate."""
        return [
            parameter
            for name, parameter in self.named_parameters()
            if not name.startswith("encoder.")
        ]

    def checkpoint_activations(self) -> None:
        """Enable activation checkpointing in the encoder."""
        # A frozen encoder stores no activations.
        if any(parameter.requires_grad for parameter in self.encoder.parameters()):
            options = {"use_reentrant": supports_reentrant_checkpointing(self.encoder.config)}
            self.encoder.network.activation_checkpointing_enable(options)

    def save_weights(self, directory: Path) -> None:
        """Write the encoder's config.json and all weights to `directory`."""
        self.encoder.config.save_pretrained(directory)
        weights = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        save_file(weights, directory / WEIGHTS_FILE)

    def load(
        self, directory: Path, device: str, weight_layout: WeightLayout = WeightLayout.ANY
    ) -> None:
        """Load the weights in `directory` onto `device`, irreversibly optimized for inference."""
        self.load_state_dict(load_file(directory / WEIGHTS_FILE), assign=True)
        self.to(device).eval()
        use_onednn(self, weight_layout=weight_layout)
