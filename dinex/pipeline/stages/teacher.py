"""Complete a training job's splits with a teacher."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dinex.annotation.summary import AnnotatedRow
from dinex.annotation.teacher import Annotation
from dinex.data.disk_backed import DiskBackedList, filter_items
from dinex.data.sampling import sample_training_rows
from dinex.data.schema import Row
from dinex.data.sources.registry import SPLITS, Split
from dinex.data.splits import Splits
from dinex.errors import InputError
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.annotate import AnnotateStage
from dinex.pipeline.stages.defaults import resolve_explain_job

# A fine-tuned generator selects its epoch by the loss on these rows' explanations.
_EXPLAINED_VALIDATION_ROWS = 32
_PLACEHOLDER_EXPLANATION = "The teacher has not written this explanation yet."


class SplitAnnotator:
    """Plans the teacher's `stage` for `splits`.

    A test row gets no explanation. One without a label gets the teacher's, which only scores it.
    """

    def __init__(self, context: RunContext, splits: Splits) -> None:
        self._job, self._splits = resolve_explain_job(context), splits
        rows = DiskBackedList(itertools.chain.from_iterable(map(self._iter_requests, SPLITS)))
        self.stage = AnnotateStage(context, splits.task, rows)

    def complete_splits(self) -> Splits:
        """Return the splits with the teacher's values.

        Until `stage` has run, they are placeholders, with which the later stages can be validated.
        """
        splits, annotated_rows = self._splits, self.stage.iter_annotated_rows()
        if not self.stage.is_cached():
            annotated_rows = self._iter_placeholders()
        rows, counts = dict(splits.rows), dict(splits.counts)
        for split in SPLITS[:2]:
            split_rows = itertools.islice(annotated_rows, len(splits.rows[split]))
            completed_rows = (
                annotation.complete_row(row) if annotation else row
                for row, annotation in split_rows
            )
            rows[split] = filter_items(completed_rows, lambda row: row.label is not None)
            if not rows[split]:
                raise InputError(f"the teacher labelled none of the {split} rows")
            if missing_count := len(splits.rows[split]) - len(rows[split]):
                counts[split] = counts[split] | {
                    "no label from the teacher": missing_count,
                    "used": len(rows[split]),
                }
        teacher_labels = DiskBackedList(
            saved_label or (annotation.label if annotation else None)
            for saved_label, (_, annotation) in zip(
                splits.teacher_labels, annotated_rows, strict=True
            )
        )
        return replace(splits, rows=rows, counts=counts, teacher_labels=teacher_labels)

    def _iter_requests(self, split: Split) -> Iterator[tuple[Row, bool]]:
        """Yield each row of `split`, and whether the teacher explains it."""
        job, rows = self._job, self._splits.rows[split]
        if split == "test":
            # A label that an earlier teacher wrote is not requested again.
            for row, label in zip(rows, self._splits.teacher_labels, strict=True):
                yield replace(row, label=row.label or label), False
            return
        selected_rows: Sequence[Row] = ()
        is_finetuned = (
            job.predictor.explanations == "generated" and job.generator.mode == "finetune"
        )
        if job.predictor.explanations != "none" and split == "train":
            selected_rows = self._sample_unexplained(rows, job.teacher.limit)
        elif job.predictor.explanations == "gold":
            selected_rows = rows
        elif is_finetuned:
            selected_rows = self._sample_unexplained(rows, _EXPLAINED_VALIDATION_ROWS)
        selected_contexts = {hash(row.context) for row in selected_rows}
        for row in rows:
            # An unlabelled row's explanation comes with its label.
            is_free = split == "train" and row.label is None and bool(selected_contexts)
            yield row, is_free or hash(row.context) in selected_contexts

    def _sample_unexplained(self, rows: Sequence[Row], limit: int | None) -> Sequence[Row]:
        # A stratified sample has a row of each label, and an unlabelled one.
        row_count = limit and max(limit, len(self._splits.task.labels) + 1)
        unexplained_rows = filter_items(rows, lambda row: not row.explanation)
        return sample_training_rows(unexplained_rows, row_count, self._job.data.seed)

    def _iter_placeholders(self) -> Iterator[AnnotatedRow]:
        for split in SPLITS:
            for index, (row, should_explain) in enumerate(self._iter_requests(split)):
                candidates = self._splits.task.get_candidates(row)
                explanation = _PLACEHOLDER_EXPLANATION if should_explain else None
                yield row, Annotation(candidates[index % len(candidates)], explanation=explanation)
