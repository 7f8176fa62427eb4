"""Resolve an input location (a file, a directory or a glob, local or remote) to local files."""

import fnmatch
import glob
import re
from pathlib import Path
from urllib.parse import quote

from dinex.data.formats.readers import is_data_file
from dinex.data.sources.hub import HUB_SCHEME, download_uri_files
from dinex.errors import InputError
from dinex.storage.filesystem import is_uri, resolve_filesystem, resolve_local_path


def resolve_input_files(location: str) -> list[Path]:
    """Return the data files of `location`, sorted by name. Remote files are downloaded."""
    if location.startswith(HUB_SCHEME):
        paths = download_uri_files(location)
    elif is_uri(location):
        paths = [resolve_local_path(uri) for uri in _glob_remote_uris(location)]
    else:
        paths = glob_local_paths(location)
    files = []
    for path in paths:
        files.extend(list_data_files(path) if path.is_dir() else [path])
    if not files:
        raise InputError(f"there is no data file in {location}")
    return files


def glob_local_paths(location: str) -> list[Path]:
    """Return the paths that match `location`, or the path itself if it is not a pattern."""
    path = Path(location).expanduser()
    # A literal file name can contain brackets.
    if path.exists() or not re.search(r"[*?[]", location):
        return [path]
    return list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207


def list_data_files(directory: Path) -> list[Path]:
    """List the data files in `directory`, except hidden files, `_SUCCESS` and Excel's ~$ locks."""
    visible_paths = (
        path for path in directory.iterdir() if not path.name.startswith((".", "_", "~$"))
    )
    return sorted(path for path in visible_paths if path.is_file() and is_data_file(path))


def _glob_remote_uris(location: str) -> list[str]:
    from pyarrow import fs

    pattern, separator, options = location.partition("?")
    if "*" not in pattern:
        return [location]
    directory = pattern.partition("*")[0].rpartition("/")[0]
    filesystem, root = resolve_filesystem(directory + separator + options)
    try:
        listing = filesystem.get_file_info(fs.FileSelector(root, recursive=True))
    except OSError as error:
        raise InputError(f"cannot read {location}: {error}") from error
    names = sorted(info.path[len(root) + 1 :] for info in listing if info.is_file)
    relative_pattern = pattern[len(directory) + 1 :]
    return [
        f"{directory}/{quote(name)}{separator}{options}"
        for name in fnmatch.filter(names, relative_pattern)
        if "**" in relative_pattern or name.count("/") == relative_pattern.count("/")
    ]
