"""What every model's report says about its predictions: whether they are good, and where not."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

from dinex.data.schema import Row
from dinex.evaluation.classification import get_class_name
from dinex.evaluation.schema import PredictionMetrics
from dinex.inference.schema import AnyPrediction
from dinex.reports.explanations import format_explanation_metrics
from dinex.reports.warnings import format_warnings

# A browser lays out this many cards in a few seconds.
MAX_REPORTED_ERRORS = 5000
_MAX_MATRIX_CLASSES = 20


def create_diagnosis_context(
    metrics: PredictionMetrics, row_predictions: Sequence[tuple[Row, AnyPrediction]]
) -> dict[str, Any]:
    """Return the variables of verdict.html, diagnosis.html and mistakes.html."""
    pair_counts: Counter[tuple[str, str]] = Counter()
    confidences, is_correct = [], []
    for row, prediction in row_predictions:
        if row.label is not None and (label := prediction["label"]) is not None:
            pair_counts[get_class_name(row, row.label), get_class_name(row, label)] += 1
            confidences.append(_get_confidence(prediction))
            is_correct.append(label == row.label)
    classes = metrics["classes"]
    largest_classes = heapq.nlargest(
        _MAX_MATRIX_CLASSES, classes, lambda name: classes[name]["rows"]
    )
    errors = (pair for pair in row_predictions if pair[0].label not in (None, pair[1]["label"]))
    return {
        "metrics": metrics,
        "verdict": _format_verdict(metrics),
        "warnings": format_warnings(metrics),
        "explanation_rows": list(format_explanation_metrics(metrics)),
        "matrix_classes": sorted(largest_classes),
        "pair_counts": pair_counts,
        "confidences": confidences,
        "is_correct": is_correct,
        "errors": heapq.nlargest(
            MAX_REPORTED_ERRORS, errors, lambda pair: _get_confidence(pair[1])
        ),
        "error_count": metrics["rows"] - sum(is_correct),
    }


def _get_confidence(prediction: AnyPrediction) -> float:
    return max(prediction["probabilities"].values(), default=0)


def _format_verdict(metrics: PredictionMetrics) -> str | None:
    accuracy, interval = metrics["accuracy"], metrics["accuracy_interval"]
    baseline = metrics["baselines"]["majority_class"]
    if accuracy is None or interval is None or baseline is None:
        return None
    points = f"{100 * (accuracy - baseline):.1f} points"
    if interval[0] > baseline:
        return f"The model beats always giving the most frequent answer, by {points}"
    if accuracy > baseline:
        return (
            f"The model's lead of {points} over the most frequent answer is within sampling error"
        )
    return "The model does not beat always giving the most frequent answer"
