"""Every kind of in-memory data gives the same records, and the same predictions."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.samples import FIXTURES, NLI_ROWS, write_jsonl

import dinex
from dinex.data.sources.in_memory import iter_records

RECORDS = [
    {"id": 1, "question": "Which?", "choices": ["a", "b"], "label": "b"},
    {"id": 2, "question": "And?", "choices": ["c", "d", "e"], "label": None},
]


@pytest.mark.parametrize(
    "convert",
    [
        iter,
        pd.DataFrame,
        lambda records: pd.DataFrame(records).convert_dtypes(),
        lambda records: pa.Table.from_pylist(records).to_pandas(),
        pa.Table.from_pylist,
        datasets.Dataset.from_list,
        lambda records: datasets.Dataset.from_list(records).with_format("pandas"),
    ],
)
def test_records_have_plain_values(convert):
    assert list(iter_records(convert(RECORDS))) == RECORDS


def test_class_label_indices_become_names():
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, -1]}, features)
    assert [record["label"] for record in iter_records(dataset)] == ["yes", None]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (RECORDS[0], "list of rows"),
        (["text"], "row 1: expected a mapping"),
        (3, "found int"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "not distinct"),
    ],
)
def test_other_data_is_rejected(data, message):
    with pytest.raises(dinex.InputError, match=message):
        list(iter_records(data))


def test_data_frame_gives_a_data_frame_with_its_index(tmp_path):
    model, rows = (
        dinex.load(FIXTURES / "model-format-1"),
        [{"text": row.explanation} for row in NLI_ROWS],
    )
    expected = model.predict(rows)
    frame = pd.DataFrame([*rows, {"text": np.nan}], index=list("fedcba"))
    predictions = model.predict(frame)
    assert list(predictions.index) == list("fedcba") and predictions["input_unreadable"]["a"]
    assert list(predictions["probabilities"][:5]) == [row["probabilities"] for row in expected]
    assert list(model.predict(frame[:0])["label"]) == []
    assert model.predict(write_jsonl(tmp_path / "rows.jsonl", rows)) == expected


@pytest.mark.parametrize("name", ["model-format-1", "layers-format-2"])
def test_batch_predictor_has_one_schema_for_every_batch(name):
    predictor = dinex.BatchPredictor(FIXTURES / name)
    batch = pa.Table.from_pylist(
        [row.fields | {"text": row.explanation, "label": row.label} for row in NLI_ROWS]
    )
    table = predictor(batch)
    assert table["source_label"] == batch["label"]
    arrays = {name: batch[name].to_numpy() for name in batch.column_names}
    assert (
        predictor(arrays).to_pylist()
        == predictor(batch.to_pandas()).to_pylist()
        == table.to_pylist()
    )
    unreadable = predictor(
        pa.table({"premise": [""], "hypothesis": [""], "text": [""], "label": ["x"]})
    )
    assert unreadable.schema == table.schema
