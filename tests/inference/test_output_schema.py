"""The TypedDicts, the serving schemas and the Parquet types describe the same columns."""

from typing import get_origin, get_type_hints

import pyarrow.parquet as pq
import pytest

from dinex.data.formats.writers import write_rows
from dinex.inference.schema import OUTPUT_COLUMNS, OUTPUT_TYPES, WordAttention
from dinex.serving.schemas import Explained, Interpreted


@pytest.mark.parametrize(
    ("kind", "response_schema"), [("explain", Explained), ("interpret", Interpreted)]
)
def test_output_schemas_have_the_same_columns(tmp_path, kind, response_schema):
    column_types = get_type_hints(OUTPUT_TYPES[kind])
    assert set(column_types) == set(response_schema.model_fields)
    assert set(OUTPUT_COLUMNS[kind]) <= set(column_types)

    # An unreadable row has empty collections, from which Parquet cannot infer a type.
    empty_collections = {
        column: get_origin(column_type)()
        for column, column_type in column_types.items()
        if get_origin(column_type) in (list, dict) and column not in get_type_hints(WordAttention)
    }
    write_rows([empty_collections], tmp_path / "rows.parquet")
    parquet_schema = pq.read_schema(tmp_path / "rows.parquet")
    assert parquet_schema.names == list(empty_collections)
    for field in parquet_schema:
        assert field.type.num_fields == 1 and "null" not in str(field.type), field.name
