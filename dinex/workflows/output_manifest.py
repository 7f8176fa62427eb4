"""The record of which files an output has, and of which command and job file wrote them."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs

from dinex.hashing import to_json
from dinex.storage.files import LARGE_FILE_BYTES, compute_checksum

FORMAT = 1


@dataclass(frozen=True)
class JobSource:
    """The job or study file that a command runs."""

    path: str
    """Absolute, with symbolic links resolved."""
    path_from_working_directory: str
    sha256: str
    path_from_output: str = ""
    """It identifies the file after the whole project is copied. Empty for a remote output."""

    def is_same_job(self, recorded: JobSource) -> bool:
        """Return whether this is the file `recorded`, which may have been edited or moved."""
        if self.path == recorded.path:
            return True
        if self.path_from_output and self.path_from_output == recorded.path_from_output:
            return True
        if os.path.lexists(recorded.path):
            return False
        return (
            self.sha256 == recorded.sha256
            or self.path_from_working_directory == recorded.path_from_working_directory
        )


@dataclass(frozen=True)
class FileRecord:
    """One version of a published file."""

    size: int
    sha256: str | None
    """None for a file from version 0.3 or earlier, which recorded no checksums."""
    mtime_ns: int | None = None
    """None until the file is at its final path."""

    @classmethod
    def from_staged_file(cls, path: Path) -> FileRecord:
        return cls(path.stat().st_size, compute_checksum(fs.LocalFileSystem(), str(path)))

    @classmethod
    def from_content(cls, content: bytes) -> FileRecord:
        return cls(len(content), hashlib.sha256(content).hexdigest())

    def is_version_of(self, filesystem: fs.FileSystem, info: fs.FileInfo) -> bool:
        """Return whether the file `info` still has the recorded content."""
        if info.size != self.size:
            return False
        if self.sha256 is None:
            return bool(info.mtime_ns == self.mtime_ns)
        if self.size > LARGE_FILE_BYTES and info.mtime_ns == self.mtime_ns:
            return True
        try:
            return compute_checksum(filesystem, info.path) == self.sha256
        except FileNotFoundError:
            return False


@dataclass(frozen=True)
class OutputManifest:
    """What a command published. Field names are stored, so renaming one breaks existing outputs."""

    command: str
    job: JobSource | None
    """None for a command that has no job file."""
    files: dict[str, list[FileRecord]]
    """By relative path. While a file is being replaced, both its versions are listed."""
    is_legacy: bool = False
    """Whether the job file is unknown, because the output dates from version 0.3 or earlier."""

    def to_bytes(self) -> bytes:
        return to_json({"format": FORMAT, **vars(self)}) + b"\n"

    @classmethod
    def from_bytes(cls, content: bytes) -> OutputManifest:
        """Raise ValueError if `content` is corrupt, or has a newer format."""
        try:
            values = json.loads(content)
            if values["format"] > FORMAT:
                raise ValueError(f"it has format {values['format']}; upgrade dinex")
            files = {
                name: [FileRecord(**record) for record in records]
                for name, records in values["files"].items()
            }
            job = JobSource(**values["job"]) if values["job"] else None
            command, is_legacy = values["command"], values["is_legacy"]
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(repr(error)) from error
        for name in files:
            if name.startswith("/") or ".." in name.split("/"):
                raise ValueError(f"{name} is outside the output")
        return cls(command, job, files, is_legacy)
