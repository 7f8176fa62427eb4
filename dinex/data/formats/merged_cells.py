"""Merged ranges of a worksheet, which openpyxl's read-only mode does not report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from xml.parsers import expat

from openpyxl.worksheet.cell_range import CellRange


def read_merged_ranges(sheet: Any) -> list[CellRange]:
    """Return the merged ranges of a read-only worksheet. They follow the cells in its XML."""
    ranges = []

    def handle_element(name: str, attributes: dict[str, str]) -> None:
        if name.endswith(" mergeCell"):
            ranges.append(CellRange(attributes["ref"]))

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = handle_element
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return ranges


def fill_merged_cells(
    rows: Iterable[tuple[int, list[str]]], ranges: Iterable[CellRange], column_count: int
) -> Iterator[tuple[int, list[str]]]:
    """Copy each range's first cell to its other cells, within the first `column_count` columns.

    `rows` are consecutive, each with its number in the sheet. An empty row stays empty.
    """
    ranges_by_first_row = defaultdict[int, list[CellRange]](list)
    for cell_range in ranges:
        if cell_range.min_col <= column_count:
            ranges_by_first_row[cell_range.min_row].append(cell_range)
    active: list[tuple[CellRange, str]] = []
    for row_number, cells in rows:
        cells = cells + [""] * (column_count - len(cells))
        active = [entry for entry in active if entry[0].max_row >= row_number]
        for cell_range in ranges_by_first_row.get(row_number, ()):
            active.append((cell_range, cells[cell_range.min_col - 1]))
        if any(cell.strip() for cell in cells):
            for cell_range, value in active:
                for index in range(cell_range.min_col - 1, min(cell_range.max_col, column_count)):
                    cells[index] = value
        yield row_number, cells
