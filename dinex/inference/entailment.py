"""Score semantic equivalence as bidirectional entailment, with a pretrained NLI model."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification

from dinex.errors import InputError
from dinex.models.labels import find_entailment_label
from dinex.models.networks.encoder import get_max_input_tokens
from dinex.models.networks.entailment import restrict_relative_positions
from dinex.models.ops.batching import pad_sequences, run_batched
from dinex.models.ops.onednn import use_onednn
from dinex.models.preprocessing.predictor import TokenSequence
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.pretrained import load_pretrained

Pair = tuple[str, str]
_PREMISE = "A brown dog is running across a field."
_ENTAILED_HYPOTHESIS, _CONTRADICTED_HYPOTHESIS = (
    "An animal is outdoors.",
    "The dog is asleep on a sofa.",
)


class EntailmentScorer:
    """The NLI model in `model_directory`. `name` identifies it in error messages."""

    def __init__(self, model_directory: Path, device: str, name: str) -> None:
        self._tokenizer = Tokenizer(model_directory).pretrained
        self._network: Any = load_pretrained(
            AutoModelForSequenceClassification, model_directory, name=name
        ).to(device)
        self._entailment_index = find_entailment_label(self._network.config, name)
        restrict_relative_positions(self._network)
        use_onednn(self._network)
        self._device, self._lock = device, threading.Lock()
        entailed_score, contradicted_score = self.compute_probabilities(
            [(_PREMISE, _ENTAILED_HYPOTHESIS), (_PREMISE, _CONTRADICTED_HYPOTHESIS)]
        )
        if not entailed_score > 0.5 > contradicted_score:
            raise InputError(
                f"{name} cannot check meaning: its entailment probability is {entailed_score:.2f} "
                f"for a known entailment and {contradicted_score:.2f} for a known contradiction. "
                "Its labels may be misnamed."
            )

    def score_bidirectionally(self, pairs: Sequence[Pair], min_score: float) -> list[float]:
        """Return the lower of each pair's forward and reverse entailment probabilities.

        The reverse direction is skipped if the forward probability is below `min_score`.
        """
        with self._lock:
            scores = self.compute_probabilities(pairs)
            passed_indices = [index for index, score in enumerate(scores) if score >= min_score]
            reverse_scores = self.compute_probabilities(
                [(pairs[index][1], pairs[index][0]) for index in passed_indices]
            )
        for index, score in zip(passed_indices, reverse_scores, strict=True):
            scores[index] = min(scores[index], score)
        return scores

    def compute_probabilities(self, pairs: Sequence[Pair]) -> list[float]:
        """Return the entailment probability of each (premise, hypothesis) in `pairs`."""
        if not pairs:
            return []
        encoded = self._tokenizer(
            *map(list, zip(*pairs, strict=True)),
            split_special_tokens=True,
            truncation=True,
            max_length=get_max_input_tokens(self._network.config),
            return_token_type_ids=True,
        )
        sequences = list(
            map(TokenSequence, encoded["input_ids"], encoded["token_type_ids"], strict=True)
        )
        return run_batched(
            self._score_batch, sequences, self._device, budget_divisor=2, reentrant=False
        )

    def _score_batch(self, batch: list[TokenSequence]) -> list[float]:
        ids, attention_mask = pad_sequences(
            [sequence.ids for sequence in batch], self._tokenizer.pad_token_id, self._device
        )
        inputs = {"input_ids": ids, "attention_mask": attention_mask}
        if getattr(self._network.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = pad_sequences(
                [sequence.segments for sequence in batch], 0, self._device
            )[0]
        return list(self._network(**inputs).logits.softmax(1)[:, self._entailment_index].tolist())
