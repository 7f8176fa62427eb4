"""A disk-backed corpus of rows with explanations, iterated in a seeded order in constant memory."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dinex.data.disk_backed import create_temporary_database
from dinex.data.formats.delimited import Record
from dinex.data.normalization import normalize_text
from dinex.data.schema import Row
from dinex.hashing import compute_hash

MAX_EXPLANATION_CHARACTERS = 10_000
NO_EXPLANATION, TOO_LONG = "no_explanation", "too_long"


@dataclass(frozen=True, slots=True)
class CorpusEntry:
    """A row, with the data that augmentation copies to its output."""

    row: Row
    unmapped_columns: Record = field(default_factory=dict)
    """The columns that no model reads, as JSON values."""
    origin: str | None = None
    """The name of the source corpus, if there are several."""
    id_suffix: str = ""
    """Set by `Corpus` if an earlier row has the same id, so that id plus suffix is unique."""


class Corpus:
    """An index of `entries`, each identified by its row number in the input, starting at 1.

    The order of iteration is the hash of `seed` and the explanation. Rows whose explanation is
    empty or too long are excluded and counted.
    """

    def __init__(self, entries: Iterable[CorpusEntry], seed: int) -> None:
        self._database = create_temporary_database(
            self,
            "CREATE TABLE rows (number INTEGER PRIMARY KEY, rank, normalized, text, entry);"
            "CREATE TABLE excluded (number INTEGER PRIMARY KEY, reason, entry);"
            "CREATE TABLE ids (origin, id, repeats, PRIMARY KEY (origin, id)) WITHOUT ROWID",
        )
        self.row_count = 0
        self.excluded_counts: Counter[str] = Counter()
        hasher = hashlib.sha256()
        for entry in entries:
            self.row_count += 1
            members = [entry.row.to_canonical(), entry.unmapped_columns, entry.origin]
            # Omitted when empty, since `content_hash` is part of artifact keys.
            if id_suffix := self._reserve_id(entry.origin or "", entry.row.id):
                members.append(id_suffix)
            serialized_entry = json.dumps(members)
            hasher.update(serialized_entry.encode())
            self._insert_row(entry.row.explanation, serialized_entry, seed)
        self.content_hash = hasher.hexdigest()
        self._database.executescript(
            "CREATE INDEX by_rank ON rows (rank);CREATE INDEX by_normalized ON rows (normalized)"
        )

    @property
    def explained_row_count(self) -> int:
        return self.row_count - self.excluded_counts[NO_EXPLANATION]

    def get_entry(self, row_number: int) -> CorpusEntry:
        """Return the entry at `row_number`, which must not be an excluded row."""
        cursor = self._database.execute("SELECT entry FROM rows WHERE number = ?", (row_number,))
        return _deserialize_entry(cursor.fetchone()[0])

    def has_id(self, row_id: str) -> bool:
        """Return whether a row without an `origin` has `row_id`."""
        query = "SELECT 1 FROM ids WHERE origin = '' AND id = ?"
        return bool(self._database.execute(query, (row_id,)).fetchone())

    def has_normalized_text(self, text: str) -> bool:
        """Return whether an explanation equals `text` after normalization."""
        query = "SELECT 1 FROM rows WHERE normalized = ?"
        return bool(self._database.execute(query, (normalize_text(text),)).fetchone())

    def iter_distinct_texts(self) -> Iterator[tuple[int, str]]:
        """Yield (number of its first row, text) for each distinct explanation, in seeded order."""
        return self._database.execute(
            "SELECT min(number), text FROM rows GROUP BY rank ORDER BY rank"
        )

    def iter_distinct_normalized_texts(self) -> Iterator[tuple[int, str]]:
        """Like `iter_distinct_texts`, but ignore differences in case and punctuation."""
        return self._database.execute(
            "SELECT number, text FROM rows"
            " WHERE number IN (SELECT min(number) FROM rows GROUP BY normalized) ORDER BY rank"
        )

    def count_normalized_texts(self) -> int:
        query = "SELECT count(DISTINCT normalized) FROM rows"
        return int(self._database.execute(query).fetchone()[0])

    def iter_duplicates(self) -> Iterator[tuple[int, int]]:
        """Yield (row number, first row number) for each row that repeats an explanation.

        All second occurrences come first, then all third occurrences, and so on.
        """
        return self._database.execute(
            "SELECT number, first FROM ("
            " SELECT number, rank, first_value(number) OVER same AS first,"
            "  row_number() OVER same AS occurrence"
            " FROM rows WINDOW same AS (PARTITION BY rank ORDER BY number)"
            ") WHERE occurrence > 1 ORDER BY occurrence, rank"
        )

    def iter_texts(self) -> Iterator[str]:
        """Yield the explanation of every usable row, in input order."""
        return (text for (text,) in self._database.execute("SELECT text FROM rows"))

    def iter_unusable_entries(self) -> Iterator[tuple[CorpusEntry, str]]:
        """Yield each excluded entry and the reason for its exclusion."""
        cursor = self._database.execute("SELECT entry, reason FROM excluded")
        return (
            (_deserialize_entry(serialized_entry), reason) for serialized_entry, reason in cursor
        )

    def _reserve_id(self, origin: str, row_id: str) -> str:
        """Return the suffix that makes `row_id` unique in `origin`: "", then "~2", "~3"."""
        (repeat_count,) = self._database.execute(
            "INSERT INTO ids VALUES (?, ?, 0)"
            " ON CONFLICT DO UPDATE SET repeats = repeats + 1 RETURNING repeats",
            (origin, row_id),
        ).fetchone()
        if not repeat_count:
            return ""
        # The suffixed id can equal the id of another row.
        suffix = f"~{repeat_count + 1}"
        return suffix + self._reserve_id(origin, row_id + suffix)

    def _insert_row(self, text: str, serialized_entry: str, seed: int) -> None:
        is_too_long = len(text) > MAX_EXPLANATION_CHARACTERS
        if not is_too_long and (normalized_text := normalize_text(text)):
            values = (
                self.row_count,
                compute_hash(seed, text),
                normalized_text,
                text,
                serialized_entry,
            )
            self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", values)
        else:
            reason = TOO_LONG if is_too_long else NO_EXPLANATION
            self.excluded_counts[reason] += 1
            self._database.execute(
                "INSERT INTO excluded VALUES (?, ?, ?)", (self.row_count, reason, serialized_entry)
            )


def _deserialize_entry(serialized_entry: str) -> CorpusEntry:
    row, *members = json.loads(serialized_entry)
    return CorpusEntry(Row.from_canonical(row), *members)
