"""Build output records: the source row, its new explanation, and the provenance columns."""

import dataclasses

from dinex.augmentation.rewriter import Candidate
from dinex.data.corpus import CorpusEntry
from dinex.data.formats.delimited import Record
from dinex.data.parsing.columns import rename_conflicting_columns

PROVENANCE_COLUMNS = ("id", "explanation", "source_id", "method", "model", "score")
_RESERVED_COLUMNS = (
    *PROVENANCE_COLUMNS,
    "label",
    "choices",
    "instruction",
    "source_explanation",
    "source_corpus",
)


def create_id(entry: CorpusEntry, method: str, ordinal: int) -> str:
    """Return the id of a rewrite of `entry`. `ordinal` counts a row's rewrites from 1."""
    return f"{entry.row.id}{entry.id_suffix}-{method}-{ordinal}"


def create_rewrite_record(
    entry: CorpusEntry, ordinal: int, candidate: Candidate, method: str, model: str | None
) -> Record:
    """Return the output record of one rewrite. `ordinal` is as in `create_id`."""
    source = entry.row
    row = dataclasses.replace(source, id=create_id(entry, method, ordinal))
    row_columns = row.to_canonical() | {"explanation": candidate.text}
    provenance = _create_provenance(entry, method, model, candidate.score)
    provenance |= {"source_explanation": source.explanation}
    if candidate.instruction:
        provenance["instruction"] = candidate.instruction
    return _merge_columns(row_columns, entry, provenance)


def create_retrieval_record(entry: CorpusEntry, score: float | None, model: str) -> Record:
    """Return the output record of a row that SSS retrieved, with the scorer `model`'s `score`."""
    source = entry.row
    row = dataclasses.replace(source, id=f"{entry.origin}:{source.id}{entry.id_suffix}")
    row_columns = row.to_canonical() | {"explanation": source.explanation}
    provenance = _create_provenance(entry, "sss", model, score) | {"source_corpus": entry.origin}
    return _merge_columns(row_columns, entry, provenance)


def create_rejection_record(record: Record, reason: str, detail: str | None = None) -> Record:
    """Return `record`'s reserved columns with `reason`, and the engine's message `detail`."""
    reason_columns: Record = {"reason": reason, "detail": detail} if detail else {"reason": reason}
    # An input column named `reason` is common, and stays in the source row.
    return reason_columns | {name: record[name] for name in _RESERVED_COLUMNS[1:] if name in record}


def _create_provenance(
    entry: CorpusEntry, method: str, model: str | None, score: float | None
) -> Record:
    rounded_score = None if score is None else round(score, 4)
    return {"source_id": entry.row.id, "method": method, "model": model, "score": rounded_score}


def _merge_columns(row_columns: Record, entry: CorpusEntry, provenance: Record) -> Record:
    return row_columns | get_unmapped_columns(entry, _RESERVED_COLUMNS) | provenance


def get_unmapped_columns(entry: CorpusEntry, reserved_names: tuple[str, ...]) -> Record:
    """Return the columns of `entry`, renamed where a field or `reserved_names` has their name."""
    columns = entry.unmapped_columns
    names = rename_conflicting_columns(tuple(columns), (*reserved_names, *entry.row.fields))
    return dict(zip(names, columns.values(), strict=True))
