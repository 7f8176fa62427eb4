"""What every augmentation stage stores: added rows, rejected rows and a summary."""

import itertools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dinex.data.corpus import TOO_LONG, Corpus
from dinex.data.formats.delimited import Record
from dinex.data.schema import Row
from dinex.engines.failures import MAX_REPORTED_IDS
from dinex.evaluation.text_metrics import compare_diversity
from dinex.pipeline.stage import Stage
from dinex.storage.store import Artifact

ADDED_FILE, REJECTED_FILE = "added.jsonl", "rejected.jsonl"
_VALIDATED_TEXT_COUNT = 200
_ADDED_EXAMPLE_COUNT, _EXAMPLES_PER_REASON = 10, 2


class AugmentationStage(Stage):
    """The last stage of an augmentation method."""

    @abstractmethod
    def select_added_rows(self, train_rows: Sequence[Row]) -> Iterable[Row]:
        """Return the rows to add to one generator's `train_rows`. The cap is per generator."""

    def iter_added_records(self) -> Iterator[Record]:
        """Return the added rows with their provenance, as the user gets them."""
        return (record for _, record in self.artifact.read_lines(ADDED_FILE))

    def iter_rejected_records(self) -> Iterator[Record]:
        return self.artifact.read_lines(REJECTED_FILE)

    def select_examples(self) -> dict[str, list[Record]]:
        """Return the first added rows, and the first rejected rows for each reason."""
        rejection_counts = self.artifact.read_summary()["rejected"]
        missing_count = sum(min(count, _EXAMPLES_PER_REASON) for count in rejection_counts.values())
        examples_by_reason = defaultdict[str, list[Record]](list)
        for record in self.iter_rejected_records():
            if not missing_count:
                break
            reason = record["reason"]
            if (
                reason in rejection_counts
                and len(examples_by_reason[reason]) < _EXAMPLES_PER_REASON
            ):
                examples_by_reason[reason].append(record)
                missing_count -= 1
        return {
            "Added": list(itertools.islice(self.iter_added_records(), _ADDED_EXAMPLE_COUNT)),
            "Rejected": list(itertools.chain.from_iterable(examples_by_reason.values())),
        }

    def _save_results(
        self,
        corpus: Corpus,
        added: Iterable[tuple[Row, Record]],
        rejected: Iterable[Record],
        summary: dict[str, Any],
    ) -> None:
        """Complete the artifact. `added` has each row as a generator reads it and as a record."""
        self.artifact.write_lines(ADDED_FILE, added)
        self.artifact.write_lines(REJECTED_FILE, rejected)
        added_fraction = summary["kept"] / max(summary["kept"] + corpus.explained_row_count, 1)
        added_texts = (row.explanation for row in iter_added_rows(self.artifact))
        diversity = compare_diversity(corpus.iter_texts(), added_texts, added_fraction)
        self.artifact.mark_complete(summary | {"diversity": diversity})


def iter_added_rows(artifact: Artifact) -> Iterator[Row]:
    """Return the rows that an augmentation stage added, as a generator reads them."""
    return (Row.from_dict(row) for row, _ in artifact.read_lines(ADDED_FILE))


def list_too_long_ids(*corpora: Corpus) -> list[str]:
    """Return the first ids of the rows whose explanation is over the length limit."""
    row_ids = (
        entry.row.id
        for corpus in corpora
        if corpus.excluded_counts[TOO_LONG]
        for entry, reason in corpus.iter_unusable_entries()
        if reason == TOO_LONG
    )
    return list(itertools.islice(row_ids, MAX_REPORTED_IDS))


def sample_texts(corpus: Corpus) -> list[str]:
    """Return enough explanations to check that a tokenizer can read them."""
    texts = (text for _, text in corpus.iter_distinct_texts())
    return list(itertools.islice(texts, _VALIDATED_TEXT_COUNT))
