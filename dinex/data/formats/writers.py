"""Serialize rows as one file, or as a directory of Parquet shards."""

import csv
import functools
import io
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from dinex.data.formats.delimited import Record
from dinex.data.formats.readers import COMPRESSIONS, get_format_suffix, open_binary
from dinex.data.formats.spreadsheet import escape_formula
from dinex.data.sampling import iter_chunks
from dinex.errors import InputError

# The rows per Parquet row group, and the row groups per shard.
GROUP_ROWS = 5_000
SHARD_GROUPS = 10
_SHARD_PATTERN = "part-*.parquet"
_BINARY_SUFFIXES = (".parquet", ".xlsx")
_UNWRITABLE_SUFFIXES = (
    ".txt .tab .xls .xlsm .xlsb .ods .zip .tar .tgz .7z .lz4 .arrow .feather .orc .avro .pq .pkl "
    ".pickle .npy .npz .h5 .hdf5 .db .sqlite .xml .yaml .yml .html .md .pdf"
).split()

# Each call iterates over all rows from the first.
RowSource = Callable[[], Iterable[Record]]
Writer = Callable[[RowSource, Path, Sequence[str]], None]


def is_shard_directory(name: str) -> bool:
    """Return whether `write_rows` writes a directory of Parquet shards at `name`, or one file.

    Raise InputError if `name` has the suffix of a data format that cannot be written. Call this
    before any work starts. `name` is the last component of the output's path.
    """
    return _select_writer(Path(name)) is _write_shards


def _select_writer(path: Path) -> Writer:
    suffix = get_format_suffix(path)
    is_compressed = path.suffix.lower() in COMPRESSIONS
    if suffix in _WRITERS and not (is_compressed and suffix in _BINARY_SUFFIXES):
        return _WRITERS[suffix]
    if is_compressed or suffix in _UNWRITABLE_SUFFIXES:
        raise InputError(
            f"cannot write {path.name}: the output formats are {', '.join(_WRITERS)}, and a text "
            f"format can add {', '.join(COMPRESSIONS)}; "
            "no suffix gives a directory of Parquet shards"
        )
    return _write_shards


def write_rows(rows: Iterable[Record], path: Path, columns: Sequence[str] = ()) -> None:
    """Write `rows` atomically, in the format that the suffix of `path` names.

    `columns` is the header or schema to write if there are no rows. A shard directory must not
    exist yet.
    """
    write = _select_writer(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".dinex-") as temporary_directory:
        lines_path = Path(temporary_directory, "lines")
        _write_json_lines(lambda: rows, lines_path, columns)

        # A table's columns and their types are known only when all its rows have been seen.
        def read_rows() -> Iterable[Record]:
            with lines_path.open(encoding="utf-8") as file:
                yield from map(json.loads, file)

        staging_path = lines_path
        if write is not _write_json_lines or path.suffix.lower() in COMPRESSIONS:
            staging_path = Path(temporary_directory, f"staged{path.suffix}")
            write(read_rows, staging_path, columns)
        staging_path.replace(path)


def _create_text_file(path: Path) -> TextIO:
    return io.TextIOWrapper(open_binary(path, "wb"), "utf-8", newline="")


def _write_json_lines(read_rows: RowSource, path: Path, _columns: Sequence[str]) -> None:
    with _create_text_file(path) as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in read_rows())


def _write_json_array(read_rows: RowSource, path: Path, _columns: Sequence[str]) -> None:
    with _create_text_file(path) as file:
        file.write("[")
        for index, row in enumerate(read_rows()):
            file.write(",\n" if index else "\n")
            file.write(json.dumps(row, ensure_ascii=False))
        file.write("\n]\n")


def _iterate_table(read_rows: RowSource, columns: Sequence[str]) -> Iterator[Sequence[object]]:
    names = list(dict.fromkeys(name for row in read_rows() for name in row)) or columns
    yield names
    for row in read_rows():
        yield [row.get(name) for name in names]


def _write_delimited(
    separator: str, read_rows: RowSource, path: Path, columns: Sequence[str]
) -> None:
    with _create_text_file(path) as file:
        # Excel needs the byte-order mark to read UTF-8.
        file.write("\ufeff")
        writer = csv.writer(file, delimiter=separator)
        writer.writerows(map(_format_cell, row) for row in _iterate_table(read_rows, columns))


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return escape_formula(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _write_xlsx(read_rows: RowSource, path: Path, columns: Sequence[str]) -> None:
    from dinex.data.formats.xlsx_writer import write_workbook

    write_workbook(_iterate_table(read_rows, columns), path)


def _write_parquet(read_rows: RowSource, path: Path, columns: Sequence[str]) -> None:
    from dinex.data.formats.parquet import ParquetSchema

    schema = ParquetSchema(iter_chunks(read_rows(), GROUP_ROWS), columns)
    schema.write(iter_chunks(read_rows(), GROUP_ROWS), path)


def _write_shards(read_rows: RowSource, path: Path, columns: Sequence[str]) -> None:
    from dinex.data.formats.parquet import ParquetSchema

    path.mkdir()
    schema = ParquetSchema(iter_chunks(read_rows(), GROUP_ROWS), columns)
    groups = enumerate(iter_chunks(read_rows(), GROUP_ROWS))
    shards = itertools.groupby(groups, lambda pair: pair[0] // SHARD_GROUPS)
    schema.write([], path / _SHARD_PATTERN.replace("*", "00000"))
    for index, shard in shards:
        schema.write(
            (group for _, group in shard), path / _SHARD_PATTERN.replace("*", f"{index:05}")
        )


_WRITERS: dict[str, Writer] = {
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json_array,
    ".csv": functools.partial(_write_delimited, ","),
    ".tsv": functools.partial(_write_delimited, "\t"),
    ".xlsx": _write_xlsx,
    ".parquet": _write_parquet,
}
