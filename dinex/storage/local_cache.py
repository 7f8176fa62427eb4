"""A per-machine cache of directories, each built by the first process that requests it."""

import json
import logging
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from dinex.hashing import hash_file

log = logging.getLogger(__name__)

MAX_DIRECTORIES = 8
# A directory that was requested this recently may be about to be read.
_IN_USE_SECONDS = 3600
_CHECKSUMS_FILE = ".dinex-checksums.json"


def get_cached_directory(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the cache's directory for `key`, which is rebuilt if it is corrupt.

    `kind` names the cache. `build` must create the directory at the path that it receives. If it
    raises, nothing is cached.
    """
    cache_directory = user_cache_path("dinex", ensure_exists=True) / kind
    cache_directory.mkdir(exist_ok=True)
    directory = cache_directory / key
    with FileLock(cache_directory.with_suffix(".lock")):
        if directory.exists() and not _is_intact(directory):
            shutil.rmtree(directory)
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
                build(Path(temporary_directory, key))
                Path(temporary_directory, key).rename(directory)
            # After the rename, since `hash_file` caches the hashes of large files by their path.
            paths = (path for path in directory.rglob("*") if path.is_file())
            checksums = {str(path.relative_to(directory)): hash_file(path) for path in paths}
            (directory / _CHECKSUMS_FILE).write_text(json.dumps(checksums), encoding="utf-8")
        directory.touch()
        newest_first = sorted(cache_directory.iterdir(), key=lambda path: -path.stat().st_mtime)
        for old_directory in newest_first[MAX_DIRECTORIES:]:
            if time.time() - old_directory.stat().st_mtime > _IN_USE_SECONDS:
                shutil.rmtree(old_directory)
    return directory


def _is_intact(directory: Path) -> bool:
    try:
        checksums = json.loads((directory / _CHECKSUMS_FILE).read_bytes())
    except FileNotFoundError, ValueError:
        # An earlier version or an interrupted build left it, so it cannot be verified.
        return False
    for name, expected in checksums.items():
        path = directory / name
        if not path.is_file() or hash_file(path) != expected:
            log.warning("%s is corrupt, and must be rebuilt", path)
            return False
    return True
