"""The self-contained HTML report and the console summary of an `explain` job."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from dinex.evaluation.schema import PredictionMetrics, RunMetrics
from dinex.inference.schema import RowPrediction
from dinex.reports.augmentation import create_template_context
from dinex.reports.diagnosis import create_diagnosis_context
from dinex.reports.explanations import format_explanation_metrics
from dinex.reports.rendering import format_percent, format_single_line, render_template
from dinex.reports.warnings import format_warnings

MAX_REPORT_EXAMPLES = 10
MAX_CONSOLE_EXAMPLES = 3
TRUNCATION_SUFFIX = " [cut off]"


def render_run_report(
    name: str,
    metrics: RunMetrics,
    row_predictions: Sequence[RowPrediction],
    examples: Mapping[str, Any],
    **template_context: Any,
) -> str:
    """Return the page titled `name`. `examples` has sample rows for each augmentation method.

    `template_context` may have `models` by role, and the variables of annotation.html.
    """
    answers = (pair for pair in row_predictions if pair[0].label in (None, pair[1]["label"]))
    return render_template(
        "run.html",
        name=name,
        answers=list(itertools.islice(answers, MAX_REPORT_EXAMPLES)),
        **create_diagnosis_context(metrics, row_predictions),
        **create_template_context(metrics.get("augmentation", {}), examples),
        **template_context,
    )


def format_run_summary(metrics: RunMetrics, row_predictions: Sequence[RowPrediction]) -> str:
    """Return the console text: the first few `row_predictions`, and then the accuracy."""
    lines = []
    for row, prediction in row_predictions[:MAX_CONSOLE_EXAMPLES]:
        label = prediction["label"]
        correction = "" if row.label in (None, label) else f", but the label is {row.label}"
        fields = dict(row.fields) | ({"choices": " | ".join(row.choices)} if row.choices else {})
        if label is None:
            fields["answer"] = f"none: {prediction['unreadable_reason']}"
        else:
            fields["answer"] = f"{label} ({prediction['probabilities'][label]:.0%}){correction}"
            if prediction["abstained"]:
                fields["answer"] += " [abstained]"
        if (explanation := prediction["explanation"]) is not None:
            fields["because"] = format_single_line(explanation)
            read_texts = dict(
                zip(prediction["explanations"], prediction["explanations_truncated"], strict=True)
            )
            if read_texts.get(explanation, prediction["truncated"]):
                fields["because"] += TRUNCATION_SUFFIX
        elif check := prediction.get("explanation_check"):
            fields["because"] = f"(no explanation passed the check: {check})"
        for name, text in fields.items():
            lines.append(f"{name:>10}  {text if name == 'because' else format_single_line(text)}")
        lines.append("")
    return "\n".join([*lines, format_accuracy(metrics)])


def format_accuracy(metrics: PredictionMetrics) -> str:
    """Return the accuracy beside its baselines, with a further line for each warning."""
    interval, agreement = metrics["accuracy_interval"], metrics["agreement"]
    if interval is None and agreement:
        lines = []
    elif interval is None:
        lines = [
            f"Predicted {metrics['unlabelled_rows']:,} test rows, which have no labels to score"
        ]
    else:
        low, high = interval
        baselines = metrics["baselines"]
        lines = [
            f"Accuracy {metrics['accuracy']:.1%} on {metrics['rows']:,} test rows "
            f"(95% interval {low:.1%} to {high:.1%}; chance {format_percent(metrics['chance'])})",
            f"Macro-F1 {metrics['macro_f1']:.1%}; the majority-class baseline has accuracy "
            f"{baselines['majority_class']:.1%} and macro-F1 "
            f"{baselines['majority_class_macro_f1']:.1%}",
        ]
    if agreement:
        low, high = agreement["interval"]
        lines.append(
            f"Agreement with the teacher {agreement['agreement']:.1%} on {agreement['rows']:,} "
            f"test rows that have only a model's label (95% interval {low:.1%} to {high:.1%})"
        )
    unseen = metrics.get("unseen")
    if unseen and unseen["rows"]:
        lines.append(
            f"{unseen['accuracy']:.1%} on the {unseen['rows']:,} that Flan-T5 was not trained on"
        )
    lines += [f"{title}: {text}" for title, text in format_explanation_metrics(metrics)]
    return "\n".join([*lines, *format_warnings(metrics)])
