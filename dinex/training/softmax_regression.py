"""Fit a linear head by regularized softmax regression, with cross-validated hyperparameters.

Shapes: N rows, P pairs of a row, F features, O outputs for each pair, C candidates (P times O).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from dinex.models.linear_heads import SCALAR_FEATURE_COUNT, FloatArray, LinearHead, get_hidden_size

_FOLD_COUNT, _MAX_SEARCH_ROWS, _MAX_ITERATIONS = 3, 1500, 100
# The standard deviation of the prior on a weight, for the last and for the middle layer's features.
# Zero leaves out those features.
_DENSE_SCALES = (
    (0.0, 0.0),
    (0.05, 0.0),
    (0.15, 0.0),
    (0.05, 0.05),
    (0.15, 0.15),
    (0.0, 0.15),
    (0.05, 0.5),
)
_SCALAR_SCALE, _BIAS_SCALE = 2.0, 3.0
_MIN_DEVIATION = 1e-3


@dataclass(frozen=True)
class _Examples:
    features_NPF: FloatArray
    """Standardized, with a last feature of 1 for the bias."""
    padding_NC: FloatArray
    """Negative infinity for the candidates that a row lacks, and otherwise 0."""
    labels_N: Any

    def select_rows(self, indices: Any) -> _Examples:
        return _Examples(
            self.features_NPF[indices], self.padding_NC[indices], self.labels_N[indices]
        )

    def compute_log_probabilities(self, weight_FO: FloatArray) -> Any:
        logits = self.features_NPF.reshape(-1, len(weight_FO)) @ weight_FO
        return log_softmax(logits.reshape(self.padding_NC.shape) + self.padding_NC, axis=1)


def fit_head(
    row_features: Sequence[FloatArray], labels: Sequence[int], output_count: int
) -> tuple[LinearHead, float | None]:
    """Return the head and its cross-validated accuracy, which is None for too few rows.

    `row_features` has a (pair, feature) array for each row, and `labels` each row's candidate.
    """
    all_pairs = np.concatenate(row_features, dtype=np.float32)
    mean_F, deviation_F = all_pairs.mean(0), np.maximum(all_pairs.std(0), _MIN_DEVIATION)
    del all_pairs
    row_count, pair_count = len(row_features), max(map(len, row_features))
    features_NPF = np.ones((row_count, pair_count, len(mean_F) + 1), np.float32)
    padding_NC = np.full((row_count, pair_count * output_count), -np.inf, np.float32)
    for index, features in enumerate(row_features):
        features_NPF[index, : len(features), :-1] = (features - mean_F) / deviation_F
        padding_NC[index, : len(features) * output_count] = 0
    examples = _Examples(features_NPF, padding_NC, np.array(labels))
    dense_scales, accuracy = _select_dense_scales(examples)
    weight_FO = _fit_weight(examples, dense_scales)
    weight = weight_FO[:-1] / deviation_F[:, None]
    return LinearHead(weight, weight_FO[-1] - mean_F @ weight), accuracy


def _select_dense_scales(examples: _Examples) -> tuple[tuple[float, float], float | None]:
    """Return the entry of `_DENSE_SCALES` with the least held-out log loss, and its accuracy."""
    row_count = len(examples.labels_N)
    if row_count < _FOLD_COUNT:
        return _DENSE_SCALES[0], None
    indices = np.random.default_rng(0).permutation(row_count)[:_MAX_SEARCH_ROWS]
    losses, correct_counts = np.zeros((2, len(_DENSE_SCALES)))
    for held_out_indices in np.array_split(indices, _FOLD_COUNT):
        train = examples.select_rows(np.setdiff1d(indices, held_out_indices))
        held_out = examples.select_rows(held_out_indices)
        for index, scales in enumerate(_DENSE_SCALES):
            scores_NC = held_out.compute_log_probabilities(_fit_weight(train, scales))
            losses[index] -= np.take_along_axis(scores_NC, held_out.labels_N[:, None], 1).sum()
            correct_counts[index] += (scores_NC.argmax(1) == held_out.labels_N).sum()
    best_index = int(losses.argmin())
    return _DENSE_SCALES[best_index], float(correct_counts[best_index] / len(indices))


def _fit_weight(examples: _Examples, dense_scales: tuple[float, float]) -> FloatArray:
    """Return the maximum a posteriori weight, under independent normal priors."""
    row_count, pair_count, feature_count = examples.features_NPF.shape
    output_count = examples.padding_NC.shape[1] // pair_count
    hidden_size = get_hidden_size(feature_count - 1)
    scales_F1 = np.repeat(
        [_SCALAR_SCALE, *dense_scales, _BIAS_SCALE],
        [SCALAR_FEATURE_COUNT, hidden_size, 2 * hidden_size, 1],
    )[:, None]
    flat_features = examples.features_NPF.reshape(-1, feature_count)
    label_positions = np.arange(row_count), examples.labels_N

    def to_weight(parameters: Any) -> FloatArray:
        return np.asarray(parameters.reshape(-1, output_count) * scales_F1, np.float32)

    def compute_loss(parameters: Any) -> tuple[float, Any]:
        scores_NC = examples.compute_log_probabilities(to_weight(parameters))
        errors_NC = np.exp(scores_NC)
        errors_NC[label_positions] -= 1
        gradient_FO = flat_features.T @ errors_NC.reshape(-1, output_count) * scales_F1
        loss = parameters @ parameters / 2 - scores_NC[label_positions].sum(dtype=float)
        return loss, parameters + gradient_FO.ravel()

    result = minimize(
        compute_loss,
        np.zeros(feature_count * output_count),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-6},
    )
    return to_weight(result.x)
