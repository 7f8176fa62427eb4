"""Accuracy metrics, and their presentation in the run report."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support.samples import QA_ROWS

from dinex.evaluation.accuracy import compute_prediction_metrics
from dinex.evaluation.intervals import compute_wilson_interval
from dinex.reports.training_run import format_run_summary, render_run_report


def create_prediction(row, index, explanation="why", truncated=False):
    return {
        "label": row.choices[index],
        "probabilities": dict.fromkeys(row.choices, 1 / len(row.choices)),
        "explanation": explanation,
        "explanations": [explanation],
        "truncated": truncated,
        "abstained": False,
        "explanations_truncated": [truncated],
        "input_truncated": False,
        "input_unreadable": False,
        "unreadable_reason": None,
    }


@given(st.integers(0, 500), st.integers(1, 500))
def test_wilson_interval_matches_scipy(failure_count, success_count):
    expected = binomtest(success_count, success_count + failure_count).proportion_ci(
        method="wilson"
    )
    assert compute_wilson_interval(success_count, success_count + failure_count) == pytest.approx(
        tuple(expected), abs=1e-6
    )


def test_metrics_count_duplicate_and_unlabelled_rows():
    rows = [*QA_ROWS[:3], dataclasses.replace(QA_ROWS[3], label=None)]
    duplicate = dataclasses.replace(rows[0], fields={"question": "WHAT melts ice"})
    predictions = [
        create_prediction(row, index) for row, index in zip(rows, (0, 0, 1, 0), strict=True)
    ]
    metrics = compute_prediction_metrics(rows, predictions, [duplicate])
    assert (metrics["accuracy"], metrics["rows"], metrics["unlabelled_rows"]) == (2 / 3, 3, 1)
    assert (metrics["rows_repeating_train"], metrics["accuracy_without_repeats"]) == (1, 0.5)
    assert metrics["chance"] == pytest.approx((1 / 2 + 1 / 4 + 1 / 3) / 3)


def test_reports_escape_text_and_flag_truncated_explanations():
    row = QA_ROWS[0]
    prediction = create_prediction(
        row, 0, "<script>alert(1)</script> {{ 7*7 }} \x1b[2J", truncated=True
    )
    metrics = compute_prediction_metrics([row], [prediction], []) | {"data": {}, "training": {}}
    page = render_run_report("run", metrics, [(row, prediction)], {})
    assert "<script>" not in page and "&lt;script&gt;" in page and "{{ 7*7 }}" in page
    assert "<mark>cut off</mark>" in page
    summary = format_run_summary(metrics, [(row, prediction)])
    assert "[cut off]" in summary and "\x1b" not in summary
