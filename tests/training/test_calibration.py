"""Temperature scaling, the abstention threshold and linear heads, on data with a known model."""

import numpy as np
import pytest
from scipy.special import softmax

from dinex.inference.calibration import scale_probabilities
from dinex.training.calibration import fit_calibration, fit_logit_weights, select_min_confidence
from dinex.training.softmax_regression import fit_head


def sample_outcomes(row_count, seed):
    """Return probabilities from logits three times too large, and labels from the true logits."""
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, 1.5, (row_count, 3))
    labels = [str(generator.choice(list("abc"), p=row)) for row in softmax(logits, axis=1)]
    return [dict(zip("abc", row, strict=True)) for row in softmax(3 * logits, axis=1)], labels


def test_temperature_and_threshold_hold_on_new_rows():
    calibration = fit_calibration(*sample_outcomes(1000, 0), 0.8, fits_temperature=True)
    assert calibration.temperature == pytest.approx(3, rel=0.1)
    is_correct = []
    for probabilities, label in zip(*sample_outcomes(4000, 1), strict=True):
        scaled = scale_probabilities(probabilities, calibration.temperature)
        if max(scaled.values()) >= calibration.min_confidence:
            is_correct.append(max(scaled, key=scaled.get) == label)
    assert np.mean(is_correct) == pytest.approx(0.8, abs=0.025) and len(is_correct) > 1500


def test_few_rows_without_an_error_do_not_give_certainty():
    rows = [{"a": 0.9999, "b": 0.0001}] * 8 + [{}]
    calibration = fit_calibration(rows, ["a"] * 9, None, fits_temperature=True)
    assert scale_probabilities(rows[0], calibration.temperature)["a"] == pytest.approx(
        0.9, abs=0.01
    )


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([(0.95, True), (0.9, True), (0.6, False), (0.5, False)], 0.9),
        ([(0.95, True), (0.9, True), (0.9, False), (0.9, False)], 0.95),
        ([(0.9, True), (0.5, True), (0.5, True)], 0.9),
    ],
)
def test_threshold_needs_accuracy_and_confidence_and_keeps_ties_together(outcomes, expected):
    assert select_min_confidence(outcomes, 0.8) == expected


def test_unreachable_target_abstains_on_every_row():
    assert select_min_confidence([(1.0, False), (0.7, True)], 0.8) > 1


def test_uninformative_source_gets_almost_no_weight():
    generator = np.random.default_rng(0)
    row_logits = [generator.normal(0, 2, (2, 2 + index % 3)) for index in range(600)]
    labels = [generator.choice(len(logits[0]), p=softmax(logits[0])) for logits in row_logits]
    assert fit_logit_weights(row_logits, labels) == pytest.approx([1, 0], abs=0.15)


@pytest.mark.parametrize("feature_index", [0, 5, 12])
def test_head_finds_the_informative_feature_among_varying_choices(feature_index):
    generator = np.random.default_rng(0)
    rows = [generator.normal(7, 3, (2 + index % 3, 16)).astype("f4") for index in range(400)]
    labels = [int(features[:, feature_index].argmax()) for features in rows]
    head, accuracy = fit_head(rows[:300], labels[:300], 1)
    predictions = [head.compute_logits(features).argmax() for features in rows[300:]]
    assert accuracy > 0.8 and np.mean(np.equal(predictions, labels[300:])) > 0.8
