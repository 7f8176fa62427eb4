"""Atomic writes, flushing and checksums on any `pyarrow.fs` file system."""

import errno
import hashlib
import itertools
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs

from dinex.errors import InputError
from dinex.hashing import hash_file
from dinex.storage.filesystem import OBJECT_STORES, path_exists, remove_if_empty, resolve_filesystem

BUFFER_BYTES = 1 << 20
# Above this size, an unchanged modification time can replace reading a file to verify it.
LARGE_FILE_BYTES = 16 << 20


def is_local(filesystem: fs.FileSystem) -> bool:
    return isinstance(filesystem, fs.LocalFileSystem)


def is_object_store(filesystem: fs.FileSystem) -> bool:
    """Return whether `filesystem` has atomic uploads, and needs no directories."""
    return filesystem.type_name in OBJECT_STORES


def list_files(filesystem: fs.FileSystem, directory: str) -> dict[str, fs.FileInfo]:
    """Return every file below `directory` by its relative path. It need not exist."""
    selector = fs.FileSelector(directory, allow_not_found=True, recursive=True)
    return {
        info.path[len(directory) + 1 :]: info
        for info in filesystem.get_file_info(selector)
        if info.is_file
    }


def read_bytes(filesystem: fs.FileSystem, path: str) -> bytes:
    """Return the content of `path`, without decompressing it."""
    with filesystem.open_input_stream(path, compression=None) as file:
        return bytes(file.read())


def write_bytes(filesystem: fs.FileSystem, path: str, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomic_writer(filesystem, path) as file:
        file.write(content)


def remove_file(filesystem: fs.FileSystem, path: str) -> None:
    """Delete `path` if it exists."""
    with suppress(FileNotFoundError):
        filesystem.delete_file(path)


def create_directory(filesystem: fs.FileSystem, path: str) -> None:
    """Create `path` and its parents, except on an object store, which needs no directories."""
    if not is_object_store(filesystem):
        filesystem.create_dir(path)


@contextmanager
def open_atomic_writer(filesystem: fs.FileSystem, path: str) -> Iterator[Any]:
    """Yield a binary stream whose content appears at `path` only once complete and flushed."""
    directory = posixpath.dirname(path)
    create_directory(filesystem, directory)
    # An object appears only when its upload ends, and S3 cannot move one of over 5 GB.
    write_path = path if is_object_store(filesystem) else f"{directory}/.draft-{uuid.uuid4().hex}"
    is_written = False
    try:
        with filesystem.open_output_stream(write_path, None, BUFFER_BYTES) as file:
            yield file
            # If closing an upload fails, the previous object is intact and must be kept.
            is_written = write_path == path
        if write_path != path:
            flush_path(filesystem, write_path)
            filesystem.move(write_path, path)
            flush_path(filesystem, directory)
    except BaseException:
        if not is_written:
            remove_file(filesystem, write_path)
        raise


def flush_path(filesystem: fs.FileSystem, path: str) -> None:
    """Call fsync on a local file or directory. A finished upload is already durable."""
    if not is_local(filesystem):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # fsync(2) returns EINVAL where the file system does not support it.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)


def compute_checksum(filesystem: fs.FileSystem, path: str) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    if is_local(filesystem):
        return hash_file(Path(path))
    checksum = hashlib.sha256()
    with filesystem.open_input_stream(path, compression=None) as file:
        while chunk := file.read(LARGE_FILE_BYTES):
            checksum.update(chunk)
    return checksum.hexdigest()


def check_writable(key: str, location: str) -> None:
    """Raise InputError, which names the setting `key`, unless `location` accepts new files."""
    check_writable_path(f"{key}={location}", *resolve_filesystem(location))


def check_writable_path(description: str, filesystem: fs.FileSystem, directory: str) -> None:
    """Raise InputError unless files can be created in `directory`, which need not exist.

    Permission bits do not show read-only mounts or bucket policies, so this creates an empty file:
    an anonymous one on a local disk, and elsewhere one that is deleted immediately.
    """
    try:
        if is_local(filesystem):
            candidates = (Path(directory), *Path(directory).parents)
            nearest_existing_path = next(path for path in candidates if os.path.lexists(path))
            if nearest_existing_path.is_file():
                raise InputError(
                    f"{description}: {nearest_existing_path} is a file, not a directory"
                )
            tempfile.TemporaryFile(dir=nearest_existing_path).close()
        else:
            with create_probe_file(filesystem, directory):
                pass
    except OSError as error:
        cause = os.strerror(error.errno) if is_local(filesystem) and error.errno else error
        raise InputError(f"{description} cannot be written: {cause}") from error


@contextmanager
def create_probe_file(filesystem: fs.FileSystem, directory: str) -> Iterator[str]:
    """Yield the path of an empty file in `directory`. Then delete it, and any new directory."""
    # The last two parents are the bucket and ".".
    candidates = map(str, PurePosixPath(directory, "probe").parents[:-2])
    missing_directories = list(
        itertools.takewhile(lambda path: not path_exists(filesystem, path), candidates)
    )
    probe_path = f"{directory}/.dinex-probe-{uuid.uuid4().hex}"
    write_bytes(filesystem, probe_path, b"")
    try:
        yield probe_path
    finally:
        remove_file(filesystem, probe_path)
        # Deleting a file makes pyarrow create a marker object for its directory.
        for path in missing_directories:
            remove_if_empty(filesystem, path)
