"""The HTML report of an evaluation, with a searchable error list, and its console summary."""

from collections.abc import Iterator, Sequence

from dinex.data.schema import Row
from dinex.evaluation.schema import EvaluationMetrics, FaithfulnessMetrics
from dinex.inference.schema import AnyPrediction
from dinex.reports.diagnosis import create_diagnosis_context
from dinex.reports.rendering import render_template
from dinex.reports.training_run import format_accuracy


def render_evaluation_report(
    name: str, metrics: EvaluationMetrics, row_predictions: Sequence[tuple[Row, AnyPrediction]]
) -> str:
    """Return the page titled `name`."""
    return render_template(
        "evaluation.html",
        name=name,
        metric_rows=list(_format_metrics(metrics)),
        **create_diagnosis_context(metrics, row_predictions),
    )


def format_evaluation_summary(metrics: EvaluationMetrics) -> str:
    """Return the console text: the accuracy, and then a line for each other metric."""
    lines = (f"{title}: {text}" for title, text in _format_metrics(metrics))
    return "\n".join([format_accuracy(metrics), *lines])


def _format_metrics(metrics: EvaluationMetrics) -> Iterator[tuple[str, str]]:
    for reason, count in {**metrics["skipped"], "no label": metrics["unlabelled_rows"]}.items():
        if count:
            yield "Not scored", f"{count:,} ({reason})"
    if calibration := metrics["calibration"]:
        yield "Calibration error", f"{calibration['expected_error']:.1%}"
    if overlap := metrics["overlap"]:
        scores = f"BLEU {overlap['bleu']:.1f} and chrF {overlap['chrf']:.1f}"
        yield "Overlap with the references", f"{scores}, on {overlap['rows']:,} rows"
        scores = f"BLEU {overlap['input_copy_bleu']:.1f} and chrF {overlap['input_copy_chrf']:.1f}"
        yield "Overlap of a copy of the input", scores
    if diversity := metrics["diversity"]:
        texts, bigrams = diversity["distinct_texts"], diversity["distinct_2"]
        yield (
            "Diversity",
            f"{texts:.1%} of the texts and {bigrams:.1%} of the word pairs are distinct",
        )
    if faithfulness := metrics["faithfulness"]:
        yield from _format_faithfulness(faithfulness)


def _format_faithfulness(metrics: FaithfulnessMetrics) -> Iterator[tuple[str, str]]:
    effects = {
        "With the explanation erased": metrics["erased"],
        "With another row's explanation": metrics["swapped"],
        "From the explanation alone": metrics["explanation_alone"],
    }
    for title, effect in effects.items():
        if effect:
            accuracy = "" if effect["accuracy"] is None else f"accuracy {effect['accuracy']:.1%}; "
            changes = f"{effect['answers_changed']:.1%} of {metrics['rows']:,} answers change"
            yield title, accuracy + changes
    if simulatability := metrics["simulatability"]:
        las = f"{100 * simulatability['las']:+.1f} points"
        if interval := simulatability["las_interval"]:
            las += f" (95% interval {100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})"
        leakage = f"{simulatability['leaking_share']:.1%} of the explanations give the answer away"
        yield "Leakage-adjusted simulatability", f"{las}; {leakage}"
