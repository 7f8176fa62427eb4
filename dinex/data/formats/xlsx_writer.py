"""Write a table as an .xlsx workbook in which no cell is a formula."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import openpyxl
from openpyxl.cell import WriteOnlyCell

from dinex.errors import InputError

# Excel's limits. openpyxl silently truncates a longer cell.
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_SHEET_CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_MAX_EXACT_INTEGER = 10**15
# Characters that XML cannot hold, and an underscore that would start an escape sequence.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def write_workbook(table: Iterable[Sequence[object]], path: Path) -> None:
    """Write `table`, whose first row is the header and whose cells are JSON values."""
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("rows")
    try:
        for row_number, values in enumerate(table, 1):
            cells = []
            for value in map(_encode_value, values):
                _check_limits(row_number, len(values), value)
                cell = WriteOnlyCell(sheet, value)
                if isinstance(value, str):
                    # openpyxl treats "=1+1" as a formula, and "#N/A" as an error.
                    cell.data_type = "s"
                cells.append(cell)
            sheet.append(cells)
    finally:
        # Saving also closes and deletes openpyxl's temporary file.
        workbook.save(path)


def _encode_value(value: object) -> str | float | None:
    if value is None:
        return None
    if isinstance(value, int) and abs(value) < _MAX_EXACT_INTEGER:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _check_limits(row_number: int, column_count: int, value: object) -> None:
    if row_number > MAX_SHEET_ROWS:
        limit = f"{MAX_SHEET_ROWS:,} rows"
    elif column_count > MAX_SHEET_COLUMNS:
        limit = f"{MAX_SHEET_COLUMNS:,} columns"
    elif isinstance(value, str) and len(value) > MAX_SHEET_CELL_CHARACTERS:
        limit = f"{MAX_SHEET_CELL_CHARACTERS:,} characters in a cell"
    else:
        return
    raise InputError(
        f"row {row_number} of the output exceeds the .xlsx limit of {limit}; "
        "use .csv, .jsonl or .parquet"
    )
