"""Read records from Python objects: lists, DataFrames, Arrow tables, and HF and Ray Datasets."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dinex.errors import InputError

# A path or URI, or rows in one of the forms that `iter_records` accepts.
Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Any


def is_location(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def is_data_frame(data: Data) -> bool:
    return _is_instance(data, "pandas", "DataFrame")


def iter_records(data: Data) -> Iterator[dict[str, Any]]:
    """Yield each row of `data` with plain Python values. A missing value is None."""
    for number, record in enumerate(_select_records(data), 1):
        if not isinstance(record, Mapping):
            type_name = type(record).__name__
            raise InputError(
                f"row {number}: expected a mapping of names to text, found {type_name}"
            )
        yield {str(name): _convert_value(value) for name, value in record.items()}


def _select_records(data: Data) -> Iterable[object]:
    source: Any = data
    if is_data_frame(data):
        _require_distinct_names(list(source.columns))
        return source.astype(object).where(source.notna(), None).to_dict("records")  # type: ignore[no-any-return]
    if _is_instance(data, "pyarrow", "Table"):
        _require_distinct_names(source.column_names)
        return (record for batch in source.to_batches(1024) for record in batch.to_pylist())
    if _is_instance(data, "datasets", "Dataset") or _is_instance(
        data, "datasets", "IterableDataset"
    ):
        return _iter_named_labels(source.with_format(None))
    if _is_instance(data, "ray.data", "Dataset"):
        return map(dict, source.iter_rows())
    if isinstance(data, Mapping):
        raise InputError("expected a list of rows; put a single row in a list, or select one split")
    if not isinstance(data, Iterable):
        raise InputError(f"expected a path or rows, found {type(data).__name__}")
    return data


def _iter_named_labels(dataset: Any) -> Iterator[dict[str, Any]]:
    """Replace each `ClassLabel` index by its name. The index -1 marks a row without a label."""
    features = dataset.features or {}
    class_names = {name: value.names for name, value in features.items() if hasattr(value, "names")}
    for record in dataset:
        for column, names in class_names.items():
            index = record[column]
            record[column] = names[index] if index is not None and index >= 0 else None
        yield record


def _convert_value(value: Any) -> Any:
    # NumPy's arrays and scalars.
    return value.tolist() if hasattr(value, "tolist") else value


def _require_distinct_names(names: list[object]) -> None:
    if len(set(map(str, names))) < len(names):
        raise InputError(f"the column names {names} are not distinct")


def _is_instance(data: object, module_name: str, class_name: str) -> bool:
    """An object of a library that is not imported cannot exist, so none is imported here."""
    data_class = getattr(sys.modules.get(module_name), class_name, None)
    return data_class is not None and isinstance(data, data_class)
