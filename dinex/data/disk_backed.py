"""Temporary on-disk databases and lists, for data that may not fit in memory."""

import os
import pickle
import sqlite3
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload


def create_temporary_database(owner: object, schema: str) -> sqlite3.Connection:
    """Open an SQLite database, run the SQL `schema`, and close it when `owner` is collected.

    It uses an anonymous temporary file, so a killed process leaves no file behind.
    """
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -4096; {schema}")
    weakref.finalize(owner, database.close)
    return database


class DiskBackedList[Item](Sequence[Item]):
    """An immutable sequence of `items`, pickled in an anonymous temporary file."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        for item in items:
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(item)))
        self._file.flush()
        self._file_indices: Sequence[int] = range(len(self._offsets) - 1)

    def select_indices(self, indices: Iterable[int]) -> DiskBackedList[Item]:
        """Return a view of the items at `indices`, which shares this list's file."""
        view: DiskBackedList[Item] = object.__new__(DiskBackedList)
        view._file, view._offsets = self._file, self._offsets
        view._file_indices = array("q", (self._file_indices[index] for index in indices))
        return view

    def __len__(self) -> int:
        return len(self._file_indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> DiskBackedList[Item]: ...

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.select_indices(range(len(self))[index])
        return self._read_item(self._file_indices[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._read_item, self._file_indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _read_item(self, file_index: int) -> Item:
        start, end = self._offsets[file_index], self._offsets[file_index + 1]
        item: Item = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return item


def ensure_disk_backed[Item](items: Iterable[Item]) -> DiskBackedList[Item]:
    """Return `items` as a DiskBackedList, without copying if it already is one."""
    return items if isinstance(items, DiskBackedList) else DiskBackedList(items)


def filter_items[Item](
    items: Iterable[Item], predicate: Callable[[Item], object]
) -> DiskBackedList[Item]:
    """Return a disk-backed view of the `items` for which `predicate` is true."""
    stored_items = ensure_disk_backed(items)
    return stored_items.select_indices(
        index for index, item in enumerate(stored_items) if predicate(item)
    )
