"""Stream records from a sequence of JSON objects or a JSON array, in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from dinex.data.formats.delimited import IsColumn, LocatedRecord
from dinex.data.formats.limits import MAX_DEPTH, MAX_RECORD_CHARACTERS
from dinex.errors import InputError

CHUNK_CHARACTERS = 1 << 16
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
# The maximum length of a token, other than a string, that a chunk boundary can split.
_MAX_TOKEN_CHARACTERS = 12


def read_json_records(name: str, file: TextIO, is_column: IsColumn) -> Iterator[LocatedRecord]:
    """Yield each record of `file` with its location, which starts with `name`.

    `is_column` recognizes column names, to distinguish a single record from a wrapper object.
    """
    cursor = _Cursor(name, file)
    is_first = True
    while cursor.peek_character():
        if cursor.consume_character("["):
            while not cursor.consume_character("]"):
                yield cursor.read_record()
                if not cursor.consume_character(",") and cursor.peek_character() != "]":
                    raise cursor.create_error("expected a comma, or the end of the list")
        else:
            location, record = cursor.read_record()
            if is_first and not cursor.peek_character():
                yield from _unwrap_records(location, record, is_column)
            else:
                yield location, record
        is_first = False


def _unwrap_records(
    location: str, document: dict[str, Any], is_column: IsColumn
) -> Iterator[LocatedRecord]:
    """Yield the rows of a file's only object: a nested list, pandas columns, or the object."""
    values = list(document.values())
    record_lists = {
        name: value
        for name, value in document.items()
        if value and isinstance(value, list) and all(isinstance(item, dict) for item in value)
    }
    if record_lists and not any(is_column(name) for name in document.keys() - {"id"}):
        if len(record_lists) > 1:
            raise InputError(
                f"{location}: {list(record_lists)} could each be the rows; save one to a file"
            )
        rows = next(iter(record_lists.values()))
    elif values and all(_is_pandas_column(item, values[0]) for item in values):
        rows = [{name: cells[index] for name, cells in document.items()} for index in values[0]]
    else:
        yield location, document
        return
    yield from ((f"{location}, item {item_number}", row) for item_number, row in enumerate(rows, 1))


def _is_pandas_column(value: object, first_column: Any) -> bool:
    return (
        isinstance(value, dict)
        and all(map(str.isdigit, value))
        and value.keys() == first_column.keys()
    )


class _Cursor:
    """A position in a JSON stream, with a buffer that grows to fit one value."""

    def __init__(self, name: str, file: TextIO) -> None:
        self._name, self._file, self._decoder = name, file, json.JSONDecoder()
        self._buffer, self._position, self._line_number = "", 0, 1

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance_to(len(self._buffer))
            if not self._read_chunk():
                return ""
        self._advance_to(match.start())
        return match[0]

    def consume_character(self, character: str) -> bool:
        if self.peek_character() != character:
            return False
        self._position += 1
        return True

    def read_record(self) -> LocatedRecord:
        if (character := self.peek_character()) != "{":
            actual = repr(character) if character else "the end"
            raise self.create_error(f"expected a JSON object, found {actual}")
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self._buffer) - _MAX_TOKEN_CHARACTERS
                if not (
                    (is_near_end or error.msg.startswith("Unterminated")) and self._read_chunk()
                ):
                    line_offset = self._buffer.count("\n", self._position, error.pos)
                    line_suffix = (
                        f" on line {self._line_number + line_offset}" if line_offset else ""
                    )
                    raise self.create_error(f"not valid JSON ({error.msg}{line_suffix})") from None
            except RecursionError:
                raise self.create_error(
                    f"it is nested deeper than the limit of {MAX_DEPTH}"
                ) from None
            except ValueError as error:
                raise self.create_error(f"not valid JSON ({error})") from None
        location = f"{self._name}, line {self._line_number}"
        self._advance_to(end)
        return location, value

    def create_error(self, reason: str) -> InputError:
        return InputError(f"{self._name}, line {self._line_number}: {reason}")

    def _advance_to(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_chunk(self) -> bool:
        buffered = self._buffer[self._position :]
        if len(buffered) >= MAX_RECORD_CHARACTERS:
            raise self.create_error(
                f"one object is over the limit of {MAX_RECORD_CHARACTERS:,} characters; "
                "if it contains the rows, save them as one object per line"
            )
        # Doubled, so that a long object is not parsed again for every chunk.
        size = min(max(CHUNK_CHARACTERS, len(buffered)), MAX_RECORD_CHARACTERS - len(buffered))
        chunk = self._file.read(size)
        self._buffer, self._position = buffered + chunk, 0
        return bool(chunk)
