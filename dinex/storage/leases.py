"""Leases and locks that coordinate runs on any machines that share a file system."""

import fcntl
import json
import logging
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pyarrow import fs

from dinex.hashing import compute_hash

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 15
# A killed run cannot delete its lease, so a lease expires unless it is renewed within this time.
EXPIRY_SECONDS = 120
_HOST_HASH = compute_hash(socket.gethostname())


@dataclass(frozen=True)
class Lease:
    """A file `name` in `directory` that its process renews for as long as it holds the lease."""

    filesystem: fs.FileSystem
    directory: str
    name: str

    def read_active_leases(self, directory: str) -> list[Any]:
        """Return the content of every other active lease in `directory`, and delete expired ones.

        Ages are measured by the file system's clock, so the machines' clocks need not agree.
        """
        now_ns = self.filesystem.get_file_info(f"{self.directory}/{self.name}").mtime_ns
        contents = []
        for info in self.filesystem.get_file_info(fs.FileSelector(directory, allow_not_found=True)):
            if info.base_name == self.name or not info.is_file:
                continue
            with suppress(FileNotFoundError):
                is_same_host = _is_local(self.filesystem) and info.base_name.endswith(_HOST_HASH)
                if now_ns - info.mtime_ns > EXPIRY_SECONDS * 1e9 or (
                    is_same_host and _is_abandoned(info)
                ):
                    self.filesystem.delete_file(info.path)
                    continue
                with self.filesystem.open_input_stream(info.path) as file:
                    # A lease is empty only during its first write, before its run lists the other
                    # leases.
                    contents.append(json.loads(file.read() or "[]"))
        return contents


@contextmanager
def acquire_lease(
    filesystem: fs.FileSystem, directory: str, content: object = ()
) -> Iterator[Lease]:
    """Hold a lease in `directory` until the block exits. Other runs can read its JSON `content`."""
    lease = Lease(filesystem, directory, uuid.uuid4().hex + _HOST_HASH)
    stop_event = threading.Event()
    path = f"{directory}/{lease.name}"

    def write_lease() -> None:
        with filesystem.open_output_stream(path) as file:
            file.write(json.dumps(content).encode())

    def renew_lease() -> None:
        while not stop_event.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                if _is_local(filesystem):
                    Path(path).touch()
                else:
                    write_lease()

    lock = ExitStack()
    if _is_local(filesystem):
        filesystem.create_dir(directory)
        fcntl.flock(lock.enter_context(Path(path).open("wb")), fcntl.LOCK_EX)  # noqa: SIM115
    write_lease()
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield lease
    finally:
        stop_event.set()
        renewal_thread.join()
        with lock, suppress(OSError):
            filesystem.delete_file(path)


def _is_abandoned(lease: fs.FileInfo) -> bool:
    """Return whether the process that held `lease` on this host has exited.

    This needs no expiry time, since a process locks its lease file before it writes the content.
    """
    with Path(lease.path).open("rb") as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return bool(lease.size)
    return False


@contextmanager
def acquire_lock(filesystem: fs.FileSystem, path: str, description: str) -> Iterator[None]:
    """Hold an exclusive lock on `path` until the block exits.

    `description` names the protected work in the message that a waiting run logs.
    """
    with ExitStack() as exit_stack:
        has_logged = False
        while not _try_acquire_lock(filesystem, path, exit_stack):
            if not has_logged:
                log.info("Waiting for another run to finish %s", description)
            has_logged = True
            time.sleep(random.uniform(0.1, 0.5) * (1 if _is_local(filesystem) else 10))
        yield


def _try_acquire_lock(filesystem: fs.FileSystem, path: str, exit_stack: ExitStack) -> bool:
    if _is_local(filesystem):
        # The kernel releases this lock when a process is killed, so no run waits for an expiry.
        try:
            exit_stack.enter_context(FileLock(path, timeout=0))
        except Timeout:
            return False
    # Each run writes its lease before it lists the others, so two cannot both acquire the lock.
    elif exit_stack.enter_context(acquire_lease(filesystem, path)).read_active_leases(path):
        exit_stack.close()
        return False
    return True


def _is_local(filesystem: fs.FileSystem) -> bool:
    return isinstance(filesystem, fs.LocalFileSystem)
