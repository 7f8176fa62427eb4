"""Publish a command's output: a directory, a table or a directory of shards, local or remote.

The new files are staged next to the previous ones, which stay until all new files are complete.
Only files that the manifest records, and that are unchanged, are ever replaced or deleted.
"""

import dataclasses
import posixpath
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from dinex.data.formats.delimited import Record
from dinex.data.formats.writers import write_rows
from dinex.errors import InputError, RunError
from dinex.storage.files import (
    create_directory,
    flush_path,
    is_local,
    is_object_store,
    remove_file,
    write_bytes,
)
from dinex.storage.filesystem import remove_if_empty, remove_path, upload_path
from dinex.workflows.output_layout import METRICS_FILE, Output
from dinex.workflows.output_manifest import FileRecord, OutputManifest
from dinex.workflows.output_ownership import (
    find_conflict,
    find_replaceable_files,
    is_saved_job,
    read_manifest,
)

_STAGING_DIRECTORY = ".dinex-staging"
# Shards have no completion marker. While they are replaced, this file makes every reader fail.
_INCOMPLETE_SHARD = "part-incomplete.parquet"
_INCOMPLETE_TEXT = b"dinex was interrupted while it replaced these shards. Run the command again.\n"
# The limit of S3's CopyObject.
_MAX_COPY_BYTES = 5 * 10**9


@contextmanager
def publish_output(output: Output) -> Iterator[Path]:
    """Yield an empty local directory, whose files replace the previous output when the block ends.

    The directory stands for `output.root`. If the block raises, the previous output is unchanged.
    If the output gained a conflicting file since `check_output`, the new files are kept in another
    directory, which the InputError names.
    """
    filesystem, staging_path = output.filesystem, _get_staging_path(output)
    with output.acquire_lock(), _create_local_directory(output) as local_directory:
        try:
            yield local_directory
            new_files = _stage_files(output, local_directory)
        except BaseException:
            with suppress(OSError):
                remove_path(filesystem, staging_path)
            raise
        # From here on the staged files are complete, and a failure leaves them where they are.
        manifest = read_manifest(output)
        if conflict := find_conflict(output, manifest, new_files):
            location = _keep_unpublished(output, local_directory, new_files)
            remove_path(filesystem, staging_path)
            raise InputError(
                f"output={output.location}: {conflict}. The new results are in {location}"
            )
        _commit_files(output, manifest, local_directory, new_files)
        remove_path(filesystem, staging_path)


def publish_table(output: Output, rows: Iterable[Record], columns: Sequence[str]) -> None:
    """Publish `rows` as the table `output`. `columns` are those of a table with no rows."""
    with publish_output(output) as staging_directory:
        write_rows(rows, staging_directory / str(output.table), columns)


def _get_staging_path(output: Output) -> str:
    return f"{output.metadata_directory}/{_STAGING_DIRECTORY}"


@contextmanager
def _create_local_directory(output: Output) -> Iterator[Path]:
    """Yield the empty staging directory, or for a remote output a temporary directory."""
    staging_path = _get_staging_path(output)
    # Under the lock, any staged files are those of a command that failed or was killed.
    remove_path(output.filesystem, staging_path)
    if is_local(output.filesystem):
        Path(staging_path).mkdir()
        yield Path(staging_path)
    else:
        with tempfile.TemporaryDirectory(prefix="dinex-") as temporary_directory:
            yield Path(temporary_directory)


def _stage_files(output: Output, local_directory: Path) -> dict[str, FileRecord]:
    """Make the files in `local_directory` durable on the output's file system."""
    paths = sorted(path for path in local_directory.rglob("*") if path.is_file())
    if is_local(output.filesystem):
        for path in paths:
            flush_path(output.filesystem, str(path))
    else:
        upload_path(local_directory, output.filesystem, _get_staging_path(output))
    return {
        path.relative_to(local_directory).as_posix(): FileRecord.from_staged_file(path)
        for path in paths
    }


def _commit_files(
    output: Output,
    previous: OutputManifest | None,
    local_directory: Path,
    new_files: dict[str, FileRecord],
) -> None:
    """Replace the files of `previous` with the staged `new_files`, and record them."""
    old_files = find_replaceable_files(output, previous)
    manifest = OutputManifest(output.command, output.job, {})
    if previous and is_saved_job(output, previous):
        # The output still belongs to the job file from which the saved job was resolved.
        manifest = previous
    placeholders = _create_placeholders(output, [*old_files, *new_files])
    stale_names = old_files.keys() - new_files.keys() - placeholders.keys()
    for directory in _list_directories(new_files):
        create_directory(output.filesystem, output.get_path(directory))
    # Both versions are recorded first, so a rerun owns every file that a kill can leave.
    _write_manifest(output, manifest, old_files, placeholders, new_files)
    try:
        _replace_files(output, local_directory, new_files, stale_names, placeholders)
    except OSError as error:
        raise RunError(
            f"output={output.location} is only partly replaced: {error}. The new files are in "
            f"{_get_staging_path(output)}; run the command again to finish"
        ) from error
    published_files = {
        name: dataclasses.replace(record, mtime_ns=output.get_info(name).mtime_ns)
        for name, record in new_files.items()
    }
    # The output is complete and the first manifest covers it, so a full disk is no failure here.
    with suppress(OSError):
        _write_manifest(output, manifest, published_files)
    for directory in reversed(_list_directories(stale_names)[1:]):
        remove_if_empty(output.filesystem, output.get_path(directory))


def _replace_files(
    output: Output,
    local_directory: Path,
    new_names: Collection[str],
    stale_names: Collection[str],
    placeholder_names: Collection[str],
) -> None:
    """Order the changes so that no state in between can be taken for a complete output."""
    filesystem, metrics_name = output.filesystem, output.report_prefix + METRICS_FILE
    for name in placeholder_names:
        with filesystem.open_output_stream(output.get_path(name)) as file:
            file.write(_INCOMPLETE_TEXT)
    if metrics_name in new_names:
        remove_file(filesystem, output.get_path(metrics_name))
    for name in stale_names:
        remove_file(filesystem, output.get_path(name))
    for name in new_names:
        if name != metrics_name:
            _transfer_file(output, local_directory, name, output.get_path(name))
    for name in placeholder_names:
        remove_file(filesystem, output.get_path(name))
    for directory in _list_directories(new_names):
        flush_path(filesystem, output.get_path(directory))
    if metrics_name in new_names:
        _transfer_file(output, local_directory, metrics_name, output.get_path(metrics_name))


def _create_placeholders(output: Output, names: Sequence[str]) -> dict[str, FileRecord]:
    """Return the file that marks the shards as incomplete, unless one rename replaces them all."""
    shards = {name for name in names if name.startswith(f"{output.shard_directory}/")}
    if not output.shard_directory or len(shards) < 2:
        return {}
    name = f"{output.shard_directory}/{_INCOMPLETE_SHARD}"
    return {name: FileRecord.from_content(_INCOMPLETE_TEXT)}


def _write_manifest(
    output: Output, manifest: OutputManifest, *file_sets: dict[str, FileRecord]
) -> None:
    versions: dict[str, list[FileRecord]] = {}
    for file_set in file_sets:
        for name, record in file_set.items():
            versions.setdefault(name, []).append(record)
    content = dataclasses.replace(manifest, files=versions).to_bytes()
    write_bytes(output.filesystem, output.manifest_path, content)


def _list_directories(names: Iterable[str]) -> list[str]:
    """Return the root as "", then the directories that contain `names`, parents first."""
    parents = {str(parent) for name in names for parent in PurePosixPath(name).parents[:-1]}
    return ["", *sorted(parents)]


def _transfer_file(output: Output, local_directory: Path, name: str, target_path: str) -> None:
    """Atomically put the staged file `name` at `target_path`."""
    filesystem, staged_path = output.filesystem, f"{_get_staging_path(output)}/{name}"
    if not is_object_store(filesystem):
        filesystem.move(staged_path, target_path)
    elif (local_directory / name).stat().st_size <= _MAX_COPY_BYTES:
        filesystem.copy_file(staged_path, target_path)
    else:
        upload_path(local_directory / name, filesystem, target_path)


def _keep_unpublished(output: Output, local_directory: Path, names: Iterable[str]) -> str:
    """Move the staged files to a new directory in the output's root, and return its location."""
    directory = f"unpublished-{uuid.uuid4().hex[:8]}"
    for name in names:
        target_path = output.get_path(f"{directory}/{name}")
        create_directory(output.filesystem, posixpath.dirname(target_path))
        _transfer_file(output, local_directory, name, target_path)
    return output.format_location(directory)
