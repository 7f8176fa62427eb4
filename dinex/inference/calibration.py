"""Apply a model's temperature and abstention threshold to a prediction."""

from dinex.inference.schema import Prediction
from dinex.models.config import Calibration


def calibrate_prediction(prediction: Prediction, calibration: Calibration) -> Prediction:
    """Return a copy of `prediction` with calibrated probabilities, and the column `abstained`."""
    result = prediction.copy()
    result["probabilities"] = scale_probabilities(result["probabilities"], calibration.temperature)
    if erased := result.get("probabilities_without_explanation"):
        erased = scale_probabilities(erased, calibration.temperature)
        result["probabilities_without_explanation"] = erased
    label = result["label"]
    result["abstained"] = (
        label is not None and result["probabilities"][label] < calibration.min_confidence
    )
    return result


def scale_probabilities(probabilities: dict[str, float], temperature: float) -> dict[str, float]:
    """Return the softmax of the logits of `probabilities`, divided by `temperature`."""
    if temperature == 1 or not probabilities:
        return probabilities
    highest = max(probabilities.values())
    weights = {
        label: (probability / highest) ** (1 / temperature)
        for label, probability in probabilities.items()
    }
    total = sum(weights.values())
    return {label: weight / total for label, weight in weights.items()}
