"""Predict the labels of a batch of rows, with the weight of each encoder layer."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from dinex.data.schema import Row, Task
from dinex.inference.alignment import compute_word_attention
from dinex.inference.readability import ReadabilityChecker
from dinex.inference.schema import InferenceOptions, Interpretation, WordAttention
from dinex.models.config import LayerAttentionConfig, WeightLayout, get_level
from dinex.models.networks.encoder import Encoder
from dinex.models.networks.layer_attention import LayerAttention
from dinex.models.ops.batching import run_batched
from dinex.models.preprocessing.layer_attention import LayerAttentionPreprocessor, LayerExample
from dinex.models.preprocessing.tokenizer import Tokenizer


class LayerInterpreter:
    """The layer-attention model in `model_directory`."""

    def __init__(
        self,
        model_directory: Path,
        task: Task,
        config: LayerAttentionConfig,
        device: str,
        weight_layout: WeightLayout = WeightLayout.ANY,
    ) -> None:
        self._preprocessor = LayerAttentionPreprocessor(Tokenizer(model_directory), task, config)
        self.network = LayerAttention(Encoder(model_directory, pretrained=False), task, config)
        self.network.load(model_directory, device, weight_layout)
        # Copied now, since a copy must not be made while another thread runs the encoder.
        _ = self.network.encoder.eager_view
        self._labels, self._device = task.labels, device
        self._checker = ReadabilityChecker([model_directory])

    def __call__(self, rows: Sequence[Row], options: InferenceOptions) -> list[Interpretation]:
        """Return each row's interpretation, without an id. An unreadable row gets no label."""
        interpretations, _ = self.interpret_with_states(rows)
        if options.attention:
            for row, interpretation in zip(rows, interpretations, strict=True):
                if interpretation["input_unreadable"]:
                    interpretation.update({"words": {}, "attention": {}})
                else:
                    word_attention = self.compute_attention(row)
                    interpretation["words"] = word_attention["words"]
                    interpretation["attention"] = word_attention["attention"]
        return interpretations

    @torch.inference_mode()
    def interpret_with_states(self, rows: Sequence[Row]) -> tuple[list[Interpretation], Tensor]:
        """Return the interpretations, and the pooled states with shape (row, layer, hidden)."""
        network, examples = self.network, self._build_examples(rows)
        states = torch.stack(
            run_batched(lambda batch: list(network.pool_layers(batch)), examples, self._device)
        )
        weights = network.compute_weights(states)
        probabilities = network.compute_logits(states, weights).softmax(1)
        interpretations = map(
            self._create_interpretation,
            examples,
            probabilities.tolist(),
            weights.tolist(),
            strict=True,
        )
        return list(map(self._checker.mark_prediction, rows, interpretations, strict=True)), states

    @torch.inference_mode()
    def compute_attention(self, row: Row) -> WordAttention:
        """Return the word-level attention between the fields of `row`, in every layer."""
        (example,) = self._build_examples([row])
        texts = {name: row.fields[name] for name in self._preprocessor.task.fields}
        token_attention = self.network.encoder.compute_attention(example.sequence)
        return compute_word_attention(
            token_attention, texts, example.field_spans, self._preprocessor.tokenizer
        )

    def _build_examples(self, rows: Sequence[Row]) -> list[LayerExample]:
        return self._preprocessor.build_examples([row.strip_annotations() for row in rows])

    def _create_interpretation(
        self, example: LayerExample, probabilities: list[float], weights: list[float]
    ) -> Interpretation:
        layer = weights.index(max(weights)) + 1
        return {
            "label": self._labels[probabilities.index(max(probabilities))],
            "probabilities": dict(zip(self._labels, probabilities, strict=True)),
            "layer_weights": weights,
            "layer": layer,
            "level": get_level(layer, len(weights)),
            "input_truncated": example.truncated,
        }
