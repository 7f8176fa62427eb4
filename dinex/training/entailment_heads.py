"""Fit the heads of an entailment predictor or checker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from dinex.data.schema import Row, Task
from dinex.models.linear_heads import (
    BASELINE,
    CONTEXT,
    EXPLANATION,
    RELEVANCE,
    FloatArray,
    LinearHead,
    get_hidden_size,
)
from dinex.models.preprocessing.statements import get_pair_index, has_statement_per_candidate
from dinex.training.calibration import fit_logit_weights
from dinex.training.softmax_regression import fit_head


class HeadFitter:
    """Collects `heads`, and a `summary` for metrics.json. Features are given for each row."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._output_count = 1 if has_statement_per_candidate(task) else len(task.labels)
        self.heads: dict[str, LinearHead] = {}
        self.summary: dict[str, Any] = {"cross_validated_accuracy": {}}

    def fit_context_head(self, features: Sequence[FloatArray], labels: Sequence[int]) -> None:
        self._fit_head(CONTEXT, features, labels, self._output_count)

    def fit_explanation_heads(
        self,
        rows: Sequence[Row],
        gold_features: Sequence[FloatArray],
        swapped_features: Sequence[FloatArray],
    ) -> None:
        """`gold_features` are those of `rows`, and `swapped_features` have one pair each."""
        task = self._task
        labels = [task.get_candidates(row).index(str(row.label)) for row in rows]
        explanation_features = list(map(_erase_hypothesis_mean, gold_features))
        self._fit_head(EXPLANATION, explanation_features, labels, self._output_count)
        gold_indices = np.linspace(0, len(rows) - 1, len(swapped_features), dtype=int).tolist()
        unswapped_features = [
            gold_features[index][None, get_pair_index(task, rows[index], str(rows[index].label))]
            for index in gold_indices
        ]
        is_unswapped = [0] * len(swapped_features) + [1] * len(unswapped_features)
        self._fit_head(RELEVANCE, [*swapped_features, *unswapped_features], is_unswapped, 2)

    def fit_weights(
        self,
        context_features: Sequence[FloatArray],
        explanation_features: Sequence[FloatArray] | None,
        labels: Sequence[int],
    ) -> list[list[float]]:
        """Scale the heads to fit validation rows, and return those rows' probabilities.

        A row without an explanation has empty `explanation_features`, and uses the baseline.
        """
        heads = self.heads
        context_logits = list(map(heads[CONTEXT].compute_logits, context_features))
        (baseline_weight,) = fit_logit_weights([[logits] for logits in context_logits], labels)
        heads[BASELINE] = heads[CONTEXT].scale_logits(baseline_weight)
        row_logits = [baseline_weight * logits for logits in context_logits]
        logit_pairs = {
            index: np.stack([context_logits[index], heads[EXPLANATION].compute_logits(features)])
            for index, features in enumerate(explanation_features or ())
            if len(features)
        }
        if logit_pairs:
            explained_labels = [labels[index] for index in logit_pairs]
            weights = fit_logit_weights(list(logit_pairs.values()), explained_labels)
            self.summary["weights"] = dict(zip((CONTEXT, EXPLANATION), weights, strict=True))
            for name, weight in self.summary["weights"].items():
                heads[name] = heads[name].scale_logits(weight)
            for index, logits in logit_pairs.items():
                row_logits[index] = weights @ logits
        return [softmax(logits.astype(float)).tolist() for logits in row_logits]

    def _fit_head(
        self, name: str, features: Sequence[FloatArray], labels: Sequence[int], output_count: int
    ) -> None:
        self.heads[name], accuracy = fit_head(features, labels, output_count)
        self.summary["cross_validated_accuracy"][name] = accuracy


def _erase_hypothesis_mean(features: FloatArray) -> FloatArray:
    """A head that read the row's own text would find support for its label in any explanation."""
    erased_features = features.copy()
    erased_features[:, -get_hidden_size(features.shape[1]) :] = 0
    return erased_features
