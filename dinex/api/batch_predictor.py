"""A callable class for `ray.data.Dataset.map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

import dinex
from dinex.data.sources.in_memory import is_data_frame
from dinex.inference.input_columns import rename_input_columns

_TEXTS, _FLOATS = pa.list_(pa.string()), pa.list_(pa.float64())
# A batch may have only null in a column, so Arrow could not infer its type.
_COLUMN_TYPES = {
    **dict.fromkeys(["label", "explanation", "explanation_check", "level"], pa.string()),
    **dict.fromkeys(["unreadable_reason", "model_hash"], pa.string()),
    **dict.fromkeys(["explanation_attempt", "layer"], pa.int64()),
    "explanations": _TEXTS,
    "explanations_truncated": pa.list_(pa.bool_()),
    "layer_weights": _FLOATS,
}


class BatchPredictor:
    """Loads `model` once in each actor, and adds its predictions to each batch's columns.

    `engine` and `precision` are those of `dinex.load`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, engine: str = "auto", precision: str | None = None
    ) -> None:
        self._model = dinex.load(model, engine=engine, precision=precision)
        labels = self._model.manifest.task.labels
        # The choices differ by row, so their probabilities are (choice, probability) pairs.
        self._probabilities_type = pa.map_(pa.string(), pa.float64())
        if labels:
            self._probabilities_type = pa.struct([(label, pa.float64()) for label in labels])

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` has any of Ray's formats: NumPy arrays by column, pandas or Arrow."""
        table, model = _to_table(batch), self._model
        rows: list[Any] = model.interpret(table) if model.manifest.layers else model.predict(table)
        columns = dict(zip(rename_input_columns(table.column_names), table.columns, strict=True))
        types = _COLUMN_TYPES | {"probabilities": self._probabilities_type}
        for name in rows[0] if rows else ():
            # A row's number within its batch would not identify it.
            if name != "id":
                columns[name] = pa.array([row[name] for row in rows], types.get(name))
        return pa.table(columns)


def _to_table(batch: Any) -> pa.Table:
    if is_data_frame(batch):
        return pa.Table.from_pandas(batch, preserve_index=False)
    if isinstance(batch, Mapping):
        # Ray stacks lists of equal length, such as the choices, into one array.
        return pa.table(
            {name: values.tolist() if values.ndim > 1 else values for name, values in batch.items()}
        )
    return batch
