"""Where a command's output and its metadata are."""

import dataclasses
import os
import posixpath
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs

from dinex.data.formats.writers import is_shard_directory
from dinex.errors import InputError
from dinex.storage.files import create_directory, is_local
from dinex.storage.filesystem import resolve_filesystem
from dinex.storage.leases import acquire_lock
from dinex.workflows.output_manifest import JobSource

MANIFEST_FILE = ".dinex-output"
LOCK_FILE = ".dinex-lock"
# It is deleted first and published last, so where it exists the other files are from its run.
METRICS_FILE = "metrics.json"
JOB_FILE = "job.yaml"
REPORT_SUFFIX = ".report"


@dataclass(frozen=True)
class Output:
    """A directory of results, or a table. File names are relative to `root`."""

    location: str
    """As the user gave it."""
    filesystem: fs.FileSystem
    root: str
    """The output directory, or the directory that contains the table."""
    command: str
    job: JobSource | None
    expected_files: tuple[str, ...]
    """Files that the command will write, as far as they are known before it runs."""
    table: str | None = None
    """The name of the table's file, or of its directory of shards."""

    @classmethod
    def from_directory(
        cls, location: str, command: str, job: JobSource | None, expected_files: Sequence[str]
    ) -> Output:
        filesystem, root = resolve_filesystem(location)
        job = _relate_to_root(job, filesystem, root)
        return cls(location, filesystem, root, command, job, tuple(expected_files))

    @classmethod
    def from_table(
        cls,
        location: str,
        command: str,
        job: JobSource | None = None,
        report_files: Sequence[str] = (),
    ) -> Output:
        """`report_files` go into a directory next to the table, and are published with it."""
        filesystem, path = resolve_filesystem(location)
        root, table = posixpath.split(path)
        if not root or table in ("", "..") or path == str(Path.cwd()):
            raise InputError(f"output={location}: name a file, or a directory for the shards alone")
        first_file = f"{table}/part-00000.parquet" if is_shard_directory(table) else table
        expected_files = (first_file, *(f"{table}{REPORT_SUFFIX}/{name}" for name in report_files))
        job = _relate_to_root(job, filesystem, root)
        return cls(location, filesystem, root, command, job, expected_files, table)

    @property
    def root_location(self) -> str:
        """`root`, in the form of `location`."""
        if not self.table:
            return self.location
        if is_local(self.filesystem):
            return self.root
        uri, separator, query = self.location.partition("?")
        return posixpath.dirname(uri.rstrip("/")) + separator + query

    @property
    def metadata_directory(self) -> str:
        """The directory with the manifest, the lock and the staged files."""
        return self.get_path(f".{self.table}.dinex") if self.table else self.root

    @property
    def manifest_path(self) -> str:
        return f"{self.metadata_directory}/{MANIFEST_FILE}"

    @property
    def report_prefix(self) -> str:
        """The prefix of the names of the metrics, the report and the saved job."""
        return f"{self.table}{REPORT_SUFFIX}/" if self.table else ""

    @property
    def shard_directory(self) -> str | None:
        return self.table if self.table and is_shard_directory(self.table) else None

    def acquire_lock(self, name: str = LOCK_FILE) -> AbstractContextManager[None]:
        """Wait until no other command holds the lock `name`. The default is that of publishing."""
        create_directory(self.filesystem, self.metadata_directory)
        lock_path = f"{self.metadata_directory}/{name}"
        return acquire_lock(self.filesystem, lock_path, f"writing {self.location}")

    def get_path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def get_info(self, name: str) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.get_path(name))

    def format_location(self, name: str) -> str:
        """Return the location of the file `name` for a message, in the form that the user gave."""
        directory = self.location if is_local(self.filesystem) else self.location.partition("?")[0]
        if self.table:
            directory = posixpath.dirname(directory.rstrip("/"))
        return posixpath.join(directory, name)


def _relate_to_root(
    job: JobSource | None, filesystem: fs.FileSystem, root: str
) -> JobSource | None:
    if job is None or not is_local(filesystem):
        return job
    relative_path = os.path.relpath(job.path, Path(root).resolve())
    return dataclasses.replace(job, path_from_output=relative_path)
