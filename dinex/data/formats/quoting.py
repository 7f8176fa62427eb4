"""Distinguish quotes that delimit a cell from quotes that are part of its text."""

import csv
import io
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dinex.data.formats.spreadsheet import is_dinex_output

# A column with more distinct values than this is not a label column.
_MAX_CATEGORY_COUNT = 200
_MAX_CATEGORY_CHARACTERS = 60
_MAX_CANDIDATE_COUNT = 1_000
_MAX_CANDIDATE_LINES = 20


def has_quoted_cells(records: Iterator[tuple[list[str], str]], separator: str) -> bool:
    """Return whether a tab- or pipe-separated file uses CSV quoting.

    Spreadsheets and pandas quote such files; databases and scripts do not. The first record that
    only one of the two could have written decides.

    `records` yields each record's cells, parsed with strict quoting, and its source text. The
    header is first.
    """
    has_unescaped_quote = False
    try:
        header, header_source = next(records, ([], ""))
        if header_source.startswith('"') or is_dinex_output(header):
            return True
        for cells, source in records:
            if '"' not in source:
                continue
            if _spans_complete_rows(cells, source, separator, len(header)):
                return False
            if any(_is_escaped(cell, source, separator) for cell in cells):
                return True
            has_unescaped_quote |= any('"' in cell for cell in cells)
    except csv.Error:
        return False
    return not has_unescaped_quote


def _is_escaped(cell: str, source: str, separator: str) -> bool:
    needs_quotes = any(character in cell for character in ('"', "\n", "\r", separator))
    return needs_quotes and '"' + cell.replace('"', '""') + '"' in source


def _spans_complete_rows(
    cells: Sequence[str], source: str, separator: str, column_count: int
) -> bool:
    lines = _split_lines(source, separator)
    if len(lines) < 2 or not any(separator in cell for cell in cells):
        return False
    return all(line[0] and 2 <= len(line) <= column_count for line in lines)


def _split_lines(source: str, separator: str) -> list[list[str]]:
    """Return the cells of each non-empty line of `source`, with quotes as ordinary characters."""
    lines = (line for line in io.StringIO(source, newline="") if line.strip())
    return [[cell.strip() for cell in line.split(separator)] for line in lines]


class MergedRowDetector:
    """Find rows that two stray quotes merged into one well-formed multi-line record.

    The lines of a real multi-line cell can have as many separators as a row. They do not also
    have labels, or consecutive ids, in the same column.
    """

    def __init__(self, separator: str, column_count: int) -> None:
        self._separator, self._column_count = separator, column_count
        self._categories: dict[int, set[str]] = {index: set() for index in range(column_count)}
        self._candidates: list[tuple[int, dict[int, list[str]]]] = []

    def add_record(self, line_number: int, cells: Sequence[str], source: str) -> None:
        """Record the data row that starts at `line_number` and has the text `source`."""
        for index, cell in enumerate(cells):
            if index in self._categories and len(cell) <= _MAX_CATEGORY_CHARACTERS:
                self._categories[index].add(cell.strip())
                if len(self._categories[index]) > _MAX_CATEGORY_COUNT:
                    del self._categories[index]
        is_multiline = '"' in source and any("\n" in cell or "\r" in cell for cell in cells)
        if not is_multiline or len(self._candidates) >= _MAX_CANDIDATE_COUNT:
            return
        lines = _split_lines(source, self._separator)[:_MAX_CANDIDATE_LINES]
        if len(lines) < 2 or min(map(len, lines)) < max(self._column_count, 2):
            return
        # Separators in the text shift the later cells, so those are indexed from the end too.
        columns = defaultdict[int, list[str]](list)
        for line, index in itertools.product(lines, range(-self._column_count, self._column_count)):
            columns[index].append(line[index][: _MAX_CATEGORY_CHARACTERS + 1])
        self._candidates.append((line_number, columns))

    def find_merged_record(self) -> int | None:
        """Return the line number of the first merged record. Call this after the last row."""
        for line_number, columns in self._candidates:
            for index, values in columns.items():
                categories = self._categories.get(index % self._column_count, set())
                match_count = sum(value in categories for value in values if value)
                if match_count >= max(2, len(values) / 2) or _is_consecutive(values):
                    return line_number
        return None


def _is_consecutive(values: Sequence[str]) -> bool:
    if not all(value.isdecimal() for value in values):
        return False
    return all(int(second) == int(first) + 1 for first, second in itertools.pairwise(values))
