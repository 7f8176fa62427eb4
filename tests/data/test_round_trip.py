"""Each output format round-trips, and each parser handles corrupt input."""

import csv

import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dinex.data.formats.readers import read_records
from dinex.data.formats.writers import GROUP_ROWS, write_rows
from dinex.data.parsing.reader import Reader
from dinex.data.schema import Row
from dinex.data.sources.files import resolve_input_files
from dinex.errors import InputError

FILE_NAMES = "a.jsonl a.json a.csv a.tsv a.xlsx a.parquet a.csv.gz a.TSV.xz a.jsonl.zst".split()
FRAGMENTS = [*"'\"=+-@,;|\t\n\r\x00\x1b\\ \ufeff", "_x000D_", "_x005F_", "#N/A", "007", "1.0", "a"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), min_size=1, max_size=5)
# The reader strips cells and normalizes line ends. A leading bracket can start a list.
texts = texts.map("".join).map(str.strip)
texts = texts.filter(lambda text: text and text[0] != "[" and "\r\n" not in text)


def create_output(rows):
    return [row.to_canonical() | {"source_id": row.id, "method": "eda"} for row in rows]


@pytest.mark.parametrize("name", [*FILE_NAMES, "shards"])
@settings(derandomize=True, max_examples=20, deadline=None)
@example(values=["@shop", "-", "'=1", "#N/A", "_x000D_"], has_choices=False)
@example(values=['"a\tb\nc', "=1+1", "a\rb\x00"], has_choices=True)
@given(values=st.lists(texts, min_size=2, max_size=4, unique=True), has_choices=st.booleans())
def test_rows_survive_a_round_trip(tmp_path_factory, name, values, has_choices):
    rows = []
    for index, value in enumerate(values):
        choices = (f"{value}?", f"={value}!") if has_choices else ()
        label = choices[index % 2] if choices else "-+"[index % 2]
        rows.append(Row(value, {"text": value}, choices, label, tuple(values[: index + 1])))
    path = tmp_path_factory.mktemp("round-trip") / name
    write_rows(create_output(rows), path)
    assert path.is_dir() == (name == "shards")
    assert list(Reader().read(*resolve_input_files(str(path)))) == rows


@pytest.mark.parametrize("name", FILE_NAMES)
def test_unreadable_prediction_is_written(tmp_path, name):
    unreadable = {"id": "1", "label": None, "probabilities": {}, "layer_weights": []}
    readable = {"id": "2", "label": "a", "probabilities": {"a": 1.0}, "layer_weights": [0.5]}
    write_rows([unreadable, readable], tmp_path / name)
    actual = [record for _, record in read_records(tmp_path / name, "id".__eq__)]
    assert [(row["id"], row["label"] or None) for row in actual] == [("1", None), ("2", "a")]


def test_parquet_types_ignore_leading_empty_objects(tmp_path):
    rows = [{"attention": {}}] * GROUP_ROWS + [{"attention": {"text": [0.5]}}]
    write_rows(rows, tmp_path / "a.parquet")
    assert list(read_records(tmp_path / "a.parquet", bool))[-1][1] == rows[-1]


def test_spreadsheet_outputs_contain_no_formula(tmp_path):
    values = ["=1+1", "@shop", "-", "+A1"]
    for name in ("a.xlsx", "a.tsv"):
        write_rows([{"text": value} for value in values], tmp_path / name)
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"][1:]
    assert [(cell.data_type, cell.value) for cell in cells] == [("s", value) for value in values]
    with (tmp_path / "a.tsv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file, "excel-tab"))[1:] == [[f"'{value}"] for value in values]


def test_apostrophes_in_other_files_are_text(tmp_path):
    (tmp_path / "a.csv").write_text("text\n'-' is a hyphen\n")
    assert Reader().read(tmp_path / "a.csv")[0].context == ("'-' is a hyphen",)


@pytest.mark.parametrize("name", ["a.xls", "a.txt", "a.gz", "a.parquet.gz", "a.zip", "a.arrow"])
def test_unsupported_suffix_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="the output formats are"):
        write_rows([{"id": "1"}], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_xlsx_cell_over_the_limit_is_not_truncated(tmp_path):
    with pytest.raises(InputError, match=r"row 2 .* 32,767 characters"):
        write_rows([{"text": "x" * 40_000}], tmp_path / "a.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FILE_NAMES)
def test_corrupt_file_gives_rows_or_input_error(tmp_path, name):
    """Random bytes overwrite part of a valid file, so that they reach the format's parser."""
    path = tmp_path / name
    write_rows(
        [{"text": f"Ticket number {index}", "label": "ab"[index % 2]} for index in range(6)], path
    )
    content = path.read_bytes()
    assert len(Reader().read(path)) == 6

    @settings(derandomize=True, max_examples=40, deadline=None)
    @given(st.integers(0, len(content) - 1), st.binary(min_size=1, max_size=8))
    def check_mutation(offset, replacement):
        path.write_bytes(content[:offset] + replacement + content[offset + len(replacement) :])
        try:
            rows = Reader().read(path)
        except InputError as error:
            assert name in str(error)
        else:
            assert all(row.fields["text"] for row in rows)

    check_mutation()
