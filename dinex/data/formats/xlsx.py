"""Read records from one sheet of an .xlsx workbook."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import openpyxl

from dinex.data.formats.delimited import (
    HEADER_SEARCH_LINES,
    Header,
    IsColumn,
    LocatedRecord,
    find_header,
)
from dinex.data.formats.limits import MAX_WORKBOOK_BYTES
from dinex.data.formats.merged_cells import fill_merged_cells, read_merged_ranges
from dinex.data.formats.spreadsheet import ErrorCell
from dinex.errors import InputError

# Typical sheets compress about tenfold. A far higher ratio indicates a few huge cells.
_SUSPECT_BYTES, _SUSPECT_RATIO = 20_000_000, 100
_SIGNIFICANT_DIGITS = 15


def read_workbook_records(
    path: Path, is_column: IsColumn, sheet: str | None
) -> Iterator[LocatedRecord]:
    """Yield the records of the sheet named `sheet`, or of the only sheet with data if it is None.

    `is_column` recognizes column names, which identify the header row.
    """
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        _check_size(path)
        with ExitStack() as exit_stack:

            def open_workbook(*, data_only: bool = False) -> Any:
                workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
                return exit_stack.enter_context(closing(workbook))

            worksheet = _select_sheet(path, open_workbook(), is_column, sheet)
            lines = _iter_cell_texts(
                worksheet, lambda: open_workbook(data_only=True)[worksheet.title]
            )
            yield from _parse_sheet(
                f"{path}, sheet {worksheet.title!r}", worksheet, lines, is_column
            )
    except InputError, OSError:
        raise
    # openpyxl documents no exception types, and a corrupt file can raise any of them.
    except Exception as error:
        raise InputError(f"{path} is not a readable .xlsx file: {error}") from error


def _parse_sheet(
    name: str, sheet: Any, lines: Iterator[list[str]], is_column: IsColumn
) -> Iterator[LocatedRecord]:
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    header_index = -find_header(first_lines, is_column)[1]
    rows = enumerate(itertools.chain(first_lines[header_index:], lines), header_index + 1)
    header_number, header_cells = next(rows, (1, []))
    header = Header(f"{name}, row {header_number}", header_cells, is_column)
    ranges = [merged for merged in read_merged_ranges(sheet) if merged.min_row > header_number]
    errors_by_row = {}
    for merged in ranges:
        merged_columns = list(filter(is_column, header.names[merged.min_col - 1 : merged.max_col]))
        if len(merged_columns) > 1:
            errors_by_row[merged.min_row] = (
                f"{merged.coord} is merged across the columns {merged_columns}"
            )
    for row_number, cells in fill_merged_cells(rows, ranges, len(header.names)):
        location = f"{name}, row {row_number}"
        if record := header.create_record(location, cells, "give each column a name"):
            if row_number in errors_by_row:
                raise InputError(f"{location}: {errors_by_row[row_number]}; unmerge it")
            yield location, record


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    limit = min(MAX_WORKBOOK_BYTES, max(_SUSPECT_BYTES, _SUSPECT_RATIO * path.stat().st_size))
    if size > limit:
        raise InputError(
            f"{path} exceeds the limit of {limit:,} uncompressed bytes; save it as .csv"
        )


def _select_sheet(
    path: Path, workbook: Any, is_column: IsColumn, requested_name: str | None
) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if requested_name is not None:
        names = [name for name in sheets if name.casefold() == requested_name.casefold()]
    else:
        header_scores = {
            name: find_header(
                itertools.islice(_iter_cell_texts(sheet), HEADER_SEARCH_LINES), is_column
            )
            for name, sheet in sheets.items()
            if sheet.sheet_state == "visible"
        }
        sheets_with_header = [
            name for name, (known_count, _, _) in header_scores.items() if known_count
        ]
        nonempty_sheets = [name for name, (_, _, width) in header_scores.items() if width]
        names = sheets_with_header or nonempty_sheets or list(sheets)[:1]
    if len(names) != 1:
        raise InputError(
            f"{path} has the sheets {list(sheets)}; name one with --sheet, or data.sheet in a job"
        )
    return sheets[names[0]]


def _iter_cell_texts(
    sheet: Any, open_result_sheet: Callable[[], Any] | None = None
) -> Iterator[list[str]]:
    """Yield the cell texts of each row. `open_result_sheet` opens the computed values.

    openpyxl returns either formulas or their results, so a sheet with formulas is read twice.
    """
    result_rows: Iterator[tuple[int, Any]] | None = None
    for row_index, cells in enumerate(_iter_sheet_rows(sheet)):
        texts = list(map(_format_cell, cells))
        if open_result_sheet and any(cell.data_type == "f" for cell in cells):
            result_rows = result_rows or enumerate(_iter_sheet_rows(open_result_sheet()))
            computed_cells = next(
                result_cells
                for result_index, result_cells in result_rows
                if result_index == row_index
            )
            for index, result in enumerate(computed_cells):
                # A formula without a cached result is text that a program saved.
                if result.value is not None or result.data_type != "n":
                    texts[index] = _format_cell(result)
        yield texts


def _iter_sheet_rows(sheet: Any) -> Any:
    # Some programs declare dimensions that omit rows.
    sheet.reset_dimensions()
    return sheet.iter_rows()


def _format_cell(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str() if cell.data_type == "e":
            return ErrorCell(value)
        case bool():
            return str(value).lower()
        case int() if re.fullmatch("00+", cell.number_format):
            return str(value).zfill(len(cell.number_format))
        case int() | float() if cell.number_format.endswith("%"):
            return f"{100 * value:.{_SIGNIFICANT_DIGITS}g}%"
        case float():
            return f"{value:.{_SIGNIFICANT_DIGITS}g}"
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
    # Excel escapes control characters, such as a carriage return, as _xHHHH_.
    return re.sub(
        r"_x(00[01][0-9A-F]|005F|FFF[EF])_", lambda match: chr(int(match[1], 16)), str(value)
    )
