"""Writers preserve text exactly, escape formulas, and replace outputs atomically."""

import csv
import json
import re

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import read_jsonl

from dinex.data.formats.writers import write_rows

OUTPUT_NAMES = ["out.jsonl", "out.csv", "out.parquet", "out"]


def create_prediction(text="why", label="yes"):
    return {
        "id": "1",
        "label": label,
        "probabilities": {label: 1.0},
        "explanation": text,
        "explanations": [text],
        "truncated": False,
    }


@given(st.text(st.characters(codec="utf-8")))
def test_arbitrary_text_is_preserved_and_formulas_are_escaped(tmp_path_factory, text):
    directory, rows = (
        tmp_path_factory.mktemp("outputs"),
        [create_prediction(text), create_prediction("=1+1", "no")],
    )
    for name in OUTPUT_NAMES:
        write_rows(rows, directory / name)
    assert read_jsonl(directory / "out.jsonl") == rows
    for name in ("out.parquet", "out"):
        assert pq.read_table(directory / name).to_pylist(maps_as_pydicts="strict") == rows
    with (directory / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert json.loads(table[0]["explanations"]) == [text]
    assert table[1]["explanation"] == "'=1+1"
    cell = table[0]["explanation"]
    assert not cell.startswith(("=", "+", "-", "@")) or re.fullmatch(r"[+-][\d.]+", cell)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_failed_write_keeps_the_earlier_output(tmp_path, name):
    def iter_failing_rows():
        yield create_prediction("new")
        raise RuntimeError

    output = tmp_path / name
    write_rows([create_prediction("old")], output)
    original_files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(RuntimeError):
        write_rows(iter_failing_rows(), output)
    assert {
        path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    } == original_files
