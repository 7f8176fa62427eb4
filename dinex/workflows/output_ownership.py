"""Decide which existing files a command may replace, and reject an output that has any other."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from pyarrow import fs

from dinex.errors import InputError
from dinex.storage.files import check_writable_path, is_local, read_bytes
from dinex.storage.filesystem import is_inside, is_uri, path_exists, resolve_filesystem
from dinex.workflows.legacy_outputs import infer_directory_manifest, infer_table_manifest
from dinex.workflows.output_layout import JOB_FILE, LOCK_FILE, Output
from dinex.workflows.output_manifest import FileRecord, OutputManifest


def check_output(output: Output, inputs: Sequence[str]) -> None:
    """Raise InputError, before any work, if `output` is not writable or publishing would lose data.

    `inputs` are the locations of the files and directories that the command reads.
    """
    description = f"output={output.location}"
    check_writable_path(description, output.filesystem, output.root)
    manifest = read_manifest(output)
    names = list(output.expected_files)
    if manifest and is_owner(output, manifest):
        names += manifest.files
    _check_inputs(output, names, inputs)
    conflict = _find_expected_conflict(output, manifest)
    if conflict and path_exists(output.filesystem, f"{output.metadata_directory}/{LOCK_FILE}"):
        # Another command may be publishing, in which case the files are ahead of the manifest.
        with output.acquire_lock():
            conflict = _find_expected_conflict(output, read_manifest(output))
    if conflict:
        raise InputError(f"{description}: {conflict}")
    if is_local(output.filesystem):
        directories = {posixpath.dirname(output.get_path(name)) for name in names}
        for directory in sorted({output.metadata_directory, *directories}):
            if Path(directory).is_dir():
                check_writable_path(description, output.filesystem, directory)


def read_manifest(output: Output) -> OutputManifest | None:
    """Return the manifest of the previous output, or None if none of its files exists."""
    try:
        manifest = _load_manifest(output)
        if manifest and any(output.get_info(name).is_file for name in manifest.files):
            return manifest
    except OSError as error:
        raise InputError(f"output={output.location}: {error}") from error
    return None


def is_owner(output: Output, manifest: OutputManifest) -> bool:
    """Return whether `manifest` was written by the command and the job file of `output`."""
    if manifest.command != output.command:
        return False
    if manifest.is_legacy or is_saved_job(output, manifest):
        return True
    if output.job is None or manifest.job is None:
        return output.job == manifest.job
    return output.job.is_same_job(manifest.job)


def is_saved_job(output: Output, manifest: OutputManifest) -> bool:
    """Return whether the job file is the one that was saved in `output`, or an exact copy."""
    name = output.report_prefix + JOB_FILE
    if output.job is None or name not in manifest.files:
        return False
    checksums = {record.sha256 for record in manifest.files[name]}
    return output.job.sha256 in checksums or output.job.path_from_output == name


def find_replaceable_files(
    output: Output, manifest: OutputManifest | None
) -> dict[str, FileRecord]:
    """Return the files of `manifest` that are unchanged, each with its current version."""
    if manifest is None:
        return {}
    replaceable = {}
    for name, versions in manifest.files.items():
        info = output.get_info(name)
        if not info.is_file or _find_blocking_parent(output, name):
            continue
        for version in versions:
            if version.is_version_of(output.filesystem, info):
                replaceable[name] = version
    # The user may edit the saved job and run it. The new saved job then has those edits.
    job_name = output.report_prefix + JOB_FILE
    if output.job and output.job.path_from_output == job_name and job_name in manifest.files:
        info = output.get_info(job_name)
        replaceable[job_name] = FileRecord(info.size or 0, output.job.sha256)
    return replaceable


def find_conflict(
    output: Output, manifest: OutputManifest | None, names: Iterable[str]
) -> str | None:
    """Return the reason why the files `names` must not be written, or None if they may be."""
    if manifest and not is_owner(output, manifest):
        job = f" {manifest.job.path}" if manifest.job else ""
        return (
            f"it holds the output of `dinex {manifest.command}{job}`, which would be lost; "
            "choose another output, or delete that one"
        )
    replaceable = find_replaceable_files(output, manifest)
    recorded: Mapping[str, object] = manifest.files if manifest else {}
    # A modified file of the previous output must not be left among the files of the new one.
    for name in dict.fromkeys([*names, *recorded]):
        if name in replaceable:
            continue
        problem = _find_blocking_parent(output, name) or _describe_existing_file(
            output, name, is_recorded=name in recorded
        )
        if problem:
            return f"{problem}; move it, or choose another output"
    return None


def _find_expected_conflict(output: Output, manifest: OutputManifest | None) -> str | None:
    conflict = find_conflict(output, manifest, output.expected_files)
    if not conflict and not manifest:
        return _find_foreign_shard_directory(output)
    return conflict


def _load_manifest(output: Output) -> OutputManifest | None:
    if not output.filesystem.get_file_info(output.manifest_path).is_file:
        return infer_table_manifest(output, output.table) if output.table else None
    content = read_bytes(output.filesystem, output.manifest_path)
    try:
        if not output.table and not content.startswith(b"{"):
            return infer_directory_manifest(output, content.decode().split())
        return OutputManifest.from_bytes(content)
    except ValueError as error:
        raise InputError(
            f"output={output.location}: cannot read {output.manifest_path} ({error}); "
            "choose another output, or delete that file and the previous output"
        ) from error


def _describe_existing_file(output: Output, name: str, *, is_recorded: bool) -> str | None:
    info, location = output.get_info(name), output.format_location(name)
    if is_local(output.filesystem) and Path(info.path).is_symlink():
        return f"{location} is a symbolic link, and would be lost"
    if info.type == fs.FileType.NotFound:
        return None
    if not info.is_file:
        return f"{location} exists, and is not a regular file"
    # An empty file, such as mktemp creates, has nothing to lose.
    if info.size == 0:
        return None
    if is_recorded:
        return f"{location} was modified after dinex wrote it, and would be lost"
    return f"{location} is not from a dinex run with this output, and would be lost"


def _find_blocking_parent(output: Output, name: str) -> str | None:
    for parent in reversed(PurePosixPath(name).parents[:-1]):
        info, location = output.get_info(str(parent)), output.format_location(str(parent))
        if is_local(output.filesystem) and Path(info.path).is_symlink():
            return f"{location} is a symbolic link to files outside the output"
        if info.type not in (fs.FileType.Directory, fs.FileType.NotFound):
            return f"{location} is a file, not a directory"
    return None


def _find_foreign_shard_directory(output: Output) -> str | None:
    """Readers take every file in a directory for a shard, so a new one must start empty."""
    if not output.shard_directory:
        return None
    selector = fs.FileSelector(output.get_path(output.shard_directory), allow_not_found=True)
    for info in output.filesystem.get_file_info(selector):
        if not info.base_name.startswith("."):
            return f"the directory contains {info.base_name}; choose another output for the shards"
    return None


def _check_inputs(output: Output, names: Sequence[str], inputs: Sequence[str]) -> None:
    targets = set(_list_protected_paths(output, names))
    for location in inputs:
        if is_local(output.filesystem) and not is_uri(location):
            is_target = os.path.realpath(Path(location).expanduser()) in targets
        else:
            is_target = (
                _is_same_scheme(location, output) and resolve_filesystem(location)[1] in targets
            )
        if is_target or (output.table and is_inside(location, output.location)):
            raise InputError(
                f"output={output.location} holds the input {location}, which would be lost; "
                "choose another output"
            )


def _list_protected_paths(output: Output, names: Sequence[str]) -> Iterator[str]:
    """Yield the files `names`, and the directories between them and the root."""
    root = os.path.realpath(output.root) if is_local(output.filesystem) else output.root
    for name in names:
        yield posixpath.join(root, name)
        for parent in PurePosixPath(name).parents[:-1]:
            yield posixpath.join(root, parent)


def _is_same_scheme(location: str, output: Output) -> bool:
    return is_uri(location) and location.partition("://")[0] == output.location.partition("://")[0]
