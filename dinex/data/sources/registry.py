"""Find the files of a named dataset, under a root directory or on the Hugging Face hub."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dinex.data.formats.readers import read_records
from dinex.data.sources.hub import REPOSITORY_PATTERN, download_split_files
from dinex.errors import InputError
from dinex.storage.filesystem import append_path_suffix, resolve_local_path

log = logging.getLogger(__name__)

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
DatasetName = Literal["ecqa", "obqa", "comve", "esnli", "snli", "demo", "demo-facts"]

_BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
_ESNLI_PARTS = "esnli_train_[12].csv"
_NLI_LABEL_NAMES = ("entailment", "neutral", "contradiction")


@dataclass(frozen=True)
class _Dataset:
    """For each split, glob patterns in the dataset's directory. The first match is used."""

    train: tuple[str, ...]
    validation: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    hub: tuple[str, str] | None = None
    is_bundled: bool = False
    hard_subset_file: str | None = None
    """The file name of the hard subset of the test split."""
    label_names: tuple[str, ...] = ()
    """The names of the labels 0, 1, 2 and so on in the hub's copy."""


_DATASETS: dict[str, _Dataset] = {
    "ecqa": _Dataset(
        ("cqa_data_train.csv",),
        ("cqa_data_val.csv",),
        ("cqa_data_test.csv",),
        hub=("yangdong/ecqa", "default"),
    ),
    "obqa": _Dataset(
        ("train_complete.jsonl",),
        ("dev_complete.jsonl",),
        ("test_complete.jsonl",),
        hub=("allenai/openbookqa", "additional"),
    ),
    "comve": _Dataset(
        ("Training*Data/subtaskA_data_all.csv", "train.csv"),
        ("Dev Data/subtaskA_dev_data.csv", "dev.csv"),
        ("Test Data/subtaskA_test_data.csv", "test.csv"),
    ),
    "esnli": _Dataset(
        (_ESNLI_PARTS, "esnli_train_subset.jsonl"),
        ("esnli_dev.csv",),
        ("esnli_test.csv",),
        hub=("esnli/esnli", "plain_text"),
        label_names=_NLI_LABEL_NAMES,
    ),
    "snli": _Dataset(
        ("snli_1.0_train.jsonl", "snli_train_subset.jsonl"),
        ("snli_1.0_dev.jsonl",),
        ("snli_1.0_test.jsonl",),
        hub=("stanfordnlp/snli", "plain_text"),
        hard_subset_file="snli_1.0_test_hard.jsonl",
        label_names=_NLI_LABEL_NAMES,
    ),
    "demo": _Dataset(("train.jsonl",), ("validation.jsonl",), ("test.jsonl",), is_bundled=True),
    "demo-facts": _Dataset(("facts.jsonl",), is_bundled=True),
}
DATASET_NAMES = tuple(_DATASETS)


def is_under_root(name: str) -> bool:
    """Return whether the dataset `name` is read from `data.root` when that is set."""
    return name in _DATASETS and not _DATASETS[name].is_bundled


def get_label_names(name: str | None) -> tuple[str, ...]:
    """Return the names of the numeric labels of the dataset `name`, if it defines any."""
    return _DATASETS[name].label_names if name in _DATASETS else ()


def get_dataset_files(name: str, split: Split, root: str | None) -> list[Path]:
    """Return the files of `split` of the dataset `name`, or an empty list if it has no such split.

    `root` has one subdirectory per dataset. If it is None, the files are downloaded from the hub.
    """
    if repository_match := REPOSITORY_PATTERN.fullmatch(name):
        return download_split_files(repository_match[1], repository_match[2], split)
    dataset = _DATASETS[name]
    patterns = getattr(dataset, split)
    if not patterns:
        return []
    if dataset.is_bundled:
        return _glob_first_match(_BUNDLED_DIRECTORY, patterns)
    if root is not None:
        directory = resolve_local_path(append_path_suffix(root, f"/{name}"))
        paths = _glob_first_match(directory, patterns)
        if len(paths) == 1 and paths[0].match(_ESNLI_PARTS):
            raise InputError(
                f"{directory} has only {paths[0].name} of e-SNLI's two training files; add the "
                "other, or name this one in data.train"
            )
        if "subset" in paths[0].name:
            log.warning("%s is a subset of the %s split of %s", paths[0].name, split, name)
        return paths
    if dataset.hub is None:
        raise InputError(
            f"the hub has no copy of {name} with its explanations: download it from its authors "
            f"into a directory named {name}, and set data.root to its parent directory"
        )
    return download_split_files(*dataset.hub, split)


def get_hard_subset_files(name: str, root: str | None) -> list[Path]:
    """Return the files of the hard test subset of the dataset `name` under `root`, if any."""
    pattern = _DATASETS[name].hard_subset_file if name in _DATASETS else None
    if not pattern or not root:
        return []
    return sorted(resolve_local_path(append_path_suffix(root, f"/{name}")).glob(pattern))


def _glob_first_match(directory: Path, patterns: tuple[str, ...]) -> list[Path]:
    for pattern in patterns:
        if paths := sorted(directory.glob(pattern)):
            return paths
    raise InputError(f"{directory} contains no {' or '.join(patterns)}; check data.root")


def read_unseen_ids(dataset: str | None, root: str | None) -> set[str] | None:
    """Return the ids of the ECQA rows that Flan-T5 was not trained on, or None if unavailable.

    ECQA reshuffles CommonsenseQA, and Flan-T5 was trained only on the latter's train split.
    """
    if dataset != "ecqa":
        return None
    if root is None:
        try:
            paths = download_split_files("tau/commonsense_qa", "default", "validation")
        except InputError as error:
            log.info("ECQA's unseen rows are not scored separately: %s", error)
            return None
    else:
        paths = list(
            resolve_local_path(append_path_suffix(root, "/ecqa")).glob("cqa/dev_rand_split.jsonl")
        )
    unseen_ids = {
        str(record["id"]) for path in paths for _, record in read_records(path, "id".__eq__)
    }
    return unseen_ids or None
