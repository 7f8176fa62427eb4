"""Record the checksums of a complete artifact's files, and find files that are corrupt."""

import io
import json
import struct
from collections.abc import Mapping
from typing import NamedTuple

from pyarrow import fs

from dinex.storage.files import (
    BUFFER_BYTES,
    LARGE_FILE_BYTES,
    compute_checksum,
    is_local,
    list_files,
    read_bytes,
    write_bytes,
)

MARKER_FILE = "done.json"
# Separate from the marker, whose keys earlier versions read as the artifact's summary.
CHECKSUMS_FILE = "checksums.json"
_RESULT_DIRECTORIES = ("model", "tensorboard")


class Checksum(NamedTuple):
    """A file's size in bytes, and its SHA-256 in hexadecimal."""

    size: int
    sha256: str


def write_checksums(
    filesystem: fs.FileSystem, directory: str, checksums: Mapping[str, Checksum]
) -> None:
    """Save `checksums`, whose keys are paths relative to the artifact's `directory`."""
    write_bytes(filesystem, f"{directory}/{CHECKSUMS_FILE}", json.dumps(checksums).encode())


def read_checksums(filesystem: fs.FileSystem, directory: str) -> dict[str, Checksum] | None:
    """Return the checksums of the artifact in `directory`, by relative path.

    Return None for an artifact from version 0.3 or earlier. Raise ValueError if the file is
    corrupt.
    """
    try:
        values = json.loads(read_bytes(filesystem, f"{directory}/{CHECKSUMS_FILE}"))
        return {name: Checksum(*value) for name, value in values.items()}
    except FileNotFoundError:
        return None
    except (TypeError, AttributeError) as error:
        raise ValueError(repr(error)) from error


def add_missing_checksums(filesystem: fs.FileSystem, directory: str) -> None:
    """Write checksums for an artifact that has none, so that later corruption is detected."""
    if filesystem.get_file_info(f"{directory}/{CHECKSUMS_FILE}").is_file:
        return
    checksums = {
        name: Checksum(info.size, compute_checksum(filesystem, info.path))
        for name, info in _list_result_files(filesystem, directory).items()
    }
    write_checksums(filesystem, directory, checksums)


def find_corruption(filesystem: fs.FileSystem, directory: str, marker: fs.FileInfo) -> str | None:
    """Describe the first corrupt file of the artifact in `directory`, or return None.

    `marker` is the file info of its completion marker.
    """
    try:
        checksums = read_checksums(filesystem, directory)
    except ValueError:
        return f"{CHECKSUMS_FILE} is not valid"
    if checksums is None:
        return _find_structural_corruption(filesystem, directory)
    for name, expected in checksums.items():
        info = filesystem.get_file_info(f"{directory}/{name}")
        if not info.is_file:
            return f"{name} is missing"
        if info.size != expected.size:
            return f"{name} has {info.size:,} bytes, not {expected.size:,}"
        # A large remote file is verified when it is downloaded, unless it was overwritten.
        is_deferred = (
            not is_local(filesystem)
            and info.size > LARGE_FILE_BYTES
            and info.mtime_ns <= marker.mtime_ns
        )
        if not is_deferred and compute_checksum(filesystem, info.path) != expected.sha256:
            return f"{name} does not match its checksum"
    return None


def _list_result_files(filesystem: fs.FileSystem, directory: str) -> dict[str, fs.FileInfo]:
    """Exclude the rows and checkpoints, which are deleted after the marker is written."""
    listing = filesystem.get_file_info(fs.FileSelector(directory, allow_not_found=True))
    infos = {info.base_name: info for info in listing if info.is_file}
    for subdirectory in _RESULT_DIRECTORIES:
        nested_infos = list_files(filesystem, f"{directory}/{subdirectory}")
        infos |= {f"{subdirectory}/{name}": info for name, info in nested_infos.items()}
    return {name: info for name, info in infos.items() if not info.base_name.startswith(".")}


def _find_structural_corruption(filesystem: fs.FileSystem, directory: str) -> str | None:
    """Without checksums, check that each file parses, and that the files agree with the summary."""
    infos = _list_result_files(filesystem, directory)
    line_counts = {}
    for name, info in infos.items():
        try:
            if name.endswith(".json"):
                json.loads(read_bytes(filesystem, info.path))
            elif name.endswith(".jsonl"):
                line_counts[name] = _count_json_lines(filesystem, info.path)
            elif name.endswith(".safetensors") and _read_tensors_end(filesystem, info) != info.size:
                return f"{name} is truncated"
        except ValueError, KeyError, TypeError, struct.error:
            return f"{name} cannot be parsed"
    summary = json.loads(read_bytes(filesystem, f"{directory}/{MARKER_FILE}"))
    if "kept" in summary and line_counts.get("added.jsonl") != summary["kept"]:
        return f"added.jsonl does not have its {summary['kept']:,} rows"
    if "kept" in summary and line_counts.get("rejected.jsonl", -1) < bool(summary["rejected"]):
        return "rejected.jsonl does not have its rows"
    # A checkpoint's summary has epochs too, but no row count, and it has no config or tokenizer.
    if "epochs" in summary and "rows" in summary:
        for suffix in ("/config.json", "/tokenizer.json", ".safetensors"):
            if not any(name.endswith(suffix) for name in infos):
                return f"the model's {suffix.lstrip('/')} file is missing"
    return None


def _count_json_lines(filesystem: fs.FileSystem, path: str) -> int:
    with filesystem.open_input_stream(path) as file:
        return sum(1 for _ in map(json.loads, io.BufferedReader(file, BUFFER_BYTES)))


def _read_tensors_end(filesystem: fs.FileSystem, info: fs.FileInfo) -> int:
    """Return the size that a safetensors file has according to its header."""
    with filesystem.open_input_stream(info.path) as file:
        (header_size,) = struct.unpack("<Q", file.read(8))
        header = dict(json.loads(file.read(min(header_size, info.size))))
    header.pop("__metadata__", None)
    data_size = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
    return int(8 + header_size + data_size)
