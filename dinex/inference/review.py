"""Check each prediction's explanation against its label, and replace one that fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dinex.data.novelty import is_restatement
from dinex.data.schema import Row
from dinex.inference.explainer import Explainer
from dinex.inference.schema import ExplanationCheck, Prediction, RowPrediction

# Takes (row, label, explanation) items, and whether the explanations were written for the labels.
CheckFunction = Callable[[Sequence[tuple[Row, str, str]], bool], list[ExplanationCheck]]


@dataclass(frozen=True)
class ExplanationReviewer:
    """Applies `check_explanations`, and asks `explainer` for up to `max_attempts` - 1 others.

    A later attempt is generated for the predicted label. That makes it no evidence for the label,
    so it never changes the label or the probabilities.
    """

    check_explanations: CheckFunction
    explainer: Explainer
    max_attempts: int

    def __call__(self, items: Sequence[RowPrediction], *, can_retry: bool) -> list[Prediction]:
        """Return the predictions of `items`, each with an explanation that passed or with None."""
        rows = [row for row, _ in items]
        predictions = [prediction for _, prediction in items]
        labels = [str(prediction["label"]) for prediction in predictions]
        unchecked_texts = {
            index: prediction["explanation"]
            for index, prediction in enumerate(predictions)
            if prediction["explanation"] is not None and "explanation_check" not in prediction
        }
        checks = self.check_explanations(
            [(rows[index], labels[index], text) for index, text in unchecked_texts.items()], False
        )
        for index, check in zip(unchecked_texts, checks, strict=True):
            predictions[index] = record_check(predictions[index], check)
        attempt_count = min(self.max_attempts, self.explainer.attempt_count) if can_retry else 1
        for attempt in range(2, attempt_count + 1):
            indices = [index for index, value in enumerate(predictions) if needs_review(value)]
            if not indices:
                break
            requests = [(rows[index], labels[index]) for index in indices]
            completions = self.explainer.explain_labels(requests, attempt)
            checks = self.check_explanations(
                [
                    (row, label, completion.text)
                    for (row, label), completion in zip(requests, completions, strict=True)
                ],
                True,
            )
            for index, completion, check in zip(indices, completions, checks, strict=True):
                if check == "supports":
                    prediction = record_check(predictions[index], check, attempt)
                    prediction["explanation"] = completion.text
                    prediction["truncated"] |= completion.truncated
                    predictions[index] = prediction
        return predictions


def check_restatements(
    items: Sequence[tuple[Row, str, str]], is_retry: bool
) -> list[ExplanationCheck]:
    """The `CheckFunction` that compares words, and needs no model."""
    return [
        "restates" if is_restatement(explanation, row, label, is_retry=is_retry) else "supports"
        for row, label, explanation in items
    ]


def needs_review(prediction: Prediction) -> bool:
    """Return whether `prediction` has a label, and no explanation that passed the check."""
    return prediction["label"] is not None and prediction.get("explanation_check") != "supports"


def record_check(prediction: Prediction, check: ExplanationCheck, attempt: int = 1) -> Prediction:
    """Return a copy of `prediction` with the result `check`. A failed explanation is removed."""
    result = prediction.copy()
    result["explanation_check"], result["explanation_attempt"] = check, attempt
    if check != "supports":
        result["explanation"] = result["explanation_attempt"] = None
    return result
