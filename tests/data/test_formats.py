"""Every file format and location type yields the same rows as a plain table."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import huggingface_hub
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import write_jsonl

from dinex.data.formats import json_stream
from dinex.data.formats.json_stream import read_json_records
from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.reader import Reader, ReadOptions
from dinex.data.sources.files import resolve_input_files
from dinex.data.splits import DataConfig, load_splits
from dinex.errors import InputError

EDGE_CASE_TEXTS = [
    "null",
    "None",
    "NA",
    "007",
    "{x}",
    "</s>",
    "<mask>",
    "=1+1",
    "1e5",
    "TRUE",
    'a "b",\nc',
]
RECORDS = [
    {"id": f"0{index}", "text": text, "label": "ab"[index % 2], "explanation": text}
    for index, text in enumerate(EDGE_CASE_TEXTS)
]
LINES = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]


def read_canonical_rows(location, mapping=None, **options):
    reader = Reader(ColumnMapping(mapping or {}), options=ReadOptions(**options))
    return [row.to_canonical() for row in reader.read(*resolve_input_files(str(location)))]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, lines in sheets.items():
        sheet = workbook.create_sheet(name)
        for line in lines:
            sheet.append(line)
    workbook.save(path)
    return path


def format_table(separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(LINES)
    return text.getvalue()


FILE_CONTENTS = {
    "a.csv": format_table(","),
    "a.tsv": format_table("\t"),
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "spread.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pandas.json": json.dumps(
        {key: dict(enumerate(record[key] for record in RECORDS)) for key in RECORDS[0]}
    ),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".BZ2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_cells_stay_text_in_every_text_format(tmp_path, name, compression):
    path = tmp_path / (name + compression)
    path.write_bytes(COMPRESSORS[compression](FILE_CONTENTS[name].encode()))
    assert read_canonical_rows(path) == RECORDS


@pytest.mark.parametrize("compression", list(COMPRESSORS)[1:])
def test_truncated_compressed_file_is_rejected(tmp_path, compression):
    path = tmp_path / f"a.jsonl{compression}"
    path.write_bytes(COMPRESSORS[compression](FILE_CONTENTS["a.jsonl"].encode())[:-9])
    with pytest.raises(InputError, match=r"a\.jsonl"):
        read_canonical_rows(path)


def test_cells_stay_text_in_parquet_and_workbooks(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    titled_lines = [["Tickets"], [], *([None, *line] for line in LINES), [], [None]]
    workbook = write_workbook(tmp_path / "a.xlsx", Notes=[["Do not edit"]], Rows=titled_lines)
    assert read_canonical_rows(tmp_path / "a.parquet") == read_canonical_rows(workbook) == RECORDS


def test_workbook_cells_are_read_as_displayed(tmp_path):
    values = [7, 0.1 + 0.2, 0.25, True, datetime.datetime(2020, 3, 4)]
    workbook = openpyxl.load_workbook(
        write_workbook(tmp_path / "a.xlsx", A=[["text"], *zip(values)])
    )
    workbook["A"]["A2"].number_format, workbook["A"]["A4"].number_format = "000", "0%"
    workbook.save(tmp_path / "a.xlsx")
    texts = [row["text"] for row in read_canonical_rows(tmp_path / "a.xlsx")]
    assert texts == ["007", "0.3", "25%", "true", "2020-03-04"]


def test_ambiguous_workbook_requires_sheet_name(tmp_path):
    workbook = write_workbook(tmp_path / "a.xlsx", Old=LINES[:2], New=LINES)
    with pytest.raises(InputError, match=r"\['Old', 'New'\]; name one with --sheet"):
        read_canonical_rows(workbook)
    assert read_canonical_rows(workbook, sheet="new") == RECORDS
    with pytest.raises(InputError, match="sheet 'A', row 3: no text"):
        read_canonical_rows(write_workbook(workbook, A=[LINES[0], LINES[1], ["2", None, "a"]]))


def test_glob_and_directory_inputs_are_read_in_name_order(tmp_path):
    for name, records in (("b", RECORDS[4:]), ("a", RECORDS[:4]), ("_SUCCESS", RECORDS)):
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    assert read_canonical_rows(tmp_path) == read_canonical_rows(tmp_path / "[ab].*") == RECORDS
    assert read_canonical_rows(f"file://{tmp_path}/b*.jsonl") == RECORDS[4:]
    assert read_canonical_rows(write_jsonl(tmp_path / "copy [1].jsonl", RECORDS)) == RECORDS
    with pytest.raises(InputError, match="no data file"):
        read_canonical_rows(tmp_path / "*.csv")


def test_hub_dataset_uses_class_label_names(tmp_path, monkeypatch):
    features = {"label": {"_type": "ClassLabel", "names": ["cold", "warm"]}}
    rows = pa.Table.from_pylist([{"text": f"t{index}", "label": index % 2} for index in range(20)])
    (tmp_path / "mini/train").mkdir(parents=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(rows.replace_schema_metadata(metadata), tmp_path / "mini/train/0000.parquet")
    requests = set()

    def fake_snapshot_download(repository, *, repo_type, revision, allow_patterns):
        requests.add((repository, repo_type, revision))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake_snapshot_download)
    listing = [SimpleNamespace(path="mini/train/0000.parquet")]
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: listing)
    splits = load_splits(DataConfig("owner/weather:mini"))
    assert splits.task.labels == ("cold", "warm")
    assert [len(rows) for rows in splits.rows.values()] == [16, 2, 2]
    assert (
        read_canonical_rows("hf://datasets/owner/weather@~parquet/mini/train")[1]["label"] == "warm"
    )
    assert requests == {("owner/weather", "dataset", "refs/convert/parquet")}


def test_nested_fields_and_multi_column_choices_are_mapped(tmp_path):
    record = {"turns": [{"say": "Hi"}, {"say": "Which?"}], "x": "p", "y": "q", "meta": {"ok": "q"}}
    mapping = {"question": "turns.1.say", "choices": "y, x", "label": "meta.ok"}
    (row,) = read_canonical_rows(write_jsonl(tmp_path / "a.jsonl", [record]), mapping)
    assert row == {"id": "1", "question": "Which?", "choices": ["q", "p"], "label": "q"}


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(values, min_size=2, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_json_parsing_is_independent_of_chunk_size(items, chunk_size, indent):
    records = [{"text": item} for item in items]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "CHUNK_CHARACTERS", chunk_size)
        lines = "\n".join(json.dumps(record, indent=indent) for record in records)
        for text in (lines, json.dumps(records, indent=indent)):
            actual = read_json_records("a", io.StringIO(text), bool)
            assert [record for _, record in actual] == records


def write_repeated_gzip(path, prefix, pattern, repeat_count):
    """Write `prefix` and `repeat_count` million `pattern`s. Repeating one gzip member is fast."""
    path.write_bytes(gzip.compress(prefix) + gzip.compress(pattern * 1_000_000) * repeat_count)


def write_oversized_workbook(path):
    with zipfile.ZipFile(write_workbook(path, A=LINES), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/oversized.xml", b" " * 30_000_000)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("line.csv.gz", lambda path: write_repeated_gzip(path, b"text\n", b"x", 2000)),
        ("quoted.csv.gz", lambda path: write_repeated_gzip(path, b'text\n"', b"x\n", 1000)),
        ("columns.csv.gz", lambda path: write_repeated_gzip(path, b"text\na", b',"\n"', 500)),
        ("string.jsonl.gz", lambda path: write_repeated_gzip(path, b'{"text": "', b"x", 2000)),
        ("deep.jsonl.gz", lambda path: write_repeated_gzip(path, b'{"text": ', b"[", 2000)),
        (
            "deep.jsonl",
            lambda path: path.write_text('{"text":"a","b":' + "[" * 40 + "]" * 40 + "}"),
        ),
        ("oversized.xlsx", write_oversized_workbook),
    ],
)
def test_oversized_input_is_rejected_within_memory_limit(tmp_path, name, write):
    write(tmp_path / name)
    limited_command = ["prlimit", "--data=1000000000", "--cpu=20", sys.executable, "-m", "dinex"]
    result = subprocess.run([*limited_command, "inspect", name], cwd=tmp_path, capture_output=True)
    assert result.returncode == 2 and b"limit" in result.stderr, result.stderr[-500:]
