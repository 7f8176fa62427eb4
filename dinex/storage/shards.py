"""Split per-row work into content-addressed shards, and store each shard's results."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from dinex.hashing import compute_hash, to_json
from dinex.storage.store import Artifact

log = logging.getLogger(__name__)

_PENDING_PREFIX = "waiting/"
# Each shard has an empty file SHA256-NAME here, so that one listing gives every checksum.
_CHECKSUMS_PREFIX = "checksums/"


@dataclass(frozen=True)
class Shard:
    """Consecutive items that one worker processes. `name` is the file name of their results."""

    name: str
    items: Sequence[Any]
    """Workers receive these as JSON values: a dataclass as a dict, and a tuple as a list."""


def create_shards(
    items: Iterable[Any], shard_size: int, identities: Iterable[object] | None = None
) -> Iterator[Shard]:
    """Split `items` into shards of `shard_size`, each named by the hash of its items.

    If the items are placeholders for values that are computed later, `identities` has one value per
    item to hash instead.
    """
    identity_chunks = None if identities is None else batched(identities, shard_size, strict=False)
    for chunk in batched(items, shard_size, strict=False):
        identity = chunk if identity_chunks is None else next(identity_chunks)
        yield Shard(f"shard-{compute_hash(identity)}.json", chunk)


def are_shards_complete(artifact: Artifact, shards: Iterable[Shard]) -> bool:
    """Return whether `artifact` is up to date and has valid results for all `shards`."""
    listing = ShardListing(artifact)
    return not artifact.is_outdated and all(listing.is_valid(shard.name) for shard in shards)


def enqueue_shards(artifact: Artifact, shards: Iterable[Shard]) -> tuple[list[str], dict[str, int]]:
    """Write the items of incomplete shards to `artifact`, so that the driver need not hold them.

    Return all shard names in order, and the row count of each pending shard by name.
    """
    listing, names, pending_row_counts = ShardListing(artifact), [], {}
    for shard in shards:
        names.append(shard.name)
        if shard.name not in pending_row_counts and not listing.is_valid(shard.name):
            listing.remove_corrupt_shard(shard.name)
            pending_row_counts[shard.name] = len(shard.items)
            # Overwrite any file from an earlier run, since it has no checksum.
            artifact.write_json(_PENDING_PREFIX + shard.name, shard.items)
    return names, pending_row_counts


def process_shard(
    artifact: Artifact, name: str, process_items: Callable[[Sequence[Any]], Sequence[Any]]
) -> None:
    """Apply `process_items` to the items of the pending shard `name`, and store the results."""
    try:
        items = artifact.read_json(_PENDING_PREFIX + name)
    except FileNotFoundError:
        # Items are deleted only after their results are stored, so another run completed this
        # shard.
        if artifact.has_file(name):
            return
        raise
    content = to_json(process_items(items))
    artifact.write_chunks(_get_checksum_name(name, content), [])
    artifact.write_chunks(name, [content])
    artifact.remove_file(_PENDING_PREFIX + name)


def iter_shard_results(artifact: Artifact, names: Iterable[str]) -> Iterator[Any]:
    """Yield one result per item of the shards `names`, in order."""
    return (result for name in names for result in artifact.read_json(name))


def _get_checksum_name(name: str, content: bytes) -> str:
    return f"{_CHECKSUMS_PREFIX}{hashlib.sha256(content).hexdigest()}-{name}"


class ShardListing:
    """A snapshot of an artifact's shard files. Each is verified on first access."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self.file_names = artifact.list_files()
        self._checksummed_shards = {
            name.partition("-")[2] for name in self.file_names if name.startswith(_CHECKSUMS_PREFIX)
        }

    def is_valid(self, name: str) -> bool:
        if name not in self.file_names:
            return False
        validity = self._artifact.shard_validity
        # A corrupt shard is read again, since another run may have recomputed it.
        if not validity.get(name):
            is_valid = self._verify_shard(name)
            if not is_valid and name not in validity:
                log.warning("%s/%s is corrupt, and must be recomputed", self._artifact.path, name)
            validity[name] = is_valid
        return validity[name]

    def remove_corrupt_shard(self, name: str) -> None:
        if name in self.file_names:
            self._artifact.remove_file(name)

    def _verify_shard(self, name: str) -> bool:
        try:
            content = self._artifact.read_bytes(name)
            if name in self._checksummed_shards:
                return _get_checksum_name(name, content) in self.file_names
            # Version 0.3 and earlier wrote no checksums.
            shard_results = json.loads(content)
        except FileNotFoundError, ValueError:
            return False
        return isinstance(shard_results, list) and len(shard_results) > 0
