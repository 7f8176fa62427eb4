"""Select rewrites in the corpus's seeded order until the cap is reached."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from dinex.augmentation.rewriter import Candidate, RejectionReason
from dinex.data.corpus import Corpus
from dinex.data.disk_backed import create_temporary_database
from dinex.data.normalization import normalize_text


class RewriteSelection:
    """Records each evaluated candidate and its rejection reason in a temporary database.

    Selection stops at `row_cap` kept rewrites, or after `max_tried_rows` rows of `corpus`.
    """

    def __init__(self, corpus: Corpus, row_cap: int, max_tried_rows: int) -> None:
        self._corpus, self._row_cap, self._max_tried_rows = corpus, row_cap, max_tried_rows
        self._database = create_temporary_database(
            self,
            "CREATE TABLE kept_texts (normalized_text PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE candidates (row_index, text, reason, score, instruction, detail)",
        )
        self.tried_count = self.kept_count = 0
        self.rejection_counts: Counter[str] = Counter()

    def iter_source_texts(self) -> Iterator[tuple[int, str]]:
        """Iterate over the row index and the text of each distinct explanation to rewrite."""
        return itertools.islice(
            self._corpus.iter_distinct_texts(), self._max_tried_rows if self._row_cap else 0
        )

    def add_candidates(self, candidate_lists: Iterable[Sequence[Candidate]]) -> None:
        """Select from `candidate_lists`, which has one item per text of `iter_source_texts`.

        The iterable is consumed only until the cap is reached. Each distinct text is assigned to
        one row first; rows that duplicate a text then reuse its candidates.
        """
        for (row_index, _), candidates in zip(
            self.iter_source_texts(), candidate_lists, strict=True
        ):
            self._record_candidates(row_index, map(self._reject_if_duplicate, candidates))
            if self._is_complete:
                break
        self._database.execute("CREATE INDEX by_row_index ON candidates (row_index)")
        if self._is_complete:
            return
        for row_index, original_index in self._corpus.iter_duplicates():
            cursor = self._database.execute(
                "SELECT * FROM candidates WHERE row_index = ? ORDER BY rowid", (original_index,)
            )
            self._record_candidates(row_index, [Candidate(*values) for _, *values in cursor])
            if self._is_complete:
                break

    def iter_candidates(self, *, kept: bool) -> Iterator[tuple[int, int, Candidate]]:
        """Yield the kept or the rejected candidates in input order.

        Each item is the row index, the candidate's ordinal within that row from 1, and the
        candidate.
        """
        cursor = self._database.execute(
            "SELECT * FROM candidates WHERE (reason IS NULL) = ? ORDER BY row_index, rowid", (kept,)
        )
        for row_index, row_records in itertools.groupby(cursor, lambda values: values[0]):
            for ordinal, (_, *values) in enumerate(row_records, 1):
                yield row_index, ordinal, Candidate(*values)

    @property
    def _is_complete(self) -> bool:
        return self.kept_count >= self._row_cap or self.tried_count >= self._max_tried_rows

    def _reject_if_duplicate(self, candidate: Candidate) -> Candidate:
        if candidate.reason is None:
            query = "INSERT OR IGNORE INTO kept_texts VALUES (?)"
            parameters = (normalize_text(candidate.text),)
            is_in_corpus = self._corpus.has_normalized_text(candidate.text)
            if is_in_corpus or not self._database.execute(query, parameters).rowcount:
                return dataclasses.replace(candidate, reason=RejectionReason.DUPLICATE)
        return candidate

    def _record_candidates(self, row_index: int, candidates: Iterable[Candidate]) -> None:
        self.tried_count += 1
        for candidate in candidates:
            reason = None if candidate.reason is None else str(candidate.reason)
            values = (
                row_index,
                candidate.text,
                reason,
                candidate.score,
                candidate.instruction,
                candidate.detail,
            )
            self._database.execute("INSERT INTO candidates VALUES (?, ?, ?, ?, ?, ?)", values)
            if reason:
                self.rejection_counts[reason] += 1
            else:
                self.kept_count += 1
            if self.kept_count >= self._row_cap:
                return
