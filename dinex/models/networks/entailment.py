"""A frozen entailment model, as an extractor of features from text pairs.

Shapes: B batch, L sequence length, D hidden size, F features.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from dinex.data.sampling import iter_chunks
from dinex.heartbeat import mark_progress
from dinex.models.linear_heads import LOGIT_COUNT, FloatArray
from dinex.models.ops.batching import INFERENCE_BATCH_TOKENS
from dinex.models.ops.int8 import use_int8
from dinex.models.ops.onednn import use_onednn
from dinex.models.preprocessing.entailment import PairExample
from dinex.models.pretrained import load_pretrained


class EntailmentEncoder:
    """The NLI model in `model_directory`. The `precision` int8 applies only on an x86 CPU."""

    def __init__(self, model_directory: Path, device: str, precision: str) -> None:
        self._network: Any = load_pretrained(AutoModelForSequenceClassification, model_directory)
        restrict_relative_positions(self._network.to(device))
        if precision == "int8":
            use_int8(self._network.base_model, rotate=True)
        use_onednn(self._network)
        self._device, self._lock = device, threading.Lock()

    def compute_features(self, examples: Sequence[PairExample]) -> list[FloatArray]:
        """Return the vector of each example, in the layout that `linear_heads` describes.

        Only sequences of equal length share a batch. Padding would change the last bits of a
        result, and int8 would amplify that.
        """
        indices_by_length = defaultdict(list)
        for index, example in enumerate(examples):
            indices_by_length[len(example.ids)].append(index)
        features: dict[int, FloatArray] = {}
        with self._lock, torch.inference_mode():
            for length, indices in indices_by_length.items():
                batch_size = max(1, INFERENCE_BATCH_TOKENS[self._device] // length)
                for batch in iter_chunks(indices, batch_size):
                    mark_progress()
                    features_BF = self._encode_batch([examples[index] for index in batch])
                    features.update(zip(batch, np.asarray(features_BF.cpu()), strict=True))
        return [features[index] for index in range(len(examples))]

    def _encode_batch(self, batch: Sequence[PairExample]) -> Tensor:
        ids_BL = torch.tensor([example.ids for example in batch], device=self._device)
        inputs = {"input_ids": ids_BL, "attention_mask": torch.ones_like(ids_BL)}
        if getattr(self._network.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = ids_BL.new_tensor([example.token_types for example in batch])
        output = self._network(**inputs, output_hidden_states=True)
        # The last layer encodes entailment and little else. The middle one encodes the topic.
        middle_BLD = output.hidden_states[len(output.hidden_states) // 2]
        segment_means = [
            torch.cat([part.mean(0) for part in states.tensor_split([example.hypothesis_start])])
            for states, example in zip(middle_BLD, batch, strict=True)
        ]
        columns = [
            functional.pad(output.logits, (0, LOGIT_COUNT - output.logits.shape[1])),
            output.logits.new_tensor([[example.word_overlap] for example in batch]),
            output.hidden_states[-1][:, 0],
            torch.stack(segment_means),
        ]
        return torch.cat(columns, 1)


def restrict_relative_positions(network: Any) -> None:
    """Make a DeBERTa-v2 `network` project only the relative positions that a batch can use.

    The outputs are unchanged, but the network can then run only inference, one batch at a time.
    Other architectures are not modified.
    """
    config = network.config
    if config.model_type != "deberta-v2" or getattr(config, "position_buckets", -1) <= 0:
        return
    encoder, bucket_count = network.base_model.encoder, config.position_buckets
    embeddings = encoder.get_rel_embedding().detach()

    def slice_position_embeddings(_module: object, _args: object, inputs: dict[str, Any]) -> None:
        length = inputs["input_ids"].shape[1]
        # Distances above bucket_count // 2 map to buckets on a logarithmic scale.
        span = length if length <= bucket_count // 2 else bucket_count
        encoder.get_rel_embedding = lambda: embeddings[bucket_count - span : bucket_count + span]
        for layer in encoder.layer:
            layer.attention.self.pos_ebd_size = span

    network.register_forward_pre_hook(slice_position_embeddings, with_kwargs=True)
