"""Exports of Label Studio, Prodigy, doccano and Argilla, in each tool's native layout."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.samples import write_jsonl

from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.reader import Reader
from dinex.errors import InputError

LATE_ROW = {"id": "1", "text": "No van came", "label": "late", "explanation": ["Overdue", "A week"]}
BROKEN_ROW = {"id": "3", "text": "Bent lid", "label": "broken", "explanation": "Damaged"}
TEXTS = ["No van came", "Hello", "Bent lid"]


def write_export(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, sorted({name for record in records for name in record}))
            writer.writeheader()
            writer.writerows(records)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records))
    else:
        write_jsonl(path, records)
    return path


def read_export(path, records, **mapping):
    reader = Reader(ColumnMapping(mapping))
    return [row.to_canonical() for row in reader.read(write_export(path, records))], reader.skipped


def create_annotation(label, *explanations, **flags):
    result = [
        {"from_name": "sentiment", "type": "choices", "value": {"choices": [label]}},
        {"from_name": "reason", "type": "textarea", "value": {"text": list(explanations)}},
    ]
    return {"id": 90, "result": result, "was_cancelled": False, **flags}


def create_label_studio_tasks():
    annotations = [
        [
            create_annotation("broken", "A minority view"),
            create_annotation("late", "Overdue"),
            create_annotation("late", "A week"),
        ],
        [create_annotation("late", "Skipped", was_cancelled=True)],
        [
            create_annotation("late", "Wrong"),
            create_annotation("broken", "Damaged", ground_truth=True),
        ],
    ]
    predictions = [create_annotation("other", "A model's guess")]
    return [
        {
            "id": index + 1,
            "data": {"text": text},
            "annotations": annotations[index],
            "predictions": predictions,
        }
        for index, text in enumerate(TEXTS)
    ]


def create_label_studio_rows(encode):
    controls = [
        {"sentiment": "late", "reason": encode({"text": ["Overdue", "A week"]})},
        {},
        {"sentiment": "broken", "reason": "Damaged"},
    ]
    return [
        {
            "id": index + 1,
            "text": text,
            "annotator": 1,
            "annotation_id": index + 50,
            **controls[index],
        }
        for index, text in enumerate(TEXTS)
    ]


def create_flat_argilla_records():
    responses = [
        (["late", "late", "broken"], ["A week", "Overdue"], ["submitted", "submitted", "draft"]),
        (["late"], None, ["discarded"]),
        (["broken"], ["Damaged"], ["submitted"]),
    ]
    return [
        {
            "id": str(index + 1),
            "text": TEXTS[index],
            "label.responses": labels,
            "label.responses.users": ["u1", "u2", "u3"][: len(labels)],
            "label.responses.status": statuses,
            "label.suggestion": "other",
            "reason.responses": explanations,
            "reason.responses.users": ["u1", "u2"][: len(explanations)][::-1]
            if explanations
            else None,
        }
        for index, (labels, explanations, statuses) in enumerate(responses)
    ]


def create_nested_argilla_records():
    def create_responses(*values):
        return [{"value": value, "user_id": f"u{index}"} for index, value in enumerate(values)]

    responses = [
        {
            "label": create_responses("late", "late"),
            "reason": create_responses("Overdue", "A week"),
        },
        {},
        {"label": create_responses("broken"), "reason": create_responses("Damaged")},
    ]
    suggestions = {"label": {"value": "other", "score": None, "agent": None}}
    return [
        {
            "id": index + 1,
            "fields": {"text": text},
            "responses": responses[index],
            "suggestions": suggestions,
        }
        for index, text in enumerate(TEXTS)
    ]


def create_doccano_records():
    values = [(["late"], ["Overdue", "A week"]), ([], []), (["broken"], ["Damaged"])]
    return [
        {"id": index + 1, "text": TEXTS[index], "label": labels, "Comments": comments}
        for index, (labels, comments) in enumerate(values)
    ]


EXPORTS = {
    "label-studio.json": create_label_studio_tasks(),
    "label-studio-min.json": create_label_studio_rows(dict),
    "label-studio.csv": create_label_studio_rows(json.dumps),
    "argilla.parquet": create_flat_argilla_records(),
    "argilla.csv": create_flat_argilla_records(),
    "argilla.json": create_nested_argilla_records(),
    "doccano.jsonl": create_doccano_records(),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_submitted_annotations(tmp_path, name):
    assert read_export(tmp_path / name, EXPORTS[name]) == (
        [LATE_ROW, BROKEN_ROW],
        {"not annotated": 1},
    )


@pytest.mark.parametrize("name", EXPORTS)
def test_prediction_reads_one_row_per_exported_item(tmp_path, name):
    rows = Reader(with_labels=False).read(write_export(tmp_path / name, EXPORTS[name]))
    assert [row.context for row in rows] == [(text,) for text in TEXTS]


def test_export_header_is_case_insensitive(tmp_path):
    records = [
        {name.replace("_", " ").title(): value for name, value in record.items()}
        for record in create_label_studio_rows(json.dumps)
    ]
    assert read_export(tmp_path / "a.csv", records)[0] == [LATE_ROW, BROKEN_ROW]


def test_tied_annotations_skip_the_item(tmp_path):
    tasks = create_label_studio_tasks()
    del tasks[0]["annotations"][1]
    rows, skipped = read_export(tmp_path / "a.json", tasks)
    assert (rows, skipped["no agreed label"]) == ([BROKEN_ROW], 1)


def test_mapped_paths_into_an_export_resolve(tmp_path):
    rows, _ = read_export(tmp_path / "a.json", create_label_studio_tasks(), text="data.text")
    assert rows == [LATE_ROW, BROKEN_ROW]


def test_multi_label_export_is_rejected_unless_rare(tmp_path):
    single, _, _ = create_label_studio_rows(json.dumps)
    multiple = single | {"sentiment": json.dumps({"choices": ["late", "broken"]})}
    with pytest.raises(InputError, match="line 3: several labels in one row"):
        read_export(tmp_path / "a.csv", [single, multiple])
    rows, skipped = read_export(tmp_path / "a.csv", [single] * 10 + [multiple])
    assert (rows, skipped) == ([LATE_ROW] * 10, {"several labels": 1})


def test_prodigy_binary_keeps_only_accepted_labels(tmp_path):
    records = [
        {"text": answer, "label": "late", "answer": answer, "_input_hash": 1, "_task_hash": 2}
        for answer in ("reject", "accept", "ignore")
    ]
    rows, skipped = read_export(tmp_path / "a.jsonl", records)
    assert rows == [{"id": "2", "text": "accept", "label": "late"}]
    assert skipped == {"rejected in Prodigy": 1, "ignored in Prodigy": 1}
    rows, _ = read_export(tmp_path / "a.jsonl", records, label="answer")
    assert [row["label"] for row in rows] == ["reject", "accept", "ignore"]


@pytest.mark.parametrize("ids", [("late", "broken"), (0, 1)])
def test_prodigy_choice_gives_the_selected_option(tmp_path, ids):
    options = [{"id": ids[0], "text": "late"}, {"id": ids[1], "text": "broken"}]
    records = [
        {"text": "t", "options": options, "accept": selected, "answer": "accept", "user_input": "x"}
        for selected in ([ids[1]], [], [ids[0]])
    ]
    rows, skipped = read_export(tmp_path / "a.jsonl", records)
    assert rows == [
        {"id": "1", "text": "t", "label": "broken", "explanation": "x"},
        {"id": "3", "text": "t", "label": "late", "explanation": "x"},
    ]
    assert skipped == {"not annotated": 1}


def test_prodigy_options_that_vary_are_a_choice_task(tmp_path):
    records = [
        {
            "text": "Which?",
            "options": [{"id": index, "text": text} for index, text in enumerate(choices, 1)],
            "accept": [1],
            "answer": "accept",
        }
        for choices in (["ice", "sand"], ["bat", "cow"])
    ]
    rows, _ = read_export(tmp_path / "a.jsonl", records)
    assert [(row["choices"], row["label"]) for row in rows] == [
        (["ice", "sand"], "ice"),
        (["bat", "cow"], "bat"),
    ]


def test_plain_answer_column_is_not_a_prodigy_decision(tmp_path):
    records = [{"text": "A paper", "answer": answer} for answer in ("accept", "reject")]
    rows, _ = read_export(tmp_path / "a.jsonl", records)
    assert [row["label"] for row in rows] == ["accept", "reject"]
