"""Predict the labels of a batch of rows from their contexts and explanations."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from dinex.data.schema import Completion, ExplanationSet, Row, Task
from dinex.inference.readability import ReadabilityChecker
from dinex.inference.schema import InferenceOptions, Prediction
from dinex.models.config import PredictorConfig, WeightLayout
from dinex.models.networks.direct_predictor import DirectPredictor
from dinex.models.networks.encoder import Encoder
from dinex.models.networks.predictor import Predictor
from dinex.models.ops.batching import run_batched
from dinex.models.ops.onednn import use_onednn
from dinex.models.preprocessing.predictor import (
    DirectPreprocessor,
    PredictorExample,
    PredictorPreprocessor,
)
from dinex.models.preprocessing.tokenizer import Tokenizer


class BasePredictor(ABC):
    """The predictor in `model_directory`.

    `generator_directory` holds the tokenizer of a fine-tuned generator, if there is one.
    """

    def __init__(self, model_directory: Path, generator_directory: Path | None) -> None:
        self._checker = ReadabilityChecker(filter(None, (model_directory, generator_directory)))

    def __call__(
        self, items: Sequence[tuple[Row, ExplanationSet]], options: InferenceOptions
    ) -> list[Prediction]:
        """Return each item's prediction, without an id. An unreadable row gets no label."""
        predictions = self.predict_unchecked(items, options)
        rows = (row for row, _ in items)
        return list(map(self._checker.mark_prediction, rows, predictions, strict=True))

    @abstractmethod
    def predict_unchecked(
        self, items: Sequence[tuple[Row, ExplanationSet]], options: InferenceOptions
    ) -> list[Prediction]:
        """Label every row, readable or not, as interventions that erase the context require."""


class LabelPredictor(BasePredictor):
    """A fine-tuned predictor."""

    def __init__(
        self,
        model_directory: Path,
        task: Task,
        config: PredictorConfig,
        device: str,
        generator_directory: Path | None = None,
        *,
        weight_layout: WeightLayout = WeightLayout.ANY,
    ) -> None:
        super().__init__(model_directory, generator_directory)
        preprocessor_class = (
            DirectPreprocessor if config.kind == "direct" else PredictorPreprocessor
        )
        self._preprocessor: DirectPreprocessor | PredictorPreprocessor = preprocessor_class(
            Tokenizer(model_directory), task, config
        )
        # The overlap guard would fill an erased explanation with choices.
        unguarded_config = dataclasses.replace(config, overlap_guard=0)
        self._unguarded_preprocessor = dataclasses.replace(
            self._preprocessor, config=unguarded_config
        )
        self._predictor: DirectPredictor | Predictor
        if config.kind == "direct":
            self._predictor = DirectPredictor(model_directory).to(device).eval()
            use_onednn(self._predictor, weight_layout=weight_layout)
        else:
            self._predictor = Predictor(Encoder(model_directory, pretrained=False), task, config)
            self._predictor.load(model_directory, device, weight_layout)
        self._device = device
        self._task = task

    def predict_unchecked(
        self, items: Sequence[tuple[Row, ExplanationSet]], options: InferenceOptions
    ) -> list[Prediction]:
        rows = [dataclasses.replace(row, label=None) for row, _ in items]
        explanation_sets = [explanation_set for _, explanation_set in items]
        examples = [
            self._preprocessor.build_example(row, explanation_set.texts)
            for row, explanation_set in zip(rows, explanation_sets, strict=True)
        ]
        row_probabilities = self._compute_probabilities(rows, examples)
        is_truncated = [example.truncated for example in examples]
        predictions = list(
            map(create_prediction, row_probabilities, explanation_sets, is_truncated, strict=True)
        )
        decode = self._preprocessor.tokenizer.pretrained.decode
        if options.show_input:
            for prediction, example in zip(predictions, examples, strict=True):
                sequences = (*example.joint_sequences, *example.explanation_sequences)
                prediction["predictor_input"] = [decode(sequence.ids) for sequence in sequences]
        if options.without_explanation:
            erased_examples = [
                self._unguarded_preprocessor.build_example(row, [""] * len(explanation_set.texts))
                for row, explanation_set in zip(rows, explanation_sets, strict=True)
            ]
            erased_probabilities = self._compute_probabilities(rows, erased_examples)
            for prediction, probabilities in zip(predictions, erased_probabilities, strict=True):
                prediction["probabilities_without_explanation"] = probabilities
        return predictions

    def _compute_probabilities(
        self, rows: Sequence[Row], examples: Sequence[PredictorExample]
    ) -> list[dict[str, float]]:
        probability_rows = run_batched(
            lambda batch: self._predictor.compute_logits(batch).softmax(1).tolist(),
            examples,
            self._device,
        )
        return [
            dict(zip(self._task.get_candidates(row), probabilities, strict=False))
            for row, probabilities in zip(rows, probability_rows, strict=True)
        ]


def create_prediction(
    probabilities: dict[str, float], explanation_set: ExplanationSet, is_truncated: bool
) -> Prediction:
    """Return the columns for the most probable label. `is_truncated` refers to the input."""
    label = max(probabilities, key=probabilities.__getitem__)
    completions = explanation_set.explanations
    selected = _select_explanation(completions, list(probabilities).index(label))
    return {
        "label": label,
        "probabilities": probabilities,
        "explanation": selected.text if selected else None,
        "explanations": explanation_set.texts,
        "truncated": any(completion.truncated for completion in completions),
        "explanations_truncated": [completion.truncated for completion in completions],
        "input_truncated": is_truncated or explanation_set.prompt_truncated,
    }


def _select_explanation(explanations: Sequence[Completion], label_index: int) -> Completion | None:
    if len(explanations) > 1:
        return explanations[label_index]
    return explanations[0] if explanations else None
