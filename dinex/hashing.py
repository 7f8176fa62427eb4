"""Content hashes, which identify artifacts and models and determine every seeded row order."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Files above this size have their hash cached by path, inode, size and change time.
_HASH_CACHE_MIN_BYTES = 50_000_000


def compute_hash(*parts: object) -> str:
    """Hash JSON values and dataclasses. The result is the same in every process."""
    return hashlib.sha256(to_json(parts)).hexdigest()[:24]


def compute_streamed_hash(*parts: object) -> str:
    """Return `compute_hash` of `parts` without materializing the iterables in them.

    Every iterable except a string or a dict is hashed as a list.
    """
    hasher = hashlib.sha256()

    def update_hash(value: object) -> None:
        if isinstance(value, str | dict) or not isinstance(value, Iterable):
            hasher.update(to_json(value))
            return
        hasher.update(b"[")
        for index, item in enumerate(value):
            hasher.update(b", " if index else b"")
            update_hash(item)
        hasher.update(b"]")

    update_hash(parts)
    return hasher.hexdigest()[:24]


def to_json(value: object) -> bytes:
    """Serialize `value` as JSON bytes, with each dataclass as an object of its fields."""
    return json.dumps(value, default=_get_field_values).encode()


def _get_field_values(value: Any) -> dict[str, object]:
    # Not `dataclasses.asdict`, whose deep copy is most of the cost of hashing a corpus.
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def hash_directory(directory: Path) -> str:
    """Hash the names and contents of the files in `directory`, excluding subdirectories."""
    paths = (path for path in sorted(directory.iterdir()) if path.is_file())
    return compute_hash([(path.name, hash_file(path)) for path in paths])


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    status = path.stat()
    # Small files are not cached, since they can be written twice within one clock tick.
    compute_sha256 = (
        _compute_cached_sha256
        if status.st_size > _HASH_CACHE_MIN_BYTES
        else _compute_cached_sha256.__wrapped__
    )
    return compute_sha256(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache
def _compute_cached_sha256(path: Path, _version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
