"""Convert ComVE's two published layouts, neither of which is a single labelled table."""

import csv
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dinex.data.formats.delimited import LocatedRecord, Record
from dinex.data.formats.readers import open_text
from dinex.data.parsing.columns import normalize_column_name
from dinex.errors import InputError
from dinex.hashing import compute_hash

COMVE_FIELDS = ("sent0", "sent1")
_STATEMENT_COLUMNS = ("correctstatement", "incorrectstatement")
_EXPLANATION_COLUMNS = ("rightreason1", "rightreason2", "rightreason3")
_SUBTASK_A = re.compile(r"subtaskA_(data_all|(?:dev|test)_data)\.csv")


def is_comve_column(name: str) -> bool:
    return normalize_column_name(name) in _STATEMENT_COLUMNS + _EXPLANATION_COLUMNS


def convert_comve_records(path: Path, records: Iterable[LocatedRecord]) -> Iterator[LocatedRecord]:
    """Convert the `records` of the file `path` if it has a ComVE layout, or else yield them."""
    if match := _SUBTASK_A.fullmatch(path.name):
        name = "answers_all.csv" if match[1] == "data_all" else "gold_answers.csv"
        labels_by_id = _read_cells_by_id(path.with_name(f"subtaskA_{name}"))
        explanations_by_id = _read_cells_by_id(path.with_name(f"subtaskC_{name}"))
        for location, record in records:
            row_id = record.get("id", "")
            if labels_by_id and labels_by_id.get(row_id) not in (["0"], ["1"]):
                raise InputError(f"{location}: subtaskA_{name} has no 0 or 1 for id {row_id!r}")
            label = COMVE_FIELDS[int(labels_by_id[row_id][0])] if labels_by_id else None
            yield (
                location,
                record | {"label": label, "explanation": explanations_by_id.get(row_id, [])},
            )
    else:
        for location, record in records:
            yield (
                location,
                _shuffle_statements(record) if _has_merged_layout(tuple(record)) else record,
            )


@functools.lru_cache(maxsize=64)
def _has_merged_layout(names: tuple[str, ...]) -> bool:
    return set(_STATEMENT_COLUMNS) <= set(map(normalize_column_name, names))


def _read_cells_by_id(path: Path) -> dict[str, list[str]]:
    if not path.exists():
        return {}
    with open_text(path) as file:
        # These files have no header.
        return {cells[0]: cells[1:] for cells in csv.reader(file) if cells}


def _shuffle_statements(record: Record) -> Record:
    cells = {normalize_column_name(name): value for name, value in record.items()}
    correct, incorrect = (str(cells[name]).strip() for name in _STATEMENT_COLUMNS)
    # The column order would leak the label, so a hash of the pair determines the order instead.
    first, second = sorted(
        (correct, incorrect), key=lambda text: compute_hash(text, sorted((correct, incorrect)))
    )
    return {
        "sent0": first,
        "sent1": second,
        "label": COMVE_FIELDS[0 if first == incorrect else 1],
        "explanation": [cells.get(name) for name in _EXPLANATION_COLUMNS],
    }
