"""Recognize the labels that `dinex annotate` wrote, so that none is scored as a gold label."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from dinex.data.disk_backed import DiskBackedList
from dinex.data.parsing.columns import normalize_column_name
from dinex.data.schema import Row

LABEL_MODEL, EXPLANATION_MODEL = "label_model", "explanation_model"


def find_mark(names: Iterable[str], column: str) -> str | None:
    """Return the one of `names` that is `column`, in any letter case or punctuation."""
    expected_name = normalize_column_name(column)
    return next((name for name in names if normalize_column_name(name) == expected_name), None)


class ModelLabels:
    """The rows of one or more files whose label is marked as a model's."""

    def __init__(self) -> None:
        self._context_hashes: set[int] = set()
        self._columns_by_names: dict[tuple[str, ...], str | None] = {}

    def add_row(self, row: Row, record: Mapping[str, object]) -> None:
        """Remember `row` if its `record` has the mark."""
        if (names := tuple(record)) not in self._columns_by_names:
            self._columns_by_names[names] = find_mark(map(str, names), LABEL_MODEL)
        value = record.get(self._columns_by_names[names] or LABEL_MODEL)
        if isinstance(value, str) and value.strip():
            self._context_hashes.add(hash(row.context))

    def separate_labels(
        self, rows: DiskBackedList[Row]
    ) -> tuple[DiskBackedList[Row], DiskBackedList[str | None]]:
        """Return `rows` without the marked labels, and for each row the label that was removed."""
        labels = DiskBackedList(
            row.label if hash(row.context) in self._context_hashes else None for row in rows
        )
        if not self._context_hashes:
            return rows, labels
        pairs = zip(rows, labels, strict=True)
        return DiskBackedList(
            replace(row, label=None) if label else row for row, label in pairs
        ), labels
