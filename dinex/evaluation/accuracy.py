"""Accuracy and the other metrics of predicted labels."""

from collections.abc import Iterable, Sequence

from dinex.data.sampling import compute_fingerprint
from dinex.data.schema import Row
from dinex.evaluation.calibration import compute_calibration
from dinex.evaluation.classification import compute_class_metrics
from dinex.evaluation.intervals import compute_wilson_interval
from dinex.evaluation.schema import (
    AccuracyMetrics,
    AgreementMetrics,
    ContaminationMetrics,
    PredictionMetrics,
)
from dinex.inference.schema import AnyPrediction


def compute_prediction_metrics(
    rows: Sequence[Row],
    predictions: Sequence[AnyPrediction],
    train_rows: Iterable[Row] | None,
    teacher_labels: Sequence[str | None] = (),
) -> PredictionMetrics:
    """Score the labelled `rows`. An unreadable row counts as incorrect.

    If `train_rows` is not None, the result also counts the `rows` that duplicate one of them.
    `teacher_labels` is empty, or has each row's model-written label, for `agreement`.
    """
    duplicate_fingerprints = set(map(compute_fingerprint, rows)).intersection(
        map(compute_fingerprint, train_rows or ())
    )
    labelled_pairs = [
        (row, prediction)
        for row, prediction in zip(rows, predictions, strict=True)
        if row.label is not None
    ]
    is_correct = [row.label == prediction["label"] for row, prediction in labelled_pairs]
    contamination_metrics: ContaminationMetrics = {}
    if train_rows is not None:
        is_novel_row_correct = [
            row.label == prediction["label"]
            for row, prediction in labelled_pairs
            if compute_fingerprint(row) not in duplicate_fingerprints
        ]
        contamination_metrics = {
            "rows_repeating_train": len(is_correct) - len(is_novel_row_correct),
            "accuracy_without_repeats": _compute_mean(is_novel_row_correct),
        }
    candidate_counts = [len(prediction["probabilities"]) for _, prediction in labelled_pairs]
    return {
        **compute_accuracy(is_correct),
        "chance": _compute_mean([1 / count for count in candidate_counts if count]),
        **compute_class_metrics((row, prediction["label"]) for row, prediction in labelled_pairs),
        **contamination_metrics,
        "unlabelled_rows": len(rows) - len(is_correct),
        "unreadable_rows": sum(prediction["label"] is None for prediction in predictions),
        "truncated_explanations": sum(
            prediction["truncated"] for prediction in predictions if "truncated" in prediction
        ),
        "truncated_inputs": sum(prediction["input_truncated"] for prediction in predictions),
        "calibration": compute_calibration(labelled_pairs),
        "explanations": None,
        "explanations_replaced": None,
        "explanation_gain": None,
        "abstention": None,
        "agreement": _compute_agreement(teacher_labels, predictions),
    }


def _compute_agreement(
    teacher_labels: Sequence[str | None], predictions: Sequence[AnyPrediction]
) -> AgreementMetrics | None:
    is_agreeing = [
        label == prediction["label"]
        for label, prediction in zip(teacher_labels, predictions, strict=False)
        if label is not None
    ]
    if not is_agreeing:
        return None
    count, row_count = sum(is_agreeing), len(is_agreeing)
    interval = compute_wilson_interval(count, row_count)
    return {"agreement": count / row_count, "rows": row_count, "interval": interval}


def compute_accuracy(is_correct: Sequence[bool]) -> AccuracyMetrics:
    """Return the mean of `is_correct`, which has one value per row, and its Wilson interval."""
    interval = compute_wilson_interval(sum(is_correct), len(is_correct)) if is_correct else None
    return {
        "accuracy": _compute_mean(is_correct),
        "rows": len(is_correct),
        "accuracy_interval": interval,
    }


def _compute_mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
