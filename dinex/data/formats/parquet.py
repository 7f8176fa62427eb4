"""Read Parquet files, and infer one Parquet schema for JSON rows with varying columns and types."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dinex.data.formats.delimited import LocatedRecord, Record
from dinex.data.formats.limits import MAX_RECORD_CHARACTERS
from dinex.errors import InputError

_STRING_LIST = pa.list_(pa.string())
_FLOAT_BY_LABEL = pa.map_(pa.string(), pa.float64())
# Declared, since choices differ by row, and no type can be inferred from an empty list or null.
_DECLARED_TYPES = {
    "probabilities": _FLOAT_BY_LABEL,
    "probabilities_without_explanation": _FLOAT_BY_LABEL,
    "explanations": _STRING_LIST,
    "predictor_input": _STRING_LIST,
    "explanations_truncated": pa.list_(pa.bool_()),
    "truncated": pa.bool_(),
    "input_truncated": pa.bool_(),
    "input_unreadable": pa.bool_(),
    "layer_weights": pa.list_(pa.float64()),
    "score": pa.float64(),
}
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError)


def read_parquet_records(path: Path) -> Iterator[LocatedRecord]:
    """Yield each row of `path` with its location. Hugging Face class indices become names."""
    with path.open("rb") as file:
        try:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for group in map(table.metadata.row_group, range(table.num_row_groups)):
                if group.total_byte_size > MAX_RECORD_CHARACTERS * max(group.num_rows, 1):
                    raise InputError(f"a row is over the limit of {MAX_RECORD_CHARACTERS:,} bytes")
            class_names = _read_class_names(table.schema_arrow.metadata or {})
            batches = table.iter_batches(batch_size=128)
            records = (record for batch in batches for record in batch.to_pylist())
            for row_number, record in enumerate(records, 1):
                # The hub marks a row with no label by -1, which for NLI means a disputed one.
                missing_label = "-" if "premise" in record else None
                decoded_columns = {
                    column: _decode_class_indices(record[column], names, missing_label)
                    for column, names in class_names.items()
                }
                yield f"{path}, row {row_number}", record | decoded_columns
        except (ValueError, LookupError, OverflowError, pa.ArrowException) as error:
            raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Return each ClassLabel column's names by index, from Hugging Face's schema metadata."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = {}
    for column, feature in features.items():
        # The feature of a list's items is in a list, or under "feature".
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names[column] = dict(enumerate(feature["names"]))
    return names


def _decode_class_indices(value: Any, names: dict[int, str], missing_label: str | None) -> Any:
    if isinstance(value, list):
        return [_decode_class_indices(item, names, missing_label) for item in value]
    if value is None or value == -1:
        return missing_label
    # A tool can rewrite the column and keep the metadata, so other values stay as they are.
    return names.get(value, value)


class ParquetSchema:
    """A schema inferred from the row `groups`, or from `default_columns` if there are no rows.

    A column whose values have no common type becomes a string column, with other values as JSON.
    """

    def __init__(self, groups: Iterable[Sequence[Record]], default_columns: Sequence[str]) -> None:
        types: dict[str, Any] = {}
        self._mixed_columns: set[str] = set()
        for group in groups:
            for name in dict.fromkeys(name for row in group for name in row):
                try:
                    group_type = _infer_type(name, [row.get(name) for row in group])
                    types[name] = _unify_types(types.get(name, pa.null()), group_type)
                except _CONVERSION_ERRORS:
                    types[name] = pa.string()
                    self._mixed_columns.add(name)
        # Parquet cannot hold an object with no members.
        self._mixed_columns.update(
            name for name, data_type in types.items() if "struct<>" in str(data_type)
        )
        types = types or {name: _DECLARED_TYPES.get(name, pa.null()) for name in default_columns}
        self._schema = pa.schema(
            (
                name,
                pa.string() if data_type == pa.null() or name in self._mixed_columns else data_type,
            )
            for name, data_type in types.items()
        )

    def write(self, groups: Iterable[Sequence[Record]], path: Path) -> None:
        """Write `groups` to `path` with this schema, as one row group each."""
        with pq.ParquetWriter(path, self._schema) as writer:
            for group in groups:
                rows = [
                    row | {name: _encode_as_text(row.get(name)) for name in self._mixed_columns}
                    for row in group
                ]
                writer.write_table(pa.Table.from_pylist(rows, self._schema))


def _infer_type(name: str, values: list[Any]) -> Any:
    if name in _DECLARED_TYPES:
        try:
            return pa.array(values, _DECLARED_TYPES[name]).type
        except _CONVERSION_ERRORS:
            pass  # An input column with the same name has another type.
    return pa.array(values).type


def _unify_types(first: Any, second: Any) -> Any:
    schemas = [pa.schema([("column", data_type)]) for data_type in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _encode_as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
