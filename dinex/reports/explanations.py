"""Sentences on what a model's explanations are worth, and on its abstention."""

from collections.abc import Iterator

from dinex.evaluation.schema import PredictionMetrics

_MIN_SUPPORTING_FRACTION = 0.5


def format_explanation_metrics(metrics: PredictionMetrics) -> Iterator[tuple[str, str]]:
    """Yield a title and a text for each of these metrics that `metrics` has."""
    if gain := metrics["explanation_gain"]:
        text = (
            f"accuracy {metrics['baselines']['no_explanation']:.1%}, so the explanations add "
            f"{100 * gain['mean']:+.1f} points"
        )
        if interval := gain["interval"]:
            text += f" (95% interval {100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})"
        yield "Without explanations", text
    if fractions := metrics["explanations"]:
        text = ", ".join(f"{check} {fraction:.0%}" for check, fraction in fractions.items())
        if replaced := metrics["explanations_replaced"]:
            text += f"; {replaced:.0%} passed on a later attempt, written for the label"
        yield "Explanation check", text
    if abstention := metrics["abstention"]:
        text = f"answers {abstention['coverage']:.1%} of the rows"
        if abstention["rows"]:
            text += f", with accuracy {abstention['accuracy']:.1%}"
        yield "With abstention", text


def format_explanation_warnings(metrics: PredictionMetrics) -> Iterator[str]:
    """Yield a sentence for each way in which the explanations or the abstention fall short."""
    if gain := metrics["explanation_gain"]:
        if gain["mean"] <= 0:
            yield "The explanations are not helping: the predictor is as accurate without them"
        elif not gain["interval"] or gain["interval"][0] <= 0:
            yield "The explanations may not be helping: their gain is within sampling error"
    fractions = metrics["explanations"]
    if fractions and fractions["supports"] < _MIN_SUPPORTING_FRACTION:
        yield "Most rows have no explanation that supports their label; try a larger generator"
    abstention = metrics["abstention"]
    if abstention and abstention["min_confidence"] > 1:
        yield (
            "The model abstains on every row: no confidence reached predictor.target_accuracy on "
            "the validation rows"
        )
