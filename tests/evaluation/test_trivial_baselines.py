"""Accuracy comes with macro-F1, the majority-class baseline, and a verdict in plain words."""

import random

import pytest

from dinex.data.schema import Row
from dinex.evaluation.accuracy import compute_prediction_metrics
from dinex.evaluation.text_metrics import compute_quality_metrics
from dinex.reports.evaluation import format_evaluation_summary, render_evaluation_report
from dinex.reports.training_run import format_run_summary, render_run_report


def create_prediction(label, labels="abc", *, truncated=False):
    return {
        "label": label,
        "probabilities": {name: 0.8 if name == label else 0.1 for name in labels} if label else {},
        "abstained": False,
        "explanation": None,
        "explanations": [],
        "input_truncated": truncated,
        "input_unreadable": label is None,
        "unreadable_reason": None if label else "field 'text' is empty",
    }


def render_results(labels, predicted_labels, **options):
    """Return the metrics, and the console text and page of both `run` and `evaluate`."""
    rows = [
        Row(str(index), {"text": f"Row {index}"}, (), label) for index, label in enumerate(labels)
    ]
    predictions = [create_prediction(label, **options) for label in predicted_labels]
    pairs = list(zip(rows, predictions, strict=True))
    metrics = compute_prediction_metrics(rows, predictions, []) | compute_quality_metrics(pairs)
    metrics |= {"data": {}, "training": {}, "skipped": {}, "faithfulness": None}
    return metrics, [
        format_run_summary(metrics, pairs),
        render_run_report("run", metrics, pairs, {}),
        format_evaluation_summary(metrics),
        render_evaluation_report("rows", metrics, pairs),
    ]


def test_collapsed_model_is_reported_as_having_learned_nothing():
    metrics, outputs = render_results("a" * 38 + "bb", "a" * 40)
    for output in outputs:
        assert "The model learned nothing: it predicts" in output
        assert "majority-class baseline" in output.lower() and "48.7%" in output
    assert metrics["accuracy"] == metrics["baselines"]["majority_class"] == 0.95
    assert metrics["macro_f1"] == pytest.approx(38 / 78) and metrics["learned_nothing"]


def test_macro_f1_matches_a_worked_example():
    metrics, outputs = render_results("aaaaaabbbc" * 5, "aaaaabbbaa" * 5)
    assert metrics["macro_f1"] == pytest.approx((10 / 13 + 4 / 6 + 0) / 3)
    assert metrics["baselines"]["majority_class_macro_f1"] == pytest.approx(0.75 / 3)
    assert metrics["classes"]["b"] == {"rows": 15, "predicted": 15, "correct": 10, "f1": 2 / 3}
    assert metrics["learned_nothing"] is False
    assert "1 of the labels had no correct prediction, such as 'c'" in outputs[0]


def test_random_predictions_are_reported_as_having_learned_nothing():
    generator = random.Random(0)
    rows = [Row("", {"text": "t"}, (), label) for label in "abc" * 100]
    verdicts = [
        compute_prediction_metrics(
            rows, list(map(create_prediction, generator.choices("abc", k=300))), None
        )
        for _ in range(100)
    ]
    assert sum(metrics["learned_nothing"] is True for metrics in verdicts) >= 93


@pytest.mark.parametrize(
    ("labels", "predicted_labels", "expected"),
    [
        ("ab", "ba", "too few"),
        ("a" * 20, "a" * 20, "all have one label"),
        ("a" * 90 + "b" * 10, "a" * 78 + "b" * 22, "no higher than"),
    ],
)
def test_verdict_claims_no_more_than_the_rows_show(labels, predicted_labels, expected):
    _, outputs = render_results(labels, predicted_labels)
    for output in outputs:
        assert expected in output and "learned nothing" not in output


def test_choice_task_baseline_is_the_most_frequent_position():
    rows = [
        Row("", {"question": "q"}, (f"x{index}", f"y{index}"), f"{'yyyx'[index % 4]}{index}")
        for index in range(20)
    ]
    metrics = compute_prediction_metrics(
        rows, [create_prediction(row.choices[1], row.choices) for row in rows], None
    )
    assert metrics["baselines"]["majority_class"] == 0.75 and metrics["learned_nothing"]


@pytest.mark.parametrize(("predicted_labels", "accuracy"), [([None, "b"], 0.5), ([None, None], 0)])
def test_unreadable_rows_are_counted_and_scored_as_wrong(predicted_labels, accuracy):
    metrics, outputs = render_results("ab", predicted_labels)
    unreadable_count = predicted_labels.count(None)
    assert (metrics["accuracy"], metrics["unreadable_rows"]) == (accuracy, unreadable_count)
    for output in outputs:
        assert f"{unreadable_count} of 2 rows are unreadable" in output


def test_truncated_rows_are_counted_on_the_console():
    _, outputs = render_results("abc", "abc", truncated=True)
    for output in outputs:
        assert "3 of 3 rows were truncated to max_input_tokens" in output
