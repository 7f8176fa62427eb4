"""Complete a network's result into the row that every interface returns."""

from typing import Any, cast

from dinex.data.schema import Row
from dinex.inference.calibration import calibrate_prediction
from dinex.inference.schema import (
    AnyPrediction,
    InferenceOptions,
    Prediction,
    is_explanation_supplied,
)
from dinex.models.manifest import Manifest


def create_output_row[Output: AnyPrediction](
    row: Row, prediction: Output, manifest: Manifest, model_hash: str, options: InferenceOptions
) -> Output:
    """Return `prediction`, calibrated, with the id of `row` and the columns of its provenance."""
    columns: dict[str, Any] = dict(prediction)
    if not manifest.layers:
        columns |= calibrate_prediction(cast(Prediction, prediction), manifest.calibration)
        # Removed and added again, so that every row has its columns in the same order.
        for name in ("explanation_check", "explanation_attempt"):
            columns[name] = columns.pop(name, None)
        columns["explanation_supplied"] = is_explanation_supplied(manifest, options)
    return cast(Output, {"id": row.id, **columns, "model_hash": model_hash})
