"""Resolve a pretrained model's name to an exact revision, and download its files."""

import json
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dinex.errors import InputError
from dinex.hashing import compute_hash, hash_directory
from dinex.models.weight_files import ENCODER_PREFIX, has_prefixed_encoder
from dinex.progress import DelayedProgressBar

# Excludes pickles, and the weights for other frameworks that repositories also contain.
_WEIGHTS_PATTERN = "model*.safetensors"
MODEL_FILE_PATTERNS = ["*.json", _WEIGHTS_PATTERN, "*.model", "*.txt", "*.jinja"]


@dataclass(frozen=True)
class ModelSource:
    """A pretrained model at a fixed revision. `name` is a hub id or an absolute local path."""

    name: str
    identity: str
    """The hub commit, or the hash of a local directory."""
    is_local: bool
    config_directory: Path
    """A path on the machine that resolved the name. It may contain only config.json."""

    @classmethod
    def from_name(cls, name: str) -> ModelSource:
        """Resolve `name`, a local directory or a hub id. Only config.json is downloaded."""
        directory = Path(name).expanduser()
        if directory.is_dir():
            identity = hash_directory(directory)
            # Versions up to 0.3.0 ignored these weights, so their stages must not be reused.
            if has_prefixed_encoder(directory):
                identity = compute_hash(identity, ENCODER_PREFIX)
            return cls(str(directory.absolute()), identity, True, directory)
        if name.startswith((".", "/", "~")):
            raise InputError(f"there is no model directory {name}")
        from huggingface_hub import hf_hub_download

        try:
            config_path = hf_hub_download(name, "config.json")
        except (OSError, ValueError) as error:
            raise _create_download_error(name, error) from error
        return cls(name, Path(config_path).parent.name, False, Path(config_path).parent)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self._read_config().get("is_encoder_decoder"))

    @property
    def model_type(self) -> str | None:
        return self._read_config().get("model_type")

    def fetch_files(self, *, weights: bool = True) -> Path:
        """Return the model's local directory. `weights=False` skips downloading the weights.

        The hub's cache is locked while it is written, so each node downloads a file once.
        """
        directory = Path(self.name) if self.is_local else self._download_snapshot(weights)
        lacks_weights = not any(directory.glob(_WEIGHTS_PATTERN))
        if lacks_weights and not weights:
            lacks_weights = not self.is_local and self._is_listed_without_weights()
        if lacks_weights or not (directory / "config.json").exists():
            raise InputError(f"{self.name} needs a config.json and weights in safetensors format")
        return directory

    def copy_files(self, destination: Path) -> None:
        """Copy the weights, the config and the tokenizer to the directory `destination`."""
        directory = self.fetch_files()
        destination.mkdir(parents=True, exist_ok=True)
        for path in {path for pattern in MODEL_FILE_PATTERNS for path in directory.glob(pattern)}:
            shutil.copyfile(path, destination / path.name)
        if not (destination / "tokenizer.json").exists():
            from dinex.models.preprocessing.tokenizer import Tokenizer

            Tokenizer(directory).save_files(destination)

    def _read_config(self) -> dict[str, Any]:
        try:
            return {**json.loads((self.config_directory / "config.json").read_bytes())}
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{self.name} needs a config.json that holds a JSON object") from error

    def _is_listed_without_weights(self) -> bool:
        """Whether the hub's file listing, which a download caches, has no safetensors weights."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            files = get_cached_repo_tree(self.name, revision=self.identity)
        except CachedRepoTreeNotFoundError:
            # Offline, with a cache that an older client wrote.
            return False
        return not any(fnmatchcase(file.path, _WEIGHTS_PATTERN) for file in files)

    def _download_snapshot(self, weights: bool) -> Path:
        from huggingface_hub import snapshot_download

        try:
            directory = snapshot_download(
                self.name,
                revision=self.identity,
                allow_patterns=MODEL_FILE_PATTERNS,
                ignore_patterns=["*/*"] if weights else ["*/*", _WEIGHTS_PATTERN],
                tqdm_class=DelayedProgressBar,
            )
        except OSError as error:
            raise _create_download_error(self.name, error) from error
        return Path(directory)


def _create_download_error(name: str, error: Exception) -> InputError:
    cause = str(error).strip().splitlines()[0]
    message = f"{name!r} is not a directory, and its download from the hub failed: {cause}"
    # The hub's client wraps a 403 in the error for a file that is not in its cache.
    responses = [getattr(exception, "response", None) for exception in (error, error.__cause__)]
    if any(response is not None and response.status_code in (401, 403) for response in responses):
        message = (
            f"{message.rstrip('.')}. If the model is gated or private, get access on its page, "
            "and set HF_TOKEN to your access token on every node"
        )
    return InputError(message)
