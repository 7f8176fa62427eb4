"""A content-addressed store of artifacts on any `pyarrow.fs` file system."""

import hashlib
import io
import json
import logging
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyarrow import fs

from dinex.errors import InputError, RunError
from dinex.hashing import compute_streamed_hash, hash_file, to_json
from dinex.storage.checksums import (
    MARKER_FILE,
    Checksum,
    add_missing_checksums,
    find_corruption,
    read_checksums,
    write_checksums,
)
from dinex.storage.files import (
    BUFFER_BYTES,
    is_local,
    list_files,
    open_atomic_writer,
    read_bytes,
    remove_file,
    write_bytes,
)
from dinex.storage.filesystem import get_local_copy, remove_path, resolve_filesystem
from dinex.storage.leases import acquire_lock

log = logging.getLogger(__name__)

# Part of every path, so that a later layout never reads or disturbs this one.
LAYOUT = "v1"
LOCKS = ".locks"
# Keys depend on other keys, not on content, and a recomputed model can differ from the corrupt one.
# So each recomputation creates an empty file ARTIFACT.UUID in this directory, and each artifact's
# lineage file lists the recomputations of its dependencies that preceded it.
_RECOMPUTATIONS = ".recomputations"
_LINEAGE_FILE = ".lineage.json"
_COPY_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class ArtifactStore:
    """The artifacts below the path `root` of `filesystem`."""

    filesystem: fs.FileSystem
    root: str
    _artifacts_by_key: dict[str, Artifact] = field(default_factory=dict, compare=False)
    """The artifacts that this run has requested, each after its dependencies."""

    @classmethod
    def from_location(cls, location: str) -> ArtifactStore:
        return cls(*resolve_filesystem(location))

    @staticmethod
    def is_artifact_name(name: str) -> bool:
        return bool(re.fullmatch(r"[a-z]+-[0-9a-f]{24}", name))

    @property
    def artifacts_path(self) -> str:
        return f"{self.root}/{LAYOUT}"

    @property
    def referenced_artifacts(self) -> set[str]:
        """The names of the artifacts that this run has requested."""
        return {artifact.name for artifact in self._artifacts_by_key.values()}

    def create_root(self) -> None:
        """Create the directory of the artifacts. Raise InputError if that fails."""
        try:
            self.filesystem.create_dir(self.artifacts_path)
        except OSError as error:
            raise InputError(f"store: {error}") from error

    def get_artifact(self, name: str, *key_inputs: object) -> Artifact:
        """Return the artifact whose key is the hash of `name` and `key_inputs`.

        `key_inputs` must be exactly the values that can change the result. Another artifact whose
        key is in `key_inputs`, or in a list or tuple there, becomes a dependency.
        """
        key = compute_streamed_hash(name, *key_inputs)
        if key not in self._artifacts_by_key:
            dependencies = tuple(dict.fromkeys(self._find_dependencies(key_inputs)))
            path = f"{self.artifacts_path}/{name}-{key}"
            self._artifacts_by_key[key] = Artifact(self.filesystem, path, key, dependencies)
        return self._artifacts_by_key[key]

    def discard_invalid_artifacts(self) -> None:
        """Empty each requested artifact that is corrupt, or was computed from a corrupt one."""
        for artifact in list(self._artifacts_by_key.values()):
            artifact.discard_if_invalid()

    def _find_dependencies(self, value: object) -> Iterator[Artifact]:
        if isinstance(value, str) and (artifact := self._artifacts_by_key.get(value)):
            yield from (*artifact.dependencies, artifact)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._find_dependencies(item)


@dataclass
class _ProcessState:
    """What one process has written to an artifact, and has verified in it."""

    written_checksums: dict[str, Checksum] = field(default_factory=dict)
    corruption_by_marker_time: dict[int, str | None] = field(default_factory=dict)
    shard_validity: dict[str, bool] = field(default_factory=dict)
    is_outdated: bool | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A worker starts empty, so a task's size does not grow with the number of shards.
        return _ProcessState, ()


@dataclass(frozen=True)
class Artifact:
    """A directory of results. Each file is written atomically, and flushed."""

    filesystem: fs.FileSystem = field(hash=False)
    path: str
    key: str
    dependencies: tuple[Artifact, ...] = field(default=(), compare=False, repr=False)
    """The direct and transitive dependencies."""
    _state: _ProcessState = field(default_factory=_ProcessState, compare=False, repr=False)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def has_marker(self) -> bool:
        return self.has_file(MARKER_FILE)

    @property
    def is_complete(self) -> bool:
        """Whether it has a completion marker, and is neither corrupt nor outdated."""
        return self.has_marker and not self.find_corruption() and not self.is_outdated

    @property
    def is_outdated(self) -> bool:
        """Whether a dependency is corrupt, or was recomputed after this artifact was written."""
        if self._state.is_outdated is None:
            has_corrupt_dependency = any(
                dependency.find_corruption() for dependency in self.dependencies
            )
            self._state.is_outdated = has_corrupt_dependency or bool(self._find_new_lineage())
        return self._state.is_outdated

    @property
    def shard_validity(self) -> dict[str, bool]:
        """The verification result of each shard by name, cached for this process."""
        return self._state.shard_validity

    def find_corruption(self) -> str | None:
        """Describe a corrupt file, and log it once. Return None for an incomplete artifact."""
        marker = self.filesystem.get_file_info(f"{self.path}/{MARKER_FILE}")
        if not marker.is_file:
            return None
        results = self._state.corruption_by_marker_time
        if marker.mtime_ns not in results:
            try:
                corruption = find_corruption(self.filesystem, self.path, marker)
            except FileNotFoundError:
                corruption = "a file was deleted"
            results[marker.mtime_ns] = corruption
            if corruption:
                log.warning("%s is corrupt, and must be recomputed: %s", self.path, corruption)
        return results[marker.mtime_ns]

    def discard_if_invalid(self) -> None:
        """Empty this artifact if it is corrupt or outdated. Call this on its dependencies first."""
        if self.find_corruption() or self._find_new_lineage():
            with self.acquire_lock(self.name):
                # Checked again, since another run may have recomputed it meanwhile.
                if self.find_corruption():
                    record_path = f"{self._recomputations_path}/{self.name}.{uuid.uuid4().hex}"
                    write_bytes(self.filesystem, record_path, b"")
                    self.remove_all()
                if lineage := self._find_new_lineage():
                    self.remove_all()
                    write_bytes(self.filesystem, f"{self.path}/{_LINEAGE_FILE}", lineage)
        self._state.is_outdated = False
        if self.has_marker:
            # A read-only artifact remains usable without checksums.
            with suppress(PermissionError):
                add_missing_checksums(self.filesystem, self.path)

    def acquire_lock(self, title: str) -> AbstractContextManager[None]:
        """Lock this artifact against other runs. `title` names it in a waiting run's log."""
        directory, name = posixpath.split(self.path)
        return acquire_lock(self.filesystem, f"{directory}/{LOCKS}/{name}", repr(title))

    def mark_complete(self, summary: dict[str, Any]) -> None:
        """Record the checksums of the files written through this object, and then the marker."""
        content = to_json(summary)
        marker_checksum = Checksum(len(content), hashlib.sha256(content).hexdigest())
        all_checksums = self._state.written_checksums | {MARKER_FILE: marker_checksum}
        write_checksums(self.filesystem, self.path, all_checksums)
        write_bytes(self.filesystem, f"{self.path}/{MARKER_FILE}", content)

    def read_summary(self) -> dict[str, Any]:
        """Return the summary that was passed to `mark_complete`."""
        return dict(self.read_json(MARKER_FILE))

    def has_file(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(f"{self.path}/{name}").is_file)

    def list_files(self) -> set[str]:
        """Return the relative paths of all files, from one recursive listing."""
        return set(list_files(self.filesystem, self.path))

    def remove_file(self, name: str) -> None:
        remove_file(self.filesystem, f"{self.path}/{name}")
        self._state.written_checksums.pop(name, None)

    def read_lines(self, name: str) -> Iterator[Any]:
        """Yield the values of the JSON Lines file `name`."""
        with self.filesystem.open_input_stream(f"{self.path}/{name}") as file:
            yield from map(json.loads, io.BufferedReader(file, BUFFER_BYTES))

    def write_lines(self, name: str, values: Iterable[object]) -> None:
        """Write `values` to the file `name` as JSON Lines."""
        self.write_chunks(name, (to_json(value) + b"\n" for value in values))

    def read_json(self, name: str) -> Any:
        return json.loads(self.read_bytes(name))

    def read_bytes(self, name: str) -> bytes:
        return read_bytes(self.filesystem, f"{self.path}/{name}")

    def write_json(self, name: str, value: object) -> None:
        self.write_chunks(name, [to_json(value)])

    def write_chunks(self, name: str, chunks: Iterable[bytes]) -> None:
        """Write the concatenation of `chunks`, and keep its checksum for `mark_complete`."""
        size, checksum = 0, hashlib.sha256()
        with open_atomic_writer(self.filesystem, f"{self.path}/{name}") as file:
            for chunk in chunks:
                file.write(chunk)
                checksum.update(chunk)
                size += len(chunk)
        self._state.written_checksums[name] = Checksum(size, checksum.hexdigest())

    def get_subdirectory(self, name: str) -> Artifact:
        """Return the subdirectory `name` as an artifact with a separate completion marker."""
        return Artifact(self.filesystem, f"{self.path}/{name}", self.key)

    def remove_all(self) -> None:
        """Delete the artifact's directory and its cached verification results."""
        # Delete the marker first, so that an interrupted deletion does not look complete.
        self.remove_file(MARKER_FILE)
        with suppress(FileNotFoundError):
            remove_path(self.filesystem, self.path)
        self._state.written_checksums.clear()
        self._state.corruption_by_marker_time.clear()
        self._state.shard_validity.clear()

    def upload_file(self, name: str, path: Path) -> None:
        """Copy the local file `path` into the artifact as `name`."""
        with path.open("rb") as source:
            self.write_chunks(name, iter(lambda: source.read(_COPY_CHUNK_BYTES), b""))

    def download_file(self, name: str, path: Path) -> None:
        """Copy the file `name` to the local `path`, and verify the copy."""
        path.parent.mkdir(parents=True, exist_ok=True)
        fs.copy_files(f"{self.path}/{name}", str(path.absolute()), self.filesystem)
        if expected := self._read_checksums().get(name):
            self._verify_copy(name, path, expected)

    @contextmanager
    def open_model_writer(self) -> Iterator[Path]:
        """Yield a temporary directory whose files are uploaded to `model/` when the block exits."""
        with tempfile.TemporaryDirectory(prefix="dinex-") as temporary_directory:
            yield Path(temporary_directory)
            for path in sorted(Path(temporary_directory).iterdir()):
                self.upload_file(f"model/{path.name}", path)

    def copy_model(self, destination: Path) -> None:
        """Download the files of `model/` to the local directory `destination`, and verify them."""
        for name in self.get_subdirectory("model").list_files():
            self.download_file(f"model/{name}", destination / name)

    def get_local_model(self) -> Path:
        """Return the saved model as a local directory, downloaded at most once per machine."""
        if is_local(self.filesystem):
            return Path(self.path, "model")
        checksums = self._read_checksums()
        directory = get_local_copy(self.filesystem, f"{self.path}/model", checksums)
        for name, expected in checksums.items():
            if name.startswith("model/"):
                self._verify_copy(name, directory.parent / name, expected)
        return directory

    @property
    def _recomputations_path(self) -> str:
        return f"{posixpath.dirname(self.path)}/{_RECOMPUTATIONS}"

    def _find_new_lineage(self) -> bytes | None:
        """Return the content that the lineage file must have, if it does not have it."""
        if not self.dependencies:
            return None
        dependency_names = {dependency.name for dependency in self.dependencies}
        record_names = list_files(self.filesystem, self._recomputations_path)
        lineage = sorted(name for name in record_names if name.split(".")[0] in dependency_names)
        if not lineage:
            return None
        content = to_json(lineage)
        is_current = self.has_file(_LINEAGE_FILE) and self.read_bytes(_LINEAGE_FILE) == content
        return None if is_current else content

    def _read_checksums(self) -> dict[str, Checksum]:
        return read_checksums(self.filesystem, self.path) or {}

    def _verify_copy(self, name: str, path: Path, expected: Checksum) -> None:
        if not path.is_file() or hash_file(path) != expected.sha256:
            # The next run then detects the corruption without downloading the file.
            self.remove_file(name)
            raise RunError(
                f"{self.path}/{name} is corrupt: it does not match its checksum; run the command "
                "again to recompute it"
            )
