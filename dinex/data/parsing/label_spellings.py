"""Give each fixed label one spelling across rows and splits."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence

from dinex.data.disk_backed import DiskBackedList
from dinex.data.normalization import normalize_label
from dinex.data.schema import Row


def merge_label_spellings(rows: DiskBackedList[Row]) -> DiskBackedList[Row]:
    """Give the spelling variants of each fixed label one spelling."""
    counts = Counter(row.label for row in rows if row.label and not row.choices)
    if len(set(map(normalize_label, counts))) == len(counts):
        return rows
    # Prefer the most frequent spelling, and on a tie, one that needs no normalization except case.
    preferred_labels = sorted(
        counts, key=lambda label: (-counts[label], label.casefold() != normalize_label(label))
    )
    return canonicalize_labels(rows, preferred_labels)


def canonicalize_labels(rows: DiskBackedList[Row], labels: Sequence[str]) -> DiskBackedList[Row]:
    """Replace each row's label by the first of `labels` with the same `normalize_label` result."""
    spellings = {normalize_label(label): label for label in reversed(labels)}

    @functools.lru_cache(1024)
    def get_spelling(label: str) -> str:
        return spellings.get(normalize_label(label), label)

    def canonicalize_row(row: Row) -> Row:
        label = get_spelling(row.label) if row.label else row.label
        return row if label == row.label else dataclasses.replace(row, label=label)

    if all(canonicalize_row(row) is row for row in rows):
        return rows
    return DiskBackedList(map(canonicalize_row, rows))
