"""Label cells, the columns of choice tasks, and the leakage estimate."""

import re

import openpyxl
import pytest
from support.commands import run_cli
from support.samples import read_jsonl, write_jsonl

from dinex.data.leakage import measure_leakage
from dinex.data.parsing.reader import Reader
from dinex.data.schema import Row
from dinex.data.splits import DataConfig, load_splits
from dinex.errors import InputError


def read_labels(tmp_path, labels):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "t", "label": label} for label in labels])
    return [row.label for row in Reader().read(path)]


def save_workbook(path, rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(path)
    return path


def test_integral_floats_and_integers_are_one_class(tmp_path):
    labels = ["1", "1.0", "0.00", "0", "1.5", "1.10", "1.1"]
    assert read_labels(tmp_path, labels) == ["1", "1", "0", "0", "1.5", "1.10", "1.1"]


def test_single_item_list_is_one_label(tmp_path):
    labels = [["a"], '["a"]', "['b']", "[3]", [], "[]", "[draft]"]
    assert read_labels(tmp_path, labels) == ["a", "a", "b", "3", None, None, "[draft]"]


@pytest.mark.parametrize(
    "label", [["a", "b"], "['a', 'b']", '{"choices": ["a", "b"]}', "a|b", "a|z", "a#b", "a, b"]
)
def test_several_labels_are_rejected(tmp_path, label):
    with pytest.raises(InputError, match="line 3: several labels in one row"):
        read_labels(tmp_path, ["a", "b", label])


def test_punctuation_in_a_label_is_not_a_list(tmp_path):
    labels = ["C", "C#", "Food, drink", "Food"]
    assert read_labels(tmp_path, labels) == labels


def test_json_object_does_not_become_a_class(tmp_path):
    with pytest.raises(InputError, match="line 1: 'label' contains a dict"):
        read_labels(tmp_path, ['[{"start": 0, "end": 4, "labels": ["PER"]}]'])


def test_numeric_nli_labels_are_named_only_by_the_dataset(tmp_path):
    pairs = [{"premise": f"p{index}", "hypothesis": "h", "label": index % 3} for index in range(9)]
    path = str(write_jsonl(tmp_path / "a.jsonl", pairs))
    paths = {"train": path, "validation": path, "test": path}
    assert load_splits(DataConfig(**paths)).task.labels == ("0", "1", "2")
    named_rows = load_splits(DataConfig("snli", **paths)).rows["train"]
    assert [row.label for row in named_rows[:3]] == ["entailment", "neutral", "contradiction"]


def test_merged_cells_fill_their_range(tmp_path):
    rows = [["Tickets"], ["text", "label"], ["A", "late"], ["B"], [], ["C"], ["D", "broken"], ["E"]]
    path = save_workbook(tmp_path / "a.xlsx", rows, ["A1:B1", "B3:B6"])
    assert [row.label for row in Reader().read(path)] == ["late", "late", "late", "broken", None]


@pytest.mark.parametrize(
    ("row", "merged_ranges", "message"),
    [
        (["C", "#N/A"], [], "row 6: 'label' contains the spreadsheet error #N/A"),
        (["#NAME?", "a"], [], "row 6: 'text' contains the spreadsheet error"),
        (["C"], [], "row 6: the row has no label"),
        (["Section 2"], ["A6:B6"], "row 6: A6:B6 is merged across the columns"),
    ],
)
def test_workbook_errors_name_the_sheet_row(tmp_path, row, merged_ranges, message):
    rows = [["Tickets"], [], ["text", "label"], ["A", "a"], ["B", "b"], row]
    path = save_workbook(tmp_path / "a.xlsx", rows, merged_ranges)
    with pytest.raises(InputError, match=message):
        load_splits(DataConfig(train=str(path)))


@pytest.mark.parametrize("names", [("hypothesis1", "hypothesis2"), ("choice1", "choice2")])
def test_premise_with_alternatives_is_a_choice_task(tmp_path, names):
    alternatives = dict(zip(names, ["It rained.", "It was noon."], strict=True))
    records = [{"premise": "The road is wet.", **alternatives, "label": index} for index in (0, 1)]
    rows = Reader().read(write_jsonl(tmp_path / "a.jsonl", records))
    assert [row.label for row in rows] == ["It rained.", "It was noon."]
    assert rows[0].context == ("The road is wet.", "It rained.", "It was noon.")


def test_lettered_columns_with_an_answer_are_choices(tmp_path):
    (tmp_path / "a.csv").write_text("text,A,B,answer\nWhat melts ice?,cold,heat,B\n")
    (row,) = Reader().read(tmp_path / "a.csv")
    assert (row.choices, row.label) == (("cold", "heat"), "heat")


def test_syntax_error_after_an_index_label_has_one_location(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"question": "q", "choices": ["a", "b"], "label": 1}\n{,}')
    with pytest.raises(InputError, match=rf"^{re.escape(str(path))}, line 2: not valid JSON"):
        Reader().read(path)


def test_mapped_choices_replace_the_hypothesis(tmp_path):
    (tmp_path / "a.csv").write_text("premise,left,right,label\nWet road,Rain,Noon,Rain\n")
    assert "--column choices=" in run_cli(tmp_path, "inspect", "a.csv", status=2).stderr
    assert (
        "with 2 choices"
        in run_cli(tmp_path, "inspect", "a.csv", "--column=choices=left,right").stdout
    )


def test_leakage_reports_word_overlap_for_paraphrases():
    choices = ("The kettle boiled dry.", "A fuse had blown.")
    explanations = ["Water left the kettle until it was dry.", "Blown fuses cut power."] * 15
    rows = [
        Row("", {"question": "q"}, choices, choices[index % 2], (text,))
        for index, text in enumerate(explanations)
    ]
    assert re.findall(r"[\d.]+%", measure_leakage(rows)) == ["100.0%", "50.0%"]


def test_augmented_rows_have_unique_ids_and_original_labels(tmp_path):
    explanation = "The customer has waited much too long for parcel number {}"
    lines = [
        f"{row_id},@shop order {index},{'-+'[index % 2]},{explanation.format(index)}"
        for index, row_id in enumerate(["1", "1", "1~2", "1"])
    ]
    (tmp_path / "a.csv").write_text("\n".join(["id,text,label,explanation", *lines]))
    run_cli(tmp_path, "augment", "a.csv", "--method=eda", "--output=out.csv", "ratio=1")
    (tmp_path / "out.jsonl").write_text(run_cli(tmp_path, "inspect", "out.csv", "--jsonl").stdout)
    rows = read_jsonl(tmp_path / "out.jsonl")
    expected = {(f"@shop order {index}", "-+"[index % 2]) for index in range(4)}
    assert {(row["text"], row["label"]) for row in rows} == expected
    assert len({row["id"] for row in rows}) == len(rows)
