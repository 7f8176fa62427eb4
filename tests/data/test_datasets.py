"""Named datasets load with their published sizes, from the authors' files and from the hub."""

import dataclasses
import fnmatch
import shutil
from collections import Counter

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.samples import read_jsonl

from dinex.data.parsing.reader import Reader
from dinex.data.sampling import compute_fingerprint
from dinex.data.sources.registry import get_dataset_files
from dinex.data.splits import DataConfig, load_splits
from dinex.errors import InputError


def strip_ids(rows):
    return [dataclasses.replace(row, id="") for row in rows]


@pytest.mark.parametrize(
    ("name", "expected_sizes", "reference_count"),
    [
        ("ecqa", [7598, 1090, 2194], 1),
        ("obqa", [4957, 500, 500], 1),
        ("comve", [10000, 997, 1000], 3),
        ("esnli", [20681, 9842, 9824], 3),
        ("snli", [10000, 9842, 9824], 0),
    ],
)
def test_original_files_have_published_row_counts(
    dataset_root, name, expected_sizes, reference_count
):
    splits = load_splits(DataConfig(name, str(dataset_root)))
    assert [len(rows) for rows in splits.rows.values()] == expected_sizes
    assert len(splits.rows["test"][0].explanations) == reference_count
    assert splits.counts["test"].get("no agreed label") == (176 if name == "snli" else None)


@pytest.mark.parametrize(
    ("name", "repository", "config"),
    [
        ("ecqa", "yangdong/ecqa", "default"),
        ("obqa", "allenai/openbookqa", "additional"),
        ("esnli", "esnli/esnli", "plain_text"),
        ("snli", "stanfordnlp/snli", "plain_text"),
    ],
)
def test_hub_layout_matches_original_files(
    dataset_root, tmp_path, monkeypatch, name, repository, config
):
    relative_path = f"{config}/validation/0000.parquet"
    (tmp_path / relative_path).parent.mkdir(parents=True)
    if name == "ecqa":
        shutil.copy(dataset_root / "ecqa/hub_validation.parquet", tmp_path / relative_path)
    else:
        sample = read_jsonl(dataset_root / name / "hub_layout_sample.jsonl")
        pq.write_table(pa.Table.from_pylist(sample), tmp_path / relative_path)

    def fake_snapshot_download(repo_id, *, repo_type, revision, allow_patterns):
        assert (repo_id, repo_type, revision) == (repository, "dataset", "refs/convert/parquet")
        assert fnmatch.fnmatch(relative_path, allow_patterns)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake_snapshot_download)
    options = DataConfig(name).get_read_options("validation")
    hub_rows = Reader(options=options).read(*get_dataset_files(name, "validation", None))
    original_rows = Reader().read(*get_dataset_files(name, "validation", str(dataset_root)))
    assert len(hub_rows) >= 50
    assert strip_ids(hub_rows) == strip_ids(original_rows[: len(hub_rows)])


def test_full_esnli_train_layout_is_parsed(dataset_root):
    rows = Reader().read(dataset_root / "esnli/esnli_train_layout_sample.csv")
    assert len(rows) == 90
    assert rows[0].explanations == ("Participating does not imply learning.",)


def test_comve_label_is_false_statement_joined_on_id(dataset_root):
    rows = {
        row.id: row for row in Reader().read(*get_dataset_files("comve", "test", str(dataset_root)))
    }
    assert Counter(row.label for row in rows.values()) == {"sent0": 508, "sent1": 492}
    row = rows["452"]
    assert "continent" in row.fields[row.label]
    assert "continent" in row.explanation
    assert len(rows["1698"].explanations) == 3


def test_comve_merged_layout_does_not_leak_label(dataset_root):
    rows = Reader().read(dataset_root / "comve/dev.csv")
    assert 450 < sum(row.label == "sent0" for row in rows) < 550
    assert rows[0].fields[rows[0].label].endswith("cut diamonds")


def test_fingerprints_detect_known_train_test_overlap(dataset_root):
    rows = load_splits(DataConfig("comve", str(dataset_root))).rows
    train_fingerprints = set(map(compute_fingerprint, rows["train"]))
    assert sum(compute_fingerprint(row) in train_fingerprints for row in rows["test"]) == 5


def test_unavailable_dataset_error_names_data_root(tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_connection_error)
    for name, root in [("comve", None), ("obqa", None), ("obqa", str(tmp_path))]:
        with pytest.raises(InputError, match=r"data\.root"):
            get_dataset_files(name, "train", root)


@pytest.mark.parametrize(
    ("split_names", "split", "expected"),
    [
        (["train", "dev", "test_public"], "validation", "dev"),
        (["train", "dev", "test_public"], "test", "test_public"),
        (["train", "validation"], "test", None),
        (["train", "test", "unsupervised"], "validation", None),
        (["train", "holdout"], "test", InputError("holdout")),
        (["train", "test_matched", "test_mismatched"], "test", InputError("data.test=hf://")),
        (["partial-train"], "train", InputError("only the start")),
    ],
)
def test_hub_split_under_another_name_is_used_or_reported(
    tmp_path, monkeypatch, split_names, split, expected
):
    paths = [f"default/{name}/0000.parquet" for name in split_names]
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch()
    files = [huggingface_hub.RepoFile(path=path, size=0, oid="") for path in paths]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: files)
    if isinstance(expected, InputError):
        with pytest.raises(InputError, match=str(expected)):
            get_dataset_files("owner/name", split, None)
    else:
        found_names = [path.parent.name for path in get_dataset_files("owner/name", split, None)]
        assert found_names == ([expected] if expected else [])


def test_one_of_esnlis_two_training_files_is_rejected(tmp_path):
    (tmp_path / "esnli").mkdir()
    (tmp_path / "esnli/esnli_train_1.csv").touch()
    with pytest.raises(InputError, match="two training files"):
        get_dataset_files("esnli", "train", str(tmp_path))
