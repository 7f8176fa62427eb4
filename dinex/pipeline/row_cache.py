"""Find each item's result in any earlier shard, so that a grown corpus pays only for new items."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from dinex.data.disk_backed import create_temporary_database
from dinex.hashing import compute_hash, to_json
from dinex.storage.shards import Shard, ShardListing, create_shards
from dinex.storage.store import Artifact

# Each shard has a file of the same name here, which lists the hash of each of its items.
_INDEX_PREFIX = "index/"


class RowCache:
    """The results in `artifact` of `items`, copied to a temporary database.

    An item's result must not depend on the other items of its shard.
    """

    def __init__(self, artifact: Artifact, items: Iterable[object]) -> None:
        self._artifact = artifact
        self._database = create_temporary_database(
            self, "CREATE TABLE items (hash TEXT UNIQUE, item, result)"
        )
        self._database.executemany(
            "INSERT OR IGNORE INTO items VALUES (?, ?, NULL)",
            ((compute_hash(item), to_json(item)) for item in items),
        )
        self._used_shard_names: set[str] = set()
        listing = ShardListing(artifact)
        for file_name in sorted(listing.file_names):
            name = file_name.removeprefix(_INDEX_PREFIX)
            if name != file_name and name in listing.file_names:
                # The items of a corrupt index are computed again.
                with suppress(FileNotFoundError, ValueError):
                    hashes = artifact.read_json(file_name)
                    if any(map(self._is_pending, hashes)) and listing.is_valid(name):
                        self._load_shard(name, hashes)

    def count_pending(self) -> int:
        query = "SELECT count(*) FROM items WHERE result IS NULL"
        return int(self._database.execute(query).fetchone()[0])

    def iter_pending_items(self) -> Iterator[Any]:
        """Yield the JSON value of each distinct item that has no result, in input order."""
        query = "SELECT item FROM items WHERE result IS NULL ORDER BY rowid"
        return (json.loads(item) for (item,) in self._database.execute(query))

    def create_pending_shards(self, shard_size: int) -> Iterator[Shard]:
        """Yield the pending items as shards, and write the index of each."""
        for shard in create_shards(self.iter_pending_items(), shard_size):
            hashes = list(map(compute_hash, shard.items))
            self._artifact.write_json(_INDEX_PREFIX + shard.name, hashes)
            yield shard

    def load_shard(self, name: str) -> None:
        """Add the results of a completed shard of `create_pending_shards`."""
        self._load_shard(name, self._artifact.read_json(_INDEX_PREFIX + name))

    def get_result(self, item: object) -> Any:
        """Return the JSON value that was stored for `item`, or None if it is pending."""
        query = "SELECT result FROM items WHERE hash = ?"
        (result,) = self._database.execute(query, (compute_hash(item),)).fetchone()
        return result and json.loads(result)

    def iter_results(
        self, items: Iterable[object], completed_names: Iterator[str]
    ) -> Iterator[Any]:
        """Yield each item's result, and take a shard from `completed_names` only when needed."""
        for item in items:
            while (result := self.get_result(item)) is None:
                self.load_shard(next(completed_names))
            yield result

    def discard_results(self) -> None:
        """Delete the shards that gave results, so that the next run computes them again."""
        for name in self._used_shard_names:
            self._artifact.remove_file(name)

    def _is_pending(self, item_hash: str) -> bool:
        query = "SELECT 1 FROM items WHERE hash = ? AND result IS NULL"
        return bool(self._database.execute(query, (item_hash,)).fetchone())

    def _load_shard(self, name: str, hashes: list[str]) -> None:
        results = map(json.dumps, self._artifact.read_json(name))
        self._database.executemany(
            "UPDATE items SET result = ? WHERE hash = ? AND result IS NULL",
            list(zip(results, hashes, strict=True)),
        )
        self._used_shard_names.add(name)
