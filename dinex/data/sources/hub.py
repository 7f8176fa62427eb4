"""Datasets on the Hugging Face hub."""

import logging
import re
from pathlib import Path
from urllib.parse import unquote

from dinex.errors import InputError

log = logging.getLogger(__name__)

HUB_SCHEME = "hf://"
REPOSITORY_PATTERN = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]+))?")
# The hub converts every public dataset to CONFIG/SPLIT/NNNN.parquet on this branch.
PARQUET_BRANCH = "refs/convert/parquet"
_PARTIAL_PREFIX = "partial-"
_SPLIT_PATTERNS = {
    "train": "train",
    "validation": r"(\b|_)(val|valid|validation|dev)(\b|_)",
    "test": "test",
}
_URI = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


def download_uri_files(uri: str) -> list[Path]:
    """Download the files that match an `hf://datasets/` URI, and return their local paths."""
    if not (match := _URI.fullmatch(uri)):
        raise InputError(f"{uri}: expected hf://datasets/OWNER/NAME[@REVISION]/FILES")
    repository, revision, pattern = match.groups()
    if revision == "~parquet":
        revision = PARQUET_BRANCH
    elif revision:
        revision = unquote(revision)
    return sorted(_download_snapshot(repository, revision, [pattern, f"{pattern}/*"]).glob(pattern))


def download_split_files(repository: str, config: str | None, split: str) -> list[Path]:
    """Download the Parquet files of `split` in the subset `config` of a dataset `repository`.

    A split is also found under a usual other name, such as `dev`. Return an empty list if it does
    not exist. Raise InputError if it is `train`, or if another split could be meant.
    """
    subset = config or "default"

    def download_split(name: str) -> tuple[Path, list[Path]]:
        pattern = f"{subset}/{name}/*.parquet"
        directory = _download_snapshot(repository, PARQUET_BRANCH, pattern)
        return directory, sorted(directory.glob(pattern))

    snapshot_directory, paths = download_split(split)
    if paths:
        return paths
    splits_by_subset = _list_splits(repository, snapshot_directory.name)
    if subset not in splits_by_subset:
        raise InputError(
            f"{repository} has no subset {subset!r}; name one of {sorted(splits_by_subset)}, as in "
            f"{repository}:SUBSET"
        )
    names = sorted(splits_by_subset[subset])
    candidates = [name for name in names if re.search(_SPLIT_PATTERNS[split], name, re.IGNORECASE)]
    if len(candidates) == 1 and not candidates[0].startswith(_PARTIAL_PREFIX):
        log.info("The %s split of %s is named %s", split, repository, candidates[0])
        return download_split(candidates[0])[1]
    has_unknown_split = not all(
        re.search("|".join(_SPLIT_PATTERNS.values()), name, re.I) for name in names
    )
    if candidates or split == "train" or (split == "test" and has_unknown_split):
        is_partial = any(name.startswith(_PARTIAL_PREFIX) for name in candidates)
        note = " A partial split is only the start of a large one." if is_partial else ""
        raise InputError(
            f"{repository} has the splits {names}, and none is named {split}.{note} Select one, "
            f"as in data.{split}={HUB_SCHEME}datasets/{repository}@~parquet/{subset}/"
            "SPLIT/*.parquet"
        )
    return []


def _list_splits(repository: str, commit: str) -> dict[str, set[str]]:
    """Return the split names of each subset, from the file listing that a download caches."""
    from huggingface_hub import get_cached_repo_tree

    splits_by_subset: dict[str, set[str]] = {}
    for file in get_cached_repo_tree(repository, repo_type="dataset", revision=commit):
        if file.path.endswith(".parquet"):
            subset, split, *_ = file.path.split("/")
            splits_by_subset.setdefault(subset, set()).add(split)
    return splits_by_subset


def _download_snapshot(repository: str, revision: str | None, patterns: str | list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        directory = snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download the dataset {repository} ({str(error).splitlines()[0]}); "
            "name its files on this machine instead, or a directory of datasets in data.root"
        ) from error
    return Path(directory)
