"""Stream the records of a file in any supported format, each with its source location."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TextIO

from dinex.data.formats.delimited import IsColumn, LocatedRecord, Record, read_delimited_records
from dinex.data.formats.json_stream import read_json_records
from dinex.errors import InputError

__all__ = ["LocatedRecord", "Record", "is_data_file", "open_text", "read_records"]


def _open_zstandard(path: Path, mode: str) -> Any:
    import pyarrow as pa

    if mode == "wb":
        return pa.output_stream(str(path), compression="zstd")
    return io.BufferedReader(pa.input_stream(str(path), compression="zstd"))


JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SEPARATORS = {".csv": ",", ".tsv": "\t"}
COMPRESSIONS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SEPARATORS, ".parquet", ".xlsx")


def is_data_file(path: Path) -> bool:
    return get_format_suffix(path) in SUFFIXES


def read_records(
    path: Path, is_column: IsColumn, sheet: str | None = None
) -> Iterator[LocatedRecord]:
    """Yield (location, record) for each record of `path`, whose suffix determines the format.

    `is_column` recognizes column names, to distinguish a table's header from a title above it.
    `sheet` selects a workbook's sheet by name.
    """
    suffix = get_format_suffix(path)
    try:
        if suffix in JSON_SUFFIXES:
            with open_text(path) as file:
                yield from read_json_records(str(path), file, is_column)
        elif suffix in (*TABLE_SEPARATORS, ".txt"):
            separator = TABLE_SEPARATORS.get(suffix, ",")
            yield from read_delimited_records(
                str(path), lambda: open_text(path), is_column, separator
            )
        elif path.suffix.lower() == ".parquet":
            from dinex.data.formats.parquet import read_parquet_records

            yield from read_parquet_records(path)
        elif path.suffix.lower() == ".xlsx":
            from dinex.data.formats.xlsx import read_workbook_records

            yield from read_workbook_records(path, is_column, sheet)
        else:
            path.stat()
            raise InputError(
                f"{path}: expected a .jsonl, .json, .csv, .tsv, .parquet or .xlsx file"
            )
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}, line {_find_undecodable_line(path)}: not UTF-8 text; "
            "save the file as UTF-8, or as .xlsx"
        ) from error


def open_binary(path: Path, mode: Literal["rb", "wb"]) -> Any:
    """Open `path` with the compression that its suffix names, if any."""
    return COMPRESSIONS.get(path.suffix.lower(), Path.open)(path, mode)


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open `path` as UTF-8 text, decompressed if needed. `errors` is the codec error handler."""
    return io.TextIOWrapper(open_binary(path, "rb"), "utf-8-sig", errors, newline="")


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix before any compression suffix: `.csv` for `a.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _find_undecodable_line(path: Path) -> int:
    line_number = 1
    with (
        suppress(OSError, EOFError, zlib.error, lzma.LZMAError),
        open_text(path, "surrogateescape") as file,
    ):
        while (text := file.readline(1 << 16)) and not re.search("[\udc80-\udcff]", text):
            line_number += text.endswith(("\n", "\r"))
    return line_number
