"""Join explanations from a second file to rows, by id."""

import dataclasses
from collections.abc import Iterable

from dinex.data.disk_backed import create_temporary_database
from dinex.data.formats.delimited import LocatedRecord
from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.records import convert_to_text, extract_explanations, flatten_record
from dinex.data.schema import Row
from dinex.errors import InputError

_JOINED_ROLES = ("id", "explanation")


class JoinedExplanations:
    """An index of the explanations in `records`, whose id and explanation `columns` resolves.

    No other column is read, since any of them could leak the label.
    """

    def __init__(self, records: Iterable[LocatedRecord], columns: ColumnMapping) -> None:
        self._database = create_temporary_database(
            self, "CREATE TABLE explanations (id, text); CREATE TABLE joined (id PRIMARY KEY)"
        )
        # The two files can name their id columns differently, so a mapped column is optional here.
        optional_mapping = ColumnMapping(
            saved={**columns.saved, **columns.mapping}, needs_context=False
        )
        columns_by_names: dict[tuple[str, ...], tuple[tuple[str, ...], ...]] = {}
        for location, record in records:
            try:
                flat_record = flatten_record(record, optional_mapping.get_nested_paths())
                if (names := tuple(flat_record)) not in columns_by_names:
                    columns_by_names[names] = tuple(
                        optional_mapping.require_column(role, names) for role in _JOINED_ROLES
                    )
                (id_column,), explanation_columns = columns_by_names[names]
                if not (row_id := convert_to_text(flat_record[id_column], id_column)):
                    raise InputError(f"no id in {id_column!r}")
                pairs = [
                    (row_id, text)
                    for text in extract_explanations(flat_record, explanation_columns)
                ]
            except InputError as error:
                raise InputError(f"{location}: {error}") from None
            self._database.executemany("INSERT INTO explanations VALUES (?, ?)", pairs)
        self._database.execute("CREATE INDEX by_id ON explanations (id)")
        self.matched_count = 0

    def join_row(self, row: Row) -> Row:
        """Return `row` with its id's explanations prepended. Raise InputError on a repeated id."""
        query = "SELECT text FROM explanations WHERE id = ? ORDER BY rowid"
        texts = tuple(text for (text,) in self._database.execute(query, (row.id,)))
        if not texts:
            return row
        if not self._database.execute(
            "INSERT OR IGNORE INTO joined VALUES (?)", (row.id,)
        ).rowcount:
            raise InputError(f"the id {row.id!r} occurs twice, so the join is ambiguous")
        self.matched_count += 1
        return dataclasses.replace(row, explanations=texts + row.explanations)

    def count_unmatched(self) -> int:
        """Return the number of explanations whose id has matched no row so far."""
        query = "SELECT count(*) FROM explanations WHERE id NOT IN (SELECT id FROM joined)"
        return int(self._database.execute(query).fetchone()[0])
