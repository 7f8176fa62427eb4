"""Resolve, copy and remove locations: local paths, or `pyarrow.fs` URIs like s3://bucket/key."""

import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from dinex.errors import InputError
from dinex.hashing import compute_hash
from dinex.storage.local_cache import get_cached_directory

OBJECT_STORES = ("s3", "gcs")
# Also matches one slash, since `pathlib.Path` collapses two.
_URI = re.compile(r"\s*([a-z][a-z0-9+.-]+):/{1,2}(.*)", re.IGNORECASE | re.DOTALL)
_SECRET_OPTION = re.compile(r"secret|password|(token|key|signature|credentials?|^sig)$", re.I)
_SCHEMES_WITHOUT_PORT = ("s3", "s3a", "gs", "gcs")
# In these schemes, the name before the @ is a container or a user, and not a token.
_SCHEMES_WITH_USER = ("abfs", "abfss", "hdfs", "viewfs")


def is_uri(location: str) -> bool:
    return "://" in location


def has_secret(location: str) -> bool:
    """Return whether `location` is a URI with a credential before its host or in its query.

    `urlsplit` is unsuitable: it ends the host at a `/`, `?` or `#`, which a secret may contain.
    """
    if not (match := _URI.fullmatch(location)):
        return False
    scheme, remainder = match[1].lower(), match[2]
    has_port = scheme not in _SCHEMES_WITHOUT_PORT and re.match(r"[^/?#:]*:\d+/", remainder)
    if re.match(r"[^/?#:]*:.*@", remainder, re.DOTALL) and not has_port:
        return True
    user, separator, _ = re.split(r"[/?#]", remainder)[0].rpartition("@")
    if separator and user != "anonymous" and scheme not in _SCHEMES_WITH_USER:
        return True
    options = parse_qsl(remainder.partition("?")[2])
    return any(_SECRET_OPTION.search(name) or re.search(":.*@", value) for name, value in options)


def reject_secret(name: str, text: str) -> None:
    """Raise InputError if `text`, or a value in it as in KEY=VALUE, is a URI with a credential.

    The message contains `name` and never `text`. Credentials are rejected because locations are
    saved, logged and sent to clusters.
    """
    # Also check the items of a list, as in files=[a, "b"].
    candidates = (text[match.end() :] for match in re.finditer(r"^|[=\[,][\s\"']*", text))
    if any(map(has_secret, candidates)):
        raise InputError(
            f"{name} contains a credential, and a location may hold no password or token; give "
            "each node its credentials in environment variables, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or DINEX_ENDPOINT_KEY for an endpoint"
        )


def append_path_suffix(location: str, suffix: str) -> str:
    """Return `location` with `suffix` appended to its path, before any query string."""
    path, separator, options = location.partition("?") if is_uri(location) else (location, "", "")
    return path.rstrip("/") + suffix + separator + options


def is_inside(location: str, directory: str) -> bool:
    """Return whether `location` is `directory` or is below it. Query strings are ignored."""
    return _normalize_directory(location).startswith(_normalize_directory(directory))


def _normalize_directory(location: str) -> str:
    if is_uri(location):
        return append_path_suffix(location, "/").partition("?")[0]
    return f"{_get_absolute_path(location).resolve()}/"


def resolve_filesystem(location: str) -> tuple[Any, str]:
    """Return the `pyarrow.fs` file system of `location`, and the path on that file system."""
    from pyarrow import fs

    reject_secret("the location", location)
    if not is_uri(location):
        return fs.LocalFileSystem(), str(_get_absolute_path(location))
    try:
        filesystem, path = fs.FileSystem.from_uri(location)
    except (ValueError, OSError) as error:
        raise InputError(f"cannot open {location}: {error}") from error
    return filesystem, path.rstrip("/")


def resolve_local_path(location: str) -> Path:
    """Return a local path to read `location` from. A remote one is downloaded once per machine."""
    reject_secret("the location", location)
    if not is_uri(location):
        return Path(location).expanduser()
    try:
        return get_local_copy(*resolve_filesystem(location))
    except OSError as error:
        raise InputError(f"cannot read {location}: {error}") from error


def get_local_copy(filesystem: Any, path: str, content_id: object = None) -> Path:
    """Return `path` on this machine. Remote files are downloaded once for each version.

    `content_id` distinguishes versions that have the same sizes and modification times.
    """
    from pyarrow import fs

    if isinstance(filesystem, fs.LocalFileSystem):
        return Path(path)
    root_info = filesystem.get_file_info(path)
    if root_info.is_file:
        listing = [root_info]
    else:
        listing = filesystem.get_file_info(fs.FileSelector(path, recursive=True))
    files = sorted((info for info in listing if info.is_file), key=lambda info: info.path)

    def download_files(directory: Path) -> None:
        directory.mkdir()
        for info in files:
            target = directory / posixpath.relpath(info.path, posixpath.dirname(path) or ".")
            if not target.resolve().is_relative_to(directory.resolve()):
                raise InputError(f"{info.path} cannot be the name of a local file")
            target.parent.mkdir(parents=True, exist_ok=True)
            fs.copy_files(info.path, str(target), filesystem)

    version = compute_hash([(info.path, info.size, info.mtime_ns) for info in files], content_id)
    return get_cached_directory("downloads", version, download_files) / posixpath.basename(path)


def upload_path(source: Path, filesystem: Any, path: str) -> None:
    """Copy the file `source`, or the files of that directory, to `path` on `filesystem`."""
    from pyarrow import fs

    for file in sorted(filter(Path.is_file, [source, *source.rglob("*")])):
        target = posixpath.normpath(f"{path}/{file.relative_to(source).as_posix()}")
        if filesystem.type_name not in OBJECT_STORES:
            filesystem.create_dir(posixpath.dirname(target))
        fs.copy_files(str(file.absolute()), target, destination_filesystem=filesystem)


def remove_path(filesystem: Any, path: str) -> None:
    """Delete the file or the directory tree at `path`, if it exists."""
    info = filesystem.get_file_info(path)
    # Some object stores delete an empty directory automatically, shortly after its last file.
    with suppress(FileNotFoundError):
        if info.is_file:
            filesystem.delete_file(path)
        elif info.type.name == "Directory":
            filesystem.delete_dir(path)


def remove_if_empty(filesystem: Any, path: str) -> None:
    """Delete the directory `path` if it has no entries."""
    from pyarrow import fs

    if isinstance(filesystem, fs.LocalFileSystem):
        # rmdir cannot delete a file that is saved after a listing.
        with suppress(OSError):
            Path(path).rmdir()
    elif not filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True)):
        remove_path(filesystem, path)


def path_exists(filesystem: Any, path: str) -> bool:
    return bool(filesystem.get_file_info(path).type.name != "NotFound")


def _get_absolute_path(path: str) -> Path:
    return Path(path).expanduser().absolute()
