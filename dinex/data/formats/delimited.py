"""Parse delimited text, and detect the header of a text table or a worksheet."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from dinex.data.formats.limits import MAX_CELL_CHARACTERS, MAX_COLUMNS, MAX_RECORD_CHARACTERS
from dinex.data.formats.quoting import MergedRowDetector, has_quoted_cells
from dinex.data.formats.spreadsheet import ERROR_CODES, ErrorCell, is_dinex_output, unescape_formula
from dinex.errors import InputError

Record = dict[str, Any]
LocatedRecord = tuple[str, Record]
IsColumn = Callable[[str], bool]

HEADER_SEARCH_LINES = 20
SEPARATORS = ",\t;|"
# Text rarely contains these, so many programs write such files without quoting.
_OPTIONALLY_QUOTED_SEPARATORS = "\t|"
_FENCE = "```"
_QUOTE_ADVICE = 'enclose a cell that contains a quote in quotes, and write each inner quote as ""'


class DelimitedRecord(Record):
    """A row of delimited text, with the evidence that its cells may be in the wrong columns."""

    source: str
    """The row's text in the file."""
    separator: str
    is_short: bool
    """Whether it has fewer cells than the header has names."""


class Header:
    """A table's column names. `location` is the header's file and line, for error messages."""

    def __init__(self, location: str, cells: Sequence[str], is_column: IsColumn) -> None:
        names = [name.strip() for name in cells]
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{location}: {len(names):,} columns are over the limit of {MAX_COLUMNS:,}"
            )
        for name, count in Counter(names).items():
            if count > 1 and is_column(name):
                raise InputError(f"{location}: two columns are named {name!r}; rename one")
        self.names = _deduplicate_column_names(names)
        self.named_count = max((index for index, name in enumerate(names, 1) if name), default=0)
        """The number of columns up to the last one that has a name."""
        self._normalized_names = [name.casefold() for name in names if name]

    def create_record(self, location: str, cells: Sequence[str], advice: str) -> Record | None:
        """Return None for an empty row or a repeated header.

        `advice` is added to the error message if the row has more cells than the header.
        """
        column_count = len(self.names)
        if any(cell.strip() for cell in cells[column_count:]):
            raise InputError(
                f"{location}: {len(cells)} cells under {column_count} columns; {advice}"
            )
        values = list(filter(None, map(str.strip, cells)))
        if not values or self._is_repeated_in(values):
            return None
        return dict(zip(self.names, itertools.chain(cells, itertools.repeat("")), strict=False))

    def _is_repeated_in(self, values: Sequence[str]) -> bool:
        # Concatenated files repeat their header, and with it their byte-order mark.
        return len(values) == len(self._normalized_names) and all(
            value.strip('\ufeff"').casefold() == name
            for value, name in zip(values, self._normalized_names, strict=True)
        )


class _LineReader:
    """Reads lines or records with bounded memory, and tracks the current record's first line."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._record_lines: list[str] = []
        self._record_characters = 0
        self.line_number = 1

    def read_lines(self, count: int) -> list[str]:
        lines = []
        for line in itertools.islice(iter(self._read_line, ""), count):
            lines.append(line)
            self._start_record()
        return lines

    def read_records(self, separator: str, *, is_quoted: bool) -> Iterator[tuple[list[str], str]]:
        """Yield each remaining record's cells and source text."""
        for cells in csv.reader(
            iter(self._read_line, ""),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        ):
            yield cells, "".join(self._record_lines)
            self._start_record()

    def _start_record(self) -> None:
        self.line_number += len(self._record_lines)
        self._record_lines.clear()
        self._record_characters = 0

    def _read_line(self) -> str:
        # The limit is per record, since quotes can make one record of any number of lines.
        line = self._file.readline(MAX_RECORD_CHARACTERS + 1)
        self._record_characters += len(line)
        if self._record_characters > MAX_RECORD_CHARACTERS:
            raise csv.Error(f"a row is over the limit of {MAX_RECORD_CHARACTERS:,} characters")
        self._record_lines.append(line)
        return line


def read_delimited_records(
    name: str, open_file: Callable[[], TextIO], is_column: IsColumn, default_separator: str = ","
) -> Iterator[LocatedRecord]:
    """Yield the records of delimited text. `open_file` opens the text at its start.

    `name` identifies the file in locations, and `is_column` recognizes column names.
    `default_separator` applies if the header has one column, and so no separator.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    try:
        with open_file() as file:
            lines = _LineReader(file)
            first_lines = lines.read_lines(HEADER_SEARCH_LINES)
        scores = {
            separator: find_header(_split_lines(first_lines, separator), is_column)
            for separator in dict.fromkeys(default_separator + SEPARATORS)
        }
        separator = max(scores, key=scores.__getitem__)
        header_index = -scores[separator][1]
        is_quoted = True
        if separator in _OPTIONALLY_QUOTED_SEPARATORS:
            with open_file() as file:
                lines = _LineReader(file)
                lines.read_lines(header_index)
                records = lines.read_records(separator, is_quoted=True)
                is_quoted = has_quoted_cells(records, separator)
        with open_file() as file:
            lines = _LineReader(file)
            is_fenced = any(line.startswith(_FENCE) for line in lines.read_lines(header_index))
            records = lines.read_records(separator, is_quoted=is_quoted)
            if is_fenced:
                records = (record for record in records if record[0] != [_FENCE])
            yield from _parse_records(name, lines, records, separator, is_column)
    except csv.Error as error:
        advice = "" if "limit" in str(error) else f"; {_QUOTE_ADVICE}"
        raise InputError(f"{name}, line {lines.line_number}: {error}{advice}") from error


def _parse_records(
    name: str,
    lines: _LineReader,
    records: Iterator[tuple[list[str], str]],
    separator: str,
    is_column: IsColumn,
) -> Iterator[LocatedRecord]:
    header_cells, header_source = next(records, ([], ""))
    has_escaped_formulas = is_dinex_output(header_cells)
    if has_escaped_formulas:
        header_cells = list(map(unescape_formula, header_cells))
    header = Header(f"{name}, line {lines.line_number}", header_cells, is_column)
    # A program that quotes the header also escapes the quotes in cells.
    may_have_stray_quotes = not (is_dinex_output(header_cells) or header_source.startswith('"'))
    detector = MergedRowDetector(separator, header.named_count)
    advice = f"quote any cell that contains {separator!r}"
    for cells, source in records:
        location = f"{name}, line {lines.line_number}"
        if has_escaped_formulas:
            cells = list(map(unescape_formula, cells))
        elif "#" in source:
            cells = [ErrorCell(cell) if cell.strip() in ERROR_CODES else cell for cell in cells]
        values = header.create_record(location, cells, advice)
        # pandas writes an empty cell of a one-column table as "", which is not a blank line.
        if len(header.names) == 1 and source.strip() == '""':
            values = {header.names[0]: ""}
        if not values:
            continue
        if may_have_stray_quotes:
            detector.add_record(lines.line_number, cells, source)
        record = DelimitedRecord(values)
        record.source, record.separator = source, separator
        record.is_short = len(cells) < header.named_count
        yield location, record
    if line_number := detector.find_merged_record():
        raise InputError(
            f"{name}, line {line_number}: a quote opens a cell that contains the next rows; "
            f"{_QUOTE_ADVICE}, or quote the header's names if the cell is intended"
        )


def find_header(lines: Iterable[Sequence[str]], is_column: IsColumn) -> tuple[int, int, int]:
    """Return the score of the best header candidate in `lines`. A higher score is better.

    The score is (count of names that `is_column` accepts, negated line index, non-empty cell
    count).
    """
    scores: list[tuple[int, int, int]] = []
    max_width_above = 0
    for index, cells in enumerate(lines):
        width = sum(bool(cell.strip()) for cell in cells)
        if 0 < width <= MAX_COLUMNS:
            known_count = len(set(filter(is_column, cells)))
            # Below a line of the same width, one known name can be a value of a data row.
            is_below_title = max_width_above < max(width, 2)
            has_header_above = any(score[0] and score[2] >= width for score in scores)
            if is_below_title or (known_count > 1 and not has_header_above):
                scores.append((known_count, -index, width))
        max_width_above = max(max_width_above, width)
    best_score = max(scores, default=(0, 0, 0))
    # If no name is recognized, a line of one cell is a title if a wider line follows.
    return (
        best_score
        if best_score[0]
        else next((score for score in scores if score[2] > 1), best_score)
    )


def _split_lines(lines: Sequence[str], separator: str) -> Iterator[list[str]]:
    """Yield each line's cells. A record with wrapped cells has them all on its first line."""
    # Truncated, since under another separator an entire line is one cell.
    lines = [line[:MAX_CELL_CHARACTERS] for line in lines]
    index = 0
    while index < len(lines):
        candidate_lines = lines[index:]
        reader = csv.reader(
            candidate_lines, delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            cells, line_count = next(reader), reader.line_num
        except csv.Error:
            # A stray quote, as a title may have, applies to its own line only.
            reader = csv.reader(candidate_lines[:1], delimiter=separator, skipinitialspace=True)
            cells, line_count = next(reader), 1
        yield cells
        yield from [[]] * (line_count - 1)
        index += line_count


def _deduplicate_column_names(header: list[str]) -> list[str]:
    """Number each repeated name, so that no column is lost."""
    names, occurrence_counts = [], Counter[str]()
    for name in header:
        occurrence_counts[name] += 1
        names.append(
            name
            if occurrence_counts[name] == 1
            else f"{name} (repeat {occurrence_counts[name] - 1})".strip()
        )
    return names
