"""Label encodings of choice tasks, and explanations joined from a second file."""

import json

import pytest
from support.samples import write_jsonl

from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.reader import UNMATCHED, Reader, ReadOptions
from dinex.errors import InputError

WORDS, DIGITS = ["x", "y", "z"], ["3", "1", "2"]


def read_labels(tmp_path, choices, labels, encoding="auto"):
    records = [{"question": "q", "choices": choices, "label": label} for label in labels]
    reader = Reader(options=ReadOptions(encoding))
    return [row.label for row in reader.read(write_jsonl(tmp_path / "a.jsonl", records))]


@pytest.mark.parametrize(
    ("choices", "labels", "encoding", "expected"),
    [
        (WORDS, ["Y.", "c", "(A)", "B)"], "auto", "yzxy"),
        (WORDS, [1, 2, 0], "auto", "yzx"),
        (WORDS, [1, "2", 3.0], "auto", "xyz"),
        (WORDS, [1, 2], "index-from-1", "xy"),
        (DIGITS, [1, 0], "auto", "13"),
        (DIGITS, [1, 3], "text", "13"),
        (["B", "A"], ["A"], "letter", "B"),
        (["true", "false"], [False], "auto", ["false"]),
    ],
)
def test_unambiguous_label_resolves_to_choice(tmp_path, choices, labels, encoding, expected):
    assert read_labels(tmp_path, choices, labels, encoding) == list(expected)


@pytest.mark.parametrize(
    ("choices", "labels", "message"),
    [
        (WORDS, [1, 2], "'y' as index-from-0, or 'x' as index-from-1.*--label-as"),
        (WORDS, [0, 3], "--label-as"),
        (DIGITS, [1, 2, 3], "'1' as text.*--label-as"),
        (["B", "A"], ["A"], "'A' as text, or 'B' as letter"),
        (WORDS, [0, 7], "line 2: the label '7' is none of the choices"),
    ],
)
def test_ambiguous_or_invalid_label_is_rejected(tmp_path, choices, labels, message):
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path, choices, labels)


def test_boolean_spellings_are_one_label(tmp_path):
    records = [{"claim": "c", "verdict": label} for label in (True, True, "TRUE", False)]
    rows = Reader().read(write_jsonl(tmp_path / "a.jsonl", records))
    assert [row.label for row in rows] == ["true", "true", "true", "false"]


@pytest.mark.parametrize("cell", ['["a, b", "c"]', "['a, b', 'c']", "['a, b' 'c']"])
def test_list_cell_parses_json_pandas_and_numpy_syntax(tmp_path, cell):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "choices": cell}])
    assert Reader().read(path)[0].choices == ("a, b", "c")


def read_joined_entries(tmp_path, ids, join_content, **mapping):
    rows = write_jsonl(
        tmp_path / "a.jsonl", [{"id": row_id, "text": "t", "label": "no"} for row_id in ids]
    )
    (tmp_path / "explanations.csv").write_text(join_content)
    reader = Reader(
        ColumnMapping(mapping), options=ReadOptions(explanations=f"{tmp_path}/explanations.csv")
    )
    return list(reader.iter_entries(rows)), reader.skipped


def test_join_reads_only_explanations_and_counts_unmatched(tmp_path):
    join_content = (
        "ID,text,label,Why\n2,leak,yes,Second.\n1,leak,yes,First.\n1,,,More.\n9,,,Lost.\n"
    )
    entries, skipped = read_joined_entries(tmp_path, [1, "2", 3], join_content, explanation="Why")
    assert [entry.row.explanations for entry in entries] == [("First.", "More."), ("Second.",), ()]
    serialized_entries = json.dumps(
        [(entry.row.to_canonical(), entry.unmapped_columns) for entry in entries]
    )
    assert "leak" not in serialized_entries and "yes" not in serialized_entries
    assert skipped == {UNMATCHED: 1}


@pytest.mark.parametrize(
    ("ids", "join_content", "message"),
    [
        ([1, 1], "id,explanation\n1,a\n", "line 2: the id '1' occurs twice"),
        ([1], "id,explanation\n01,a\n", "no id in .* matches a row"),
        ([1], "explanation\na\n", "no column for 'id'"),
    ],
)
def test_invalid_join_is_rejected(tmp_path, ids, join_content, message):
    with pytest.raises(InputError, match=message):
        read_joined_entries(tmp_path, ids, join_content)
