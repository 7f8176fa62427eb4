"""A validated model directory and its content hash."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dinex.errors import InputError, RunError
from dinex.hashing import compute_hash
from dinex.models.hub import download_model, is_hub_id
from dinex.models.manifest import MANIFEST_FILE, Manifest, ModelKind
from dinex.storage.filesystem import is_uri, resolve_local_path

_REQUIRED_FILE_PATTERNS = ("config.json", "tokenizer.json", "model*.safetensors")
_ENTRY_POINTS = {"explain": "predict, or /v1/explain", "interpret": "interpret, or /v1/interpret"}


@dataclass(frozen=True)
class ModelDirectory:
    """A model whose files under the local path `root` match its `manifest`."""

    root: Path
    manifest: Manifest
    hash: str
    remote_location: str | None = None
    """The URI or hub id from which `root` was downloaded."""

    @property
    def location(self) -> str:
        """How another process finds this model."""
        return self.remote_location or str(self.root.absolute())

    @classmethod
    def from_location(
        cls, location: str | os.PathLike[str], expected_hash: str | None = None
    ) -> ModelDirectory:
        """Open and validate the model at `location`, a local path, a URI or a hub id.

        Raises InputError if a file is missing or modified, or if the model's hash is not
        `expected_hash`, when that is set.
        """
        name = os.fspath(location)
        root = download_model(name) if is_hub_id(name) else resolve_local_path(name)
        manifest = Manifest.load(root)
        for subdirectory in manifest.get_network_directories():
            for pattern in _REQUIRED_FILE_PATTERNS:
                if not any(root.glob(f"{subdirectory}/{pattern}")):
                    raise InputError(f"{root} is corrupt: {subdirectory}/{pattern} is missing")
        file_hashes = manifest.compute_file_hashes(root)
        for path, saved_hash in manifest.files.items():
            if file_hashes.get(path) != saved_hash:
                problem = "does not match its saved hash" if path in file_hashes else "is missing"
                raise InputError(f"{root} is corrupt: {path} {problem}")
        model_hash = compute_hash(json.loads((root / MANIFEST_FILE).read_bytes()), file_hashes)
        if expected_hash not in (None, model_hash):
            raise InputError(f"{location} was replaced by another model during this run")
        remote_location = name if is_uri(name) or is_hub_id(name) else None
        return cls(root, manifest, model_hash, remote_location)

    @contextmanager
    def report_corruption(self) -> Iterator[Path]:
        """Yield `root`, and convert a format 1 model's loading errors to InputError.

        Format 1 has no file hashes, so corruption surfaces only as an arbitrary library error.
        """
        try:
            yield self.root
        except InputError, RunError, MemoryError:
            raise
        except Exception as error:
            if self.manifest.files:
                raise
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"{self.root} failed to load, and may be corrupt: {cause}") from error


def require_kind(manifest: Manifest, expected_kind: ModelKind) -> None:
    """Raise InputError, naming the command to use, unless the model is of `expected_kind`."""
    if manifest.kind != expected_kind:
        description = (
            "a layer-attention model" if manifest.layers else "not a layer-attention model"
        )
        raise InputError(f"this is {description}; use {_ENTRY_POINTS[manifest.kind]}", "model")
