"""Blinded annotation files, in which people judge the same comparisons as the LLM judge."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dinex.data.formats.delimited import Record
from dinex.data.formats.readers import read_records
from dinex.errors import InputError
from dinex.evaluation.llm_judge import PairwiseComparison, format_row, invert_verdict
from dinex.evaluation.verdict_parsing import Verdict, parse_verdict
from dinex.hashing import compute_hash

ITEM_COLUMN, VERDICT_COLUMN = "item", "better (1, 2 or tie)"


def create_annotation_rows(comparisons: Iterable[PairwiseComparison]) -> list[Record]:
    """Return a record per distinct comparison. No ordering reveals which variant wrote a text."""
    comparisons_by_id = {
        comparison.id: comparison for comparison in comparisons if not comparison.is_identical
    }
    records: list[Record] = []
    for item_id, comparison in sorted(comparisons_by_id.items()):
        first, second = comparison.candidate, comparison.baseline
        if not _is_candidate_first(comparison):
            first, second = second, first
        context = {"question": format_row(comparison.row), "correct answer": comparison.row.label}
        texts = {"explanation 1": first, "explanation 2": second}
        records.append({ITEM_COLUMN: item_id, **context, **texts, VERDICT_COLUMN: ""})
    return records


def read_annotations(path: Path, known_ids: set[str]) -> Iterator[tuple[str, Verdict]]:
    """Yield each annotated item's id, which must be in `known_ids`, and its verdict.

    The verdict is on the explanation that the file shows first.
    """
    for location, record in read_records(
        path, lambda name: name.strip().casefold() in (ITEM_COLUMN, VERDICT_COLUMN)
    ):
        cells = {name.strip().casefold(): value for name, value in record.items()}
        if not {ITEM_COLUMN, VERDICT_COLUMN} <= cells.keys():
            raise InputError(f"{path} needs the columns {ITEM_COLUMN!r} and {VERDICT_COLUMN!r}")
        if not (verdict_text := str(cells[VERDICT_COLUMN] or "").strip()):
            continue
        item_id, verdict = str(cells[ITEM_COLUMN]).strip().casefold(), parse_verdict(verdict_text)
        if item_id not in known_ids:
            raise InputError(f"{path}, {location}: {item_id!r} is not an item id of this study")
        if not verdict:
            raise InputError(f"{path}, {location}: {verdict_text!r} is not 1, 2 or tie")
        yield item_id, verdict


def unblind_annotations(
    comparisons: Sequence[PairwiseComparison], annotations: Sequence[tuple[str, Verdict]]
) -> Iterator[tuple[int, Verdict]]:
    """Yield the index in `comparisons` of each annotation, and its verdict on the candidate.

    An annotation of any other comparison is skipped.
    """
    indices = {comparison.id: index for index, comparison in enumerate(comparisons)}
    for item_id, verdict in annotations:
        if (index := indices.get(item_id)) is not None:
            is_candidate_first = _is_candidate_first(comparisons[index])
            yield index, verdict if is_candidate_first else invert_verdict(verdict)


def _is_candidate_first(comparison: PairwiseComparison) -> bool:
    item_id = comparison.id
    return compute_hash(item_id, comparison.candidate) < compute_hash(item_id, comparison.baseline)
