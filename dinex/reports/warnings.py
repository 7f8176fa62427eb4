"""Warnings that qualify an accuracy: trivial predictions, and unreadable or truncated input."""

from collections.abc import Iterator

from dinex.evaluation.schema import PredictionMetrics
from dinex.inference.input_counts import InputCounts
from dinex.reports.explanations import format_explanation_warnings
from dinex.reports.rendering import format_single_line

_MAX_LISTED_CLASSES = 5


def format_warnings(metrics: PredictionMetrics) -> list[str]:
    """Return the sentences that the console and the report show beside the accuracy."""
    input_counts = InputCounts(
        row_count=metrics["rows"] + metrics["unlabelled_rows"],
        unreadable_count=metrics["unreadable_rows"],
        truncated_count=metrics["truncated_inputs"],
    )
    return [
        *_format_verdict(metrics),
        *format_explanation_warnings(metrics),
        *input_counts.format_notices(),
    ]


def _format_verdict(metrics: PredictionMetrics) -> Iterator[str]:
    classes, accuracy = metrics["classes"], metrics["accuracy"]
    baseline = metrics["baselines"]["majority_class"]
    predicted_names = [name for name, counts in classes.items() if counts["predicted"]]
    if not predicted_names or accuracy is None or baseline is None:
        return
    if metrics["learned_nothing"] and len(predicted_names) == 1:
        label = _quote_label(predicted_names[0])
        yield f"The model learned nothing: it predicts {label} for every row"
        return
    if metrics["learned_nothing"]:
        yield (
            "The model learned nothing that these rows show: its predictions match the labels "
            "no better than shuffled predictions would"
        )
        return
    if baseline == 1:
        yield "These rows all have one label, so they cannot show that the model learned anything"
        return
    if metrics["learned_nothing"] is None:
        yield "These rows are too few to show that the model is better than guessing"
    elif accuracy <= baseline:
        yield "The accuracy is no higher than that of always predicting the most frequent label"
    missed_names = [
        name for name, counts in classes.items() if counts["rows"] and not counts["correct"]
    ]
    if missed_names:
        listed = ", ".join(map(_quote_label, missed_names[:_MAX_LISTED_CLASSES]))
        yield f"{len(missed_names):,} of the labels had no correct prediction, such as {listed}"


def _quote_label(class_name: str) -> str:
    return f"'{format_single_line(class_name)}'"
