"""How well predicted probabilities match accuracy."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from dinex.data.schema import Row
from dinex.evaluation.schema import CalibrationBin, CalibrationMetrics
from dinex.inference.schema import AnyPrediction

BIN_COUNT = 10
_MIN_PROBABILITY = 1e-12


def compute_calibration(
    row_predictions: Sequence[tuple[Row, AnyPrediction]],
) -> CalibrationMetrics | None:
    """Return the calibration of the labelled, readable rows, or None if there are none.

    The expected calibration error uses `BIN_COUNT` bins of equal width (Guo et al., 2017).
    """
    bins: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    brier_scores, log_losses = [], []
    for row, prediction in row_predictions:
        if row.label is not None and prediction["label"] is not None:
            probabilities = prediction["probabilities"]
            confidence = probabilities[prediction["label"]]
            bin_index = min(BIN_COUNT - 1, max(0, math.ceil(confidence * BIN_COUNT) - 1))
            bins[bin_index].append((confidence, prediction["label"] == row.label))
            brier_scores.append(
                sum(
                    (probability - (label == row.label)) ** 2
                    for label, probability in probabilities.items()
                )
            )
            log_losses.append(-math.log(max(probabilities[row.label], _MIN_PROBABILITY)))
    if not brier_scores:
        return None
    bin_summaries: list[CalibrationBin] = [
        {
            "rows": len(outcomes),
            "confidence": fmean(confidence for confidence, _ in outcomes),
            "accuracy": fmean(is_correct for _, is_correct in outcomes),
        }
        for _, outcomes in sorted(bins.items())
    ]
    total_error = sum(
        summary["rows"] * abs(summary["confidence"] - summary["accuracy"])
        for summary in bin_summaries
    )
    return {
        "expected_error": total_error / len(brier_scores),
        "brier": fmean(brier_scores),
        "log_loss": fmean(log_losses),
        "bins": bin_summaries,
    }
