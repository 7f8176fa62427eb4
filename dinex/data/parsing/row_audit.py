"""Checks that compare a row with the rest of its file: ids, labels and cell counts."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from dinex.data.disk_backed import create_temporary_database
from dinex.data.formats.delimited import DelimitedRecord, Record
from dinex.data.formats.spreadsheet import is_dinex_output
from dinex.data.normalization import normalize_label
from dinex.data.parsing.records import MultipleLabelsError
from dinex.data.schema import Row
from dinex.errors import InputError

# A column with more distinct values is free text, and is not audited.
_MAX_LABEL_COUNT = 5_000
_ID_BATCH_SIZE = 1_000
_MIN_SENTENCE_WORDS = 3
# Above this fraction, an export is a multi-label dataset and not one with a few annotation errors.
_MAX_MULTI_LABEL_FRACTION = 0.1
_LABEL_SEPARATOR = re.compile(r"[|#;,]")
_SHORT = "have fewer cells than the header, and their last columns were read as empty"
_PARTLY_EMPTY = "have an empty text field beside a filled one"
_MULTILINE = "span several lines between quotes"


@dataclass
class _LabelUsage:
    label: str
    location: str
    """The first row that has the label."""
    is_spaced: bool
    """Whether that row has a space between the separator and the label, as a sentence has."""
    explanation: str
    row_count: int = 0
    short_row_count: int = 0


class RowAudit:
    """Collects evidence from each row. `check_rows` raises InputError or returns the notices."""

    def __init__(self) -> None:
        self._database = create_temporary_database(self, "CREATE TABLE ids (id)")
        self._pending_ids: list[tuple[str]] = []
        self._row_count = 0
        self._usages: dict[str, _LabelUsage] = {}
        self._irregular_counts: Counter[str] = Counter()
        self._irregular_locations: dict[str, str] = {}
        self._multi_label_count = 0
        self._first_multi_label_message = ""

    def add_row(self, location: str, record: Record, row: Row) -> None:
        """Record `row`, which was parsed from `record` at `location`."""
        self._row_count += 1
        self._pending_ids.append((row.id,))
        if len(self._pending_ids) >= _ID_BATCH_SIZE:
            self._flush_ids()
        if any(row.fields.values()) and not all(row.fields.values()):
            self._add_irregularity(_PARTLY_EMPTY, location)
        delimited = record if isinstance(record, DelimitedRecord) else None
        if delimited and delimited.is_short:
            self._add_irregularity(_SHORT, location)
        # With one column, nothing distinguishes two stray quotes from a multi-line cell.
        if delimited and len(delimited) == 1 and "\n" in delimited.source.strip():
            self._add_irregularity(_MULTILINE, location)
        if not row.label or row.choices or len(self._usages) > _MAX_LABEL_COUNT:
            return
        key = normalize_label(row.label)
        if key not in self._usages:
            is_spaced, explanation = False, ""
            if delimited and _could_be_shifted(delimited, row.label):
                is_spaced = f"{delimited.separator} {row.label}" in delimited.source
                explanation = row.explanation[:200]
            self._usages[key] = _LabelUsage(row.label, location, is_spaced, explanation)
        self._usages[key].row_count += 1
        self._usages[key].short_row_count += bool(delimited and delimited.is_short)

    def add_multi_label_item(self, location: str, error: MultipleLabelsError) -> None:
        """Record an exported item that was skipped because it has several labels."""
        self._multi_label_count += 1
        self._first_multi_label_message = self._first_multi_label_message or f"{location}: {error}"

    def check_rows(self) -> list[str]:
        """Raise InputError for a row that was misread, or else return the notices."""
        notices = []
        if self._multi_label_count:
            item_count = self._row_count + self._multi_label_count
            message = self._first_multi_label_message
            if self._multi_label_count > _MAX_MULTI_LABEL_FRACTION * item_count:
                raise InputError(f"{message} ({self._multi_label_count:,} such rows)", "label")
            notices.append(f"{message}; such rows were left out")
        if len(self._usages) <= _MAX_LABEL_COUNT:
            notices += self._check_labels()
        for description, count in self._irregular_counts.items():
            location = self._irregular_locations[description]
            notices.append(f"{count:,} rows {description}; the first is {location}")
        return notices + list(self._describe_repeated_ids())

    def _add_irregularity(self, description: str, location: str) -> None:
        self._irregular_counts[description] += 1
        self._irregular_locations.setdefault(description, location)

    def _flush_ids(self) -> None:
        self._database.executemany("INSERT INTO ids VALUES (?)", self._pending_ids)
        self._pending_ids.clear()

    def _describe_repeated_ids(self) -> Iterator[str]:
        self._flush_ids()
        repeat_count, example_id = self._database.execute(
            "SELECT sum(repeats), min(id) FROM"
            " (SELECT id, count(*) - 1 AS repeats FROM ids GROUP BY id HAVING repeats)"
        ).fetchone()
        if repeat_count:
            yield f"{repeat_count:,} rows repeat an earlier row's id, such as {example_id!r}"

    def _check_labels(self) -> list[str]:
        usages = self._usages.values()
        has_unspaced_label = any(not usage.is_spaced for usage in usages)
        has_complete_row = any(usage.short_row_count < usage.row_count for usage in usages)
        has_simple_label = any("|" not in usage.label for usage in usages)
        notices: dict[str, str] = {}
        for key, usage in self._usages.items():
            prefix = f"{usage.location}: the label {usage.label!r}"
            word_count = len(usage.label.split())
            is_unique = usage.row_count == 1
            is_always_short = usage.short_row_count == usage.row_count
            if has_complete_row and is_always_short and (is_unique or word_count > 1):
                raise InputError(
                    f"{prefix} is only in rows with fewer cells than the header, so a cell is "
                    "probably missing; write a separator for each empty cell",
                    "label",
                )
            explanation_key = normalize_label(usage.explanation)
            precedes_label = explanation_key not in ("", key) and explanation_key in self._usages
            follows_comma = usage.is_spaced and has_unspaced_label and word_count > 1
            if is_unique and (precedes_label or follows_comma):
                raise InputError(
                    f"{prefix} is in no other row, and is probably the end of the previous cell; "
                    "quote any cell that contains the separator, or the label if it is correct",
                    "label",
                )
            parts = [part.strip() for part in _LABEL_SEPARATOR.split(usage.label)]
            known_count = sum(normalize_label(part) in self._usages for part in parts)
            is_pipe_list = "|" in usage.label and known_count > 0
            if len(parts) > 1 and (known_count == len(parts) or is_pipe_list):
                raise InputError(f"{usage.location}: {MultipleLabelsError(parts)}", "label")
            if "|" in usage.label and has_simple_label:
                notices.setdefault("list", f"{prefix} is read as one class, not as several labels")
            elif is_unique and word_count >= _MIN_SENTENCE_WORDS:
                notices.setdefault("unique", f"{prefix} is in no other row; check that row's cells")
        return list(notices.values())


def _could_be_shifted(record: DelimitedRecord, label: str) -> bool:
    """A quoted `label` is a complete cell, and DINEX quotes every cell that needs it."""
    return f'"{label}"' not in record.source and not is_dinex_output(record)
