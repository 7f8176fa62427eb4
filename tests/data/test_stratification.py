"""Every label keeps training rows, and a representative random selection is not changed."""

from collections import Counter

import pytest
from support.samples import write_jsonl

from dinex.data.parsing.reader import Reader
from dinex.data.sampling import sample_rows, split_by_group
from dinex.data.splits import DataConfig, SplitLimits, load_splits
from dinex.errors import InputError


def write_dataset(tmp_path, **label_counts):
    records = [
        {"text": f"Ticket {label} {index}", "label": label, "explanation": "Reason"}
        for label, count in label_counts.items()
        for index in range(count)
    ]
    return write_jsonl(tmp_path / "train.jsonl", records)


def count_labels(rows):
    return Counter(row.label for row in rows)


def test_split_keeps_rare_labels_in_train(tmp_path):
    path = write_dataset(tmp_path, a=30, b=27, rare=1, scarce=2)
    for seed in range(20):
        splits = load_splits(DataConfig(train=str(path), seed=seed))
        assert count_labels(splits.rows["train"]).keys() == {"a", "b", "rare", "scarce"}
        assert [len(rows) for rows in splits.rows.values()] == [48, 6, 6]


def test_limit_keeps_rare_labels_in_train(tmp_path):
    path = str(write_dataset(tmp_path, a=140, b=56, rare=4))
    for seed in range(10):
        config = DataConfig(None, None, path, path, path, limit=SplitLimits(train=20), seed=seed)
        counts = count_labels(load_splits(config).rows["train"])
        assert counts.total() == 20 and counts["rare"] >= 1 and counts["b"] >= 3


def test_predictor_partition_keeps_rare_labels(tmp_path):
    rows = Reader().read(write_dataset(tmp_path, a=20, b=18, rare=2))
    for seed in range(20):
        generator_rows, predictor_rows = split_by_group(rows, 20, seed)
        assert len(generator_rows) == 20 and count_labels(predictor_rows)["rare"] >= 1


def test_representative_selection_does_not_depend_on_labels(tmp_path):
    rows = Reader().read(write_dataset(tmp_path, a=150, b=100, c=50))
    splits = load_splits(
        DataConfig(train=str(tmp_path / "train.jsonl"), limit=SplitLimits(train=90))
    )
    validation, remaining_rows = split_by_group(
        (row.strip_annotations() for row in rows), 30, (0, "validation")
    )
    test, remaining_rows = split_by_group(remaining_rows, 30, (0, "test"))
    actual = [[row.strip_annotations() for row in split] for split in splits.rows.values()]
    assert actual == [list(sample_rows(remaining_rows, 90, 0)), list(validation), list(test)]


def test_untrainable_labels_are_named(tmp_path, caplog):
    path = str(write_dataset(tmp_path, a=30, b=29, rare=1))
    load_splits(DataConfig(train=path))
    assert "too few to learn them: 'rare'" in caplog.text
    with pytest.raises(InputError, match=r"data\.limit\.train=2 .* 'rare'"):
        load_splits(DataConfig(train=path, limit=SplitLimits(train=2)))
