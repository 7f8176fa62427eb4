"""Sampling and splitting keep contexts together, and do not depend on the row order."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import create_nli_row, write_jsonl

from dinex.data.sampling import sample_rows
from dinex.data.splits import DataConfig, SplitLimits, load_splits
from dinex.errors import InputError
from dinex.pipeline.stages.plan import split_training_rows

ROWS = [
    create_nli_row(f"Premise {index // 3}", f"Claim {index}", "abc"[index % 3], f"Reason {index}")
    for index in range(90)
]


def get_premises(rows):
    return {row.fields["premise"] for row in rows}


@given(st.floats(0.01, 0.99), st.integers())
def test_training_split_partitions_rows_by_context(fraction, seed):
    generator_rows, predictor_rows = split_training_rows(ROWS, fraction, seed)
    assert generator_rows and predictor_rows
    assert not get_premises(generator_rows) & get_premises(predictor_rows)
    assert sorted([*generator_rows, *predictor_rows], key=ROWS.index) == ROWS
    assert abs(len(generator_rows) - fraction * len(ROWS)) <= 3.5


def test_fraction_one_gives_both_models_all_rows():
    assert split_training_rows(ROWS, 1, 0) == (ROWS, ROWS)


def test_scarce_explanations_are_assigned_to_generator():
    rows = ROWS[:9] + [dataclasses.replace(row, explanations=()) for row in ROWS[9:]]
    assert split_training_rows(rows, 0.3, 0) == (rows[:9], rows[9:])


@given(st.integers(1, 100), st.integers())
def test_sample_ignores_order_labels_and_ids(limit, seed):
    sampled_contexts = [row.context for row in sample_rows(ROWS, limit, seed)]
    unannotated_rows = sample_rows([row.strip_annotations() for row in reversed(ROWS)], limit, seed)
    assert len(sampled_contexts) == min(limit, len(ROWS))
    assert [row.context for row in reversed(unannotated_rows)] == sampled_contexts


def test_missing_splits_are_held_out_by_context_and_limits_are_counted(tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", [row.to_canonical() for row in ROWS])
    splits = load_splits(DataConfig(train=str(path), limit=SplitLimits(train=50)))
    assert splits.counts == {
        "train": {"used": 50, "over data.limit": 22},
        "validation": {"used": 9},
        "test": {"used": 9},
    }
    premise_sets = [get_premises(rows) for rows in splits.rows.values()]
    assert sum(map(len, premise_sets)) == len(set().union(*premise_sets))


def test_evaluation_labels_ignore_case_and_must_be_known(tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [row.to_canonical() for row in ROWS])
    test = write_jsonl(tmp_path / "test.jsonl", [ROWS[0].to_canonical() | {"label": "A"}])
    config = DataConfig(train=str(train), test=str(test))
    assert load_splits(config).rows["test"][0].label == "a"
    write_jsonl(test, [ROWS[0].to_canonical() | {"id": "x1", "label": "d"}])
    with pytest.raises(InputError, match=r"line 1: unknown label 'd' \(id x1\)"):
        load_splits(config)
