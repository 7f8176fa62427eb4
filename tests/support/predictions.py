"""Compare the predictions of files, of Python and of HTTP."""

import pytest

from dinex.inference.schema import Interpretation, Prediction

_OUTPUT_NAMES = {*Prediction.__annotations__, *Interpretation.__annotations__}


def assert_equal_predictions(actual_rows, expected_rows, tolerance=1e-4):
    """Probabilities and weights may differ by `tolerance`. A file's input columns are ignored."""
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        expected = _select_output_columns(expected)
        for name, value in expected.items():
            if name.startswith(("probabilities", "layer_weights")):
                expected[name] = pytest.approx(value, abs=tolerance)
        assert _select_output_columns(actual) == expected


def _select_output_columns(row):
    return {name: value for name, value in row.items() if name in _OUTPUT_NAMES}
