"""Keep a row's input columns beside its prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

from dinex.data.parsing.columns import rename_conflicting_columns
from dinex.inference.schema import AnyPrediction, Interpretation, Prediction

_OUTPUT_NAMES = tuple(
    sorted({*Prediction.__annotations__, *Interpretation.__annotations__} - {"id"})
)


def rename_input_columns(names: Sequence[str]) -> list[str]:
    """Prefix `source_` to each of `names` that a prediction has too, such as `label`."""
    return rename_conflicting_columns(tuple(names), _OUTPUT_NAMES)


def add_input_columns(prediction: AnyPrediction, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the id, the other input `columns`, and then the rest of `prediction`."""
    kept_columns = {name: value for name, value in columns.items() if name != "id"}
    names = rename_input_columns(list(kept_columns))
    return {
        "id": prediction["id"],
        **dict(zip(names, kept_columns.values(), strict=True)),
        **prediction,
    }
