"""Fit a predictor's temperature, and its abstention threshold, on validation rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dinex.inference.calibration import scale_probabilities
from dinex.models.config import Calibration

# A weight of 0 would make all labels equally probable.
_MIN_WEIGHT = 0.01
_PRIOR_WEIGHT = 0.5
_MIN_PROBABILITY = 1e-30
# No confidence reaches it, so the model abstains on every row.
UNREACHABLE_CONFIDENCE = math.nextafter(1, 2)


def fit_calibration(
    row_probabilities: Sequence[dict[str, float]],
    labels: Sequence[str],
    target_accuracy: float | None,
    *,
    fits_temperature: bool,
) -> Calibration:
    """Fit to validation rows. An unreadable row has empty probabilities, and is ignored."""
    rows = [pair for pair in zip(row_probabilities, labels, strict=True) if pair[0]]
    temperature = 1.0
    if fits_temperature and rows:
        row_logits = [
            [np.log(np.maximum(list(probabilities.values()), _MIN_PROBABILITY))]
            for probabilities, _ in rows
        ]
        label_indices = [list(probabilities).index(label) for probabilities, label in rows]
        temperature = 1 / fit_logit_weights(row_logits, label_indices)[0]
    if target_accuracy is None:
        return Calibration(temperature)
    outcomes = []
    for probabilities, label in rows:
        scaled = scale_probabilities(probabilities, temperature)
        predicted_label = max(scaled, key=scaled.__getitem__)
        outcomes.append((scaled[predicted_label], predicted_label == label))
    return Calibration(temperature, select_min_confidence(outcomes, target_accuracy))


def fit_logit_weights(row_logits: Sequence[Any], labels: Sequence[int]) -> list[float]:
    """Return the positive weight of each source whose weighted sum has the least log loss.

    `row_logits` has a (source, candidate) array for each row. One source's weight is an inverse
    temperature. Labels are smoothed as in Platt scaling, so that a few rows without an error do not
    yield certainty.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    source_count, candidate_count = len(row_logits[0]), max(len(logits[0]) for logits in row_logits)
    padded_logits = np.zeros((len(labels), source_count, candidate_count))
    targets = np.zeros((len(labels), candidate_count))
    smoothing = 1 / (len(labels) + 2)
    for index, (logits, label) in enumerate(zip(row_logits, labels, strict=True)):
        count = len(logits[0])
        padded_logits[index, :, :count] = logits
        targets[index, :count] = smoothing / max(count - 1, 1)
        targets[index, label] = 1 - smoothing if count > 1 else 1
    is_candidate = targets > 0

    def compute_loss(weights: Any) -> float:
        scores = log_softmax(np.where(is_candidate, weights @ padded_logits, -np.inf), axis=1)
        penalty = np.square(weights - _PRIOR_WEIGHT).sum() / 2
        return float(penalty - targets[is_candidate] @ scores[is_candidate])

    initial_weights = np.full(source_count, _PRIOR_WEIGHT)
    result = minimize(compute_loss, initial_weights, bounds=[(_MIN_WEIGHT, None)] * source_count)
    return list(map(float, result.x))


def select_min_confidence(outcomes: Sequence[tuple[float, bool]], target_accuracy: float) -> float:
    """Return the lowest threshold at which the rows at or above it reach `target_accuracy`.

    `outcomes` are (calibrated confidence, is_correct). Their mean confidence must reach the target
    too, since the lowest threshold that passes on accuracy alone tends to have passed by chance.
    """
    ranked_outcomes = sorted(outcomes, reverse=True)
    threshold, confidence_sum, correct_count = UNREACHABLE_CONFIDENCE, 0.0, 0
    for count, (confidence, is_correct) in enumerate(ranked_outcomes, 1):
        confidence_sum += confidence
        correct_count += is_correct
        has_tie = count < len(ranked_outcomes) and ranked_outcomes[count][0] == confidence
        if not has_tie and min(confidence_sum, correct_count) >= target_accuracy * count:
            threshold = confidence
    return threshold
