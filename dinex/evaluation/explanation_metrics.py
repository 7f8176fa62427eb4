"""Whether a model's explanations pass their check and improve its accuracy, and its abstention."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import get_args

from dinex.data.schema import Row
from dinex.evaluation.accuracy import compute_accuracy
from dinex.evaluation.intervals import compute_mean_interval
from dinex.evaluation.schema import AbstentionMetrics, PredictionMetrics
from dinex.inference.schema import ExplanationCheck, Prediction


def add_explanation_metrics(
    metrics: PredictionMetrics,
    row_predictions: Sequence[tuple[Row, Prediction]],
    baseline_labels: Iterable[str | None] | None,
    min_confidence: float,
) -> None:
    """Set the keys of `ExplanationMetrics`, and `baselines.no_explanation`, in `metrics`.

    `baseline_labels` are those of the same predictor without explanations, if there is one.
    """
    checks = Counter(prediction.get("explanation_check") for _, prediction in row_predictions)
    checked_count = checks.total() - checks[None]
    if checked_count:
        metrics["explanations"] = {
            check: checks[check] / checked_count for check in get_args(ExplanationCheck)
        }
        attempts = (prediction.get("explanation_attempt") or 1 for _, prediction in row_predictions)
        metrics["explanations_replaced"] = sum(attempt > 1 for attempt in attempts) / checked_count
    if min_confidence and metrics["rows"]:
        metrics["abstention"] = _compute_abstention(row_predictions, min_confidence)
    metrics["baselines"]["no_explanation"] = None
    if baseline_labels is not None and metrics["rows"]:
        outcomes = [
            (row.label == prediction["label"], row.label == baseline_label)
            for (row, prediction), baseline_label in zip(
                row_predictions, baseline_labels, strict=True
            )
            if row.label is not None
        ]
        gains = [is_correct - is_baseline_correct for is_correct, is_baseline_correct in outcomes]
        metrics["baselines"]["no_explanation"] = fmean(is_correct for _, is_correct in outcomes)
        metrics["explanation_gain"] = {
            "mean": fmean(gains),
            "interval": compute_mean_interval(gains),
        }


def get_baseline_label(prediction: Prediction) -> str | None:
    """Return the most probable label with the explanation erased, or None for an unreadable row."""
    probabilities = prediction["probabilities_without_explanation"]
    return max(probabilities, key=probabilities.__getitem__, default=None)


def remove_baseline(prediction: Prediction) -> Prediction:
    """Return `prediction` without the column that only `get_baseline_label` needs."""
    result = prediction.copy()
    result.pop("probabilities_without_explanation", None)
    return result


def _compute_abstention(
    row_predictions: Sequence[tuple[Row, Prediction]], min_confidence: float
) -> AbstentionMetrics:
    labelled_count, is_correct = 0, []
    for row, prediction in row_predictions:
        if row.label is not None:
            labelled_count += 1
            if prediction["label"] is not None and not prediction["abstained"]:
                is_correct.append(row.label == prediction["label"])
    return {
        "min_confidence": min_confidence,
        "coverage": len(is_correct) / labelled_count,
        **compute_accuracy(is_correct),
    }
