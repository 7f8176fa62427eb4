"""Load a job's train, validation and test rows."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dinex.data.disk_backed import DiskBackedList
from dinex.data.parsing.choice_labels import LabelAs
from dinex.data.parsing.columns import ColumnMapping, has_other_name
from dinex.data.parsing.label_spellings import canonicalize_labels
from dinex.data.parsing.model_labels import ModelLabels
from dinex.data.parsing.reader import Reader, ReadOptions
from dinex.data.sampling import sample_rows, sample_training_rows, split_by_group
from dinex.data.schema import Row, Task, format_labels
from dinex.data.sources.files import resolve_input_files
from dinex.data.sources.hub import REPOSITORY_PATTERN
from dinex.data.sources.registry import (
    DATASET_NAMES,
    SPLITS,
    Split,
    get_dataset_files,
    get_label_names,
    read_unseen_ids,
)
from dinex.errors import InputError

log = logging.getLogger(__name__)

HELD_OUT_FRACTION = 0.1
MIN_LABEL_ROWS = 3


@dataclass(frozen=True)
class SplitLimits:
    """The maximum row count of each split. None means no limit."""

    train: int | None = field(default=None, metadata={"ge": 1})
    validation: int | None = field(default=None, metadata={"ge": 1})
    test: int | None = field(default=None, metadata={"ge": 1})


@dataclass(frozen=True)
class ExplanationFiles:
    """The file of explanations to join to each split. Ids are often unique only within a split."""

    train: str | None = None
    validation: str | None = None
    test: str | None = None


@dataclass(frozen=True)
class DataConfig:
    """The `data` section of a job: the source of each split, and how to parse and sample it."""

    dataset: str | None = None
    root: str | None = None
    train: str | None = None
    validation: str | None = None
    test: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    limit: SplitLimits = SplitLimits()
    seed: int = 0
    """Separate from the job's seed, so that runs with other seeds are scored on the same rows."""
    label_as: LabelAs = "auto"
    sheet: str | None = None
    explanations: ExplanationFiles = ExplanationFiles()

    def __post_init__(self) -> None:
        if (
            self.dataset
            and self.dataset not in DATASET_NAMES
            and not REPOSITORY_PATTERN.fullmatch(self.dataset)
        ):
            raise InputError(
                f"dataset={self.dataset!r} is not one of {', '.join(DATASET_NAMES)}, or a hub name "
                "of the form OWNER/NAME or OWNER/NAME:SUBSET"
            )

    def get_read_options(self, split: Split) -> ReadOptions:
        explanations = getattr(self.explanations, split)
        return ReadOptions(self.label_as, self.sheet, explanations, get_label_names(self.dataset))


@dataclass(frozen=True)
class Splits:
    """The loaded rows of each split, and the task inferred from the training rows."""

    task: Task
    rows: dict[Split, DiskBackedList[Row]]
    counts: dict[Split, dict[str, int]]
    """For each split, the number of rows used, and the number excluded for each reason."""
    unseen_ids: set[str] | None = None
    """Rows with these ids are also scored separately, since Flan-T5 was trained on the others."""
    teacher_labels: Sequence[str | None] = ()
    """For each test row, the label that a model wrote. The row itself then has no label."""
    columns: dict[str, str] = field(default_factory=dict)
    """The job's column mapping, and the label and explanation columns that were inferred."""


def load_splits(config: DataConfig, label_names: Sequence[str] | None = None) -> Splits:
    """Read, validate and limit the splits of `config`.

    A missing validation or test split is held out from the training rows. A job with a teacher
    passes the `label_names` that extend the data's own, and its rows may then lack labels.
    """
    rows: dict[Split, DiskBackedList[Row]] = {}
    counts: dict[Split, dict[str, int]] = {split: {} for split in SPLITS}
    task: Task | None = None
    column_mapping, model_labels = dict(config.columns), ModelLabels()
    has_teacher = label_names is not None
    for split in SPLITS:
        paths = get_split_files(config, split)
        if not paths and getattr(config.explanations, split):
            raise InputError(f"data.explanations.{split} needs the rows of data.{split}")
        if not paths:
            continue
        # A test file need not have the mapped label and explanation columns.
        columns = (
            ColumnMapping(task=task, saved=column_mapping)
            if task
            else ColumnMapping(column_mapping)
        )
        reader = Reader(
            columns,
            options=config.get_read_options(split),
            keep_unlabelled=has_teacher,
            model_labels=model_labels,
        )
        split_rows = reader.read(*paths)
        column_mapping = _get_inferred_columns(reader) | column_mapping
        counts[split].update(reader.skipped)
        for notice in reader.notices:
            log.warning("%s rows: %s", split, notice)
        if not split_rows:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in reader.skipped.items())
            raise InputError(f"{paths[0]} has no usable row: {reasons}")
        task = task or infer_task(split_rows, paths[0], label_names or ())
        if split != "test" and reader.first_unlabelled_location and not has_teacher:
            raise InputError(
                f"{reader.first_unlabelled_location}: the row has no label; add it, or set "
                "teacher.model"
            )
        has_task_spelling = split == "train" or task.has_choices
        rows[split] = (
            split_rows if has_task_spelling else canonicalize_labels(split_rows, task.labels)
        )
    if task is None:
        raise InputError("the job has no training data: set data.dataset or data.train")

    held_out_count = round(HELD_OUT_FRACTION * len(rows["train"]))
    for split in SPLITS[1:]:
        if split not in rows:
            rows[split], rows["train"] = split_by_group(
                rows["train"], held_out_count, (config.seed, split)
            )
            if not rows[split]:
                raise InputError(f"too few training rows to hold out a split; set data.{split}")
    for split in SPLITS:
        select_rows = sample_training_rows if split == "train" else sample_rows
        sampled_rows = select_rows(rows[split], getattr(config.limit, split), config.seed)
        if len(sampled_rows) < len(rows[split]):
            counts[split]["over data.limit"] = len(rows[split]) - len(sampled_rows)
        rows[split] = sampled_rows
        counts[split]["used"] = len(sampled_rows)
        summary = ", ".join(f"{count:,} {reason}" for reason, count in counts[split].items())
        log.info("%s rows: %s", split, summary)
    if all(row.label is not None for row in rows["train"]):
        _report_rare_labels(rows["train"], task)
    rows["test"], teacher_labels = model_labels.separate_labels(rows["test"])
    unseen_ids = None if config.test else read_unseen_ids(config.dataset, config.root)
    return Splits(task, rows, counts, unseen_ids, teacher_labels, column_mapping)


def _report_rare_labels(rows: DiskBackedList[Row], task: Task) -> None:
    if task.has_choices:
        return
    counts = Counter(row.label for row in rows)
    rare_labels = [label for label in task.labels if counts[label] < MIN_LABEL_ROWS]
    if rare_labels:
        log.warning(
            "labels with fewer than %d training rows, which is too few to learn them: %s",
            MIN_LABEL_ROWS,
            format_labels(rare_labels),
        )


def get_split_files(config: DataConfig, split: Split) -> list[Path]:
    """Return the files of `split`: those that `config` names, or else the named dataset's."""
    if location := getattr(config, split):
        return resolve_input_files(location)
    if config.dataset:
        return get_dataset_files(config.dataset, split, config.root)
    return []


def _get_inferred_columns(reader: Reader) -> dict[str, str]:
    """Return the label and explanation columns that matched a fallback name, by role."""
    columns_by_role = {
        role: names
        for layout in reader.layouts.values()
        for role, names in layout.get_column_roles().items()
    }
    columns = {
        role: columns_by_role[role][0]
        for role in ("label", "explanation")
        if role in columns_by_role
    }
    return {role: name for role, name in columns.items() if has_other_name(role, name)}


def infer_task(rows: Sequence[Row], path: Path, label_names: Sequence[str]) -> Task:
    """Return the task of `rows`, which are from the file `path`, with the teacher's labels."""
    if label_names and rows[0].choices:
        raise InputError(f"{path}: teacher.labels is for fixed labels, and these rows have choices")
    try:
        return Task.from_rows(rows, label_names)
    except InputError as error:
        raise InputError(
            f"{path}: {error}; name the column with data.columns.label, or list the labels for a "
            "teacher, as in teacher.labels=[spam,other]"
        ) from None
