"""Predict labels, and check explanations, with a frozen entailment model and its linear heads."""

import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinex.data.schema import ExplanationSet, Row, Task
from dinex.inference.label_predictor import BasePredictor, create_prediction
from dinex.inference.review import check_restatements, record_check
from dinex.inference.schema import ExplanationCheck, InferenceOptions, Prediction
from dinex.models.config import PredictorConfig
from dinex.models.linear_heads import (
    BASELINE,
    CONTEXT,
    EXPLANATION,
    RELEVANCE,
    FloatArray,
    load_heads,
)
from dinex.models.networks.entailment import EntailmentEncoder
from dinex.models.preprocessing.entailment import PairExample, PairPreprocessor
from dinex.models.preprocessing.statements import TextPair, create_pairs, get_pair_index
from dinex.models.preprocessing.tokenizer import Tokenizer

# The logit by which an explanation must favour "another row's" to count as unrelated.
_UNRELATED_MARGIN = 1.0


class EncodedPairs(NamedTuple):
    """The sequences of one row, and their (pair, feature) array."""

    examples: list[PairExample]
    features: FloatArray


class PairEncoder:
    """Tokenizes and encodes text pairs with the NLI model in `model_directory`."""

    def __init__(self, model_directory: Path, config: PredictorConfig, device: str) -> None:
        self.preprocessor = PairPreprocessor(Tokenizer(model_directory), config.max_input_tokens)
        self._encoder = EntailmentEncoder(model_directory, device, str(config.precision))
        self._tokenizer_lock = threading.Lock()

    def encode_groups(self, groups: Sequence[Sequence[TextPair]]) -> list[EncodedPairs]:
        """Return the encoding of each of `groups`, which may be empty."""
        with self._tokenizer_lock:
            example_groups = [list(map(self.preprocessor.build_example, pairs)) for pairs in groups]
        vectors = iter(self._encoder.compute_features(list(itertools.chain(*example_groups))))
        return [
            EncodedPairs(examples, np.array(list(itertools.islice(vectors, len(examples)))))
            for examples in example_groups
        ]


class EntailmentModel(BasePredictor):
    """The entailment model and the heads in `model_directory`.

    Its logits are a sum of two terms, of which one reads the row and the other the explanation.
    `generator_directory` holds the tokenizer of a fine-tuned generator, if there is one.
    """

    def __init__(
        self,
        model_directory: Path,
        task: Task,
        config: PredictorConfig,
        device: str,
        generator_directory: Path | None = None,
    ) -> None:
        super().__init__(model_directory, generator_directory)
        self._encoder = PairEncoder(model_directory, config, device)
        self._heads, self._task = load_heads(model_directory), task

    def predict_unchecked(
        self, items: Sequence[tuple[Row, ExplanationSet]], options: InferenceOptions
    ) -> list[Prediction]:
        """Implement `BasePredictor.predict_unchecked`, and check each explanation."""
        groups = []
        for row, explanation_set in items:
            groups.append(create_pairs(self._task, row, None))
            groups.append(self._create_explanation_pairs(row, "".join(explanation_set.texts)))
        encodings = self._encoder.encode_groups(groups)
        return [
            self._predict_row(*item, context, explanation, options)
            for item, context, explanation in zip(
                items, encodings[::2], encodings[1::2], strict=True
            )
        ]

    def check_explanations(
        self, items: Sequence[tuple[Row, str, str]], is_retry: bool = False
    ) -> list[ExplanationCheck]:
        """Implement `CheckFunction`."""
        groups = [self._create_explanation_pairs(row, text) for row, _, text in items]
        return [
            self._check_explanation(*item, encoding.features, is_retry=is_retry)
            for item, encoding in zip(items, self._encoder.encode_groups(groups), strict=True)
        ]

    def _create_explanation_pairs(self, row: Row, explanation: str) -> list[TextPair]:
        return create_pairs(self._task, row, explanation) if explanation else []

    def _predict_row(
        self,
        row: Row,
        explanation_set: ExplanationSet,
        context: EncodedPairs,
        explanation: EncodedPairs,
        options: InferenceOptions,
    ) -> Prediction:
        logits = baseline_logits = self._heads[BASELINE].compute_logits(context.features)
        if explanation.examples:
            logits = self._heads[CONTEXT].compute_logits(context.features)
            logits += self._heads[EXPLANATION].compute_logits(explanation.features)
        examples = [*context.examples, *explanation.examples]
        is_truncated = any(example.truncated for example in examples)
        probabilities = self._to_probabilities(row, logits)
        prediction = create_prediction(probabilities, explanation_set, is_truncated)
        if options.show_input:
            decode = self._encoder.preprocessor.tokenizer.pretrained.decode
            prediction["predictor_input"] = [decode(example.ids) for example in examples]
        if options.without_explanation:
            erased_probabilities = self._to_probabilities(row, baseline_logits)
            prediction["probabilities_without_explanation"] = erased_probabilities
        text, label = prediction["explanation"], str(prediction["label"])
        if text is None:
            return prediction
        check = self._check_explanation(row, label, text, explanation.features, is_retry=False)
        return record_check(prediction, check)

    def _check_explanation(
        self, row: Row, label: str, explanation: str, features: FloatArray, *, is_retry: bool
    ) -> ExplanationCheck:
        if not explanation:
            return "unrelated"
        label_features = features[get_pair_index(self._task, row, label)]
        swapped_logit, gold_logit = self._heads[RELEVANCE].compute_logits(label_features[None])
        if swapped_logit - gold_logit > _UNRELATED_MARGIN:
            return "unrelated"
        supported_index = self._heads[EXPLANATION].compute_logits(features).argmax()
        if self._task.get_candidates(row)[supported_index] != label:
            return "contradicts"
        return check_restatements([(row, label, explanation)], is_retry)[0]

    def _to_probabilities(self, row: Row, logits: FloatArray) -> dict[str, float]:
        weights = np.exp(logits.astype(float) - logits.max())
        probabilities = (weights / weights.sum()).tolist()
        return dict(zip(self._task.get_candidates(row), probabilities, strict=True))
