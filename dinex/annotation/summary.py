"""Account for every annotated row, and build the records of rejections and disagreements."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from dinex.annotation.teacher import Annotation
from dinex.data.formats.delimited import Record
from dinex.data.schema import Row
from dinex.engines.completions import FailureReason
from dinex.engines.failures import MAX_REPORTED_IDS

# A row as the user gave it, and the teacher's result, which is None if the row needed none.
AnnotatedRow = tuple[Row, Annotation | None]


def summarize_annotations(annotated_rows: Iterable[AnnotatedRow]) -> dict[str, Any]:
    """Return the counts of metrics.json. `failed_ids` has the first ids without a completion."""
    names = ("rows", "requested", "labels_written", "explanations_written", "disagreements")
    counts = Counter(dict.fromkeys([*names, "unlabelled", "unexplained"], 0))
    rejection_counts: Counter[str] = Counter()
    failed_ids: dict[str, list[str]] = {}
    for row, annotation in annotated_rows:
        counts["rows"] += 1
        result = annotation or Annotation()
        counts["requested"] += annotation is not None
        counts["labels_written"] += row.label is None and result.label is not None
        counts["unlabelled"] += row.label is None and result.label is None
        counts["explanations_written"] += result.explanation is not None
        counts["unexplained"] += not row.explanation and result.explanation is None
        counts["disagreements"] += result.is_confirmed
        rejection_counts.update(rejection.reason for rejection in result.rejections)
        for reason in {rejection.reason for rejection in result.rejections}:
            if reason in FailureReason and len(failed_ids.get(reason, ())) < MAX_REPORTED_IDS:
                failed_ids.setdefault(reason, []).append(row.id)
    return {**counts, "rejected": dict(rejection_counts.most_common()), "failed_ids": failed_ids}


def iter_rejection_records(annotated_rows: Iterable[AnnotatedRow]) -> Iterator[Record]:
    """Yield each completion that was not used. A later attempt for its row may have been."""
    for row, annotation in annotated_rows:
        for text, reason, detail in annotation.rejections if annotation else ():
            record = {"reason": reason, "source_id": row.id, "explanation": text}
            yield record | {"detail": detail} if detail else record


def iter_disagreement_records(annotated_rows: Iterable[AnnotatedRow]) -> Iterator[Record]:
    """Yield each row for which the teacher twice gave the same answer, and not the row's label."""
    for row, annotation in annotated_rows:
        if annotation and annotation.is_confirmed:
            yield row.to_canonical() | {
                "teacher_label": annotation.label,
                "teacher_reason": annotation.label_reason,
            }
