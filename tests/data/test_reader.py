"""`Reader` parses tables and JSON to rows, and reports invalid input with its location."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import NLI_ROWS, QA_ROWS, write_jsonl

from dinex.data.formats.limits import MAX_CELL_CHARACTERS
from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.reader import NO_AGREEMENT, Reader
from dinex.data.schema import Row, Task
from dinex.errors import InputError

CLEAN_CSV = 'id,text,label,explanation\n7,"Late, again",delivery,It is late.\n8,null,fault,007\n'
EXPECTED_ROWS = [
    Row("7", {"text": "Late, again"}, (), "delivery", ("It is late.",)),
    Row("8", {"text": "null"}, (), "fault", ("007",)),
]
cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1)
cells = cells.map(str.strip).filter(bool)


def read_content(tmp_path, name, content, **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Reader(**options).read(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        "Tickets, by text\n\n" + CLEAN_CSV,
        f"```csv\n{CLEAN_CSV}```\n",
        CLEAN_CSV.replace("\n", "\n\n,,,\n"),
        CLEAN_CSV.replace("\n", ",,\n"),
        CLEAN_CSV.replace("id,text,label,explanation", "ID, Text ,LABEL,Explanation"),
        "id;text;label;explanation\n7;Late, again;delivery;It is late.\n8;null;fault;007\n",
        "id\ttext\tlabel\texplanation\n7\tLate, again\tdelivery\tIt is late.\n8\tnull\tfault\t007",
        CLEAN_CSV.replace("8,", "id,text,label,explanation\n8,"),
    ],
)
def test_table_dialects_parse_to_same_rows(tmp_path, content):
    assert read_content(tmp_path, "rows.CSV", content) == EXPECTED_ROWS


@pytest.mark.parametrize("rows", [NLI_ROWS, QA_ROWS, EXPECTED_ROWS])
def test_canonical_rows_round_trip_through_json(tmp_path, rows):
    records = [row.to_canonical() for row in rows]
    assert Reader().read(write_jsonl(tmp_path / "lines.json", records)) == rows
    assert read_content(tmp_path, "list.json", json.dumps(records, indent=1)) == rows
    assert [Row.from_canonical(record) for record in records] == rows


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_arbitrary_text_round_trips_through_table(tmp_path_factory, pairs, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        # Without quoted names, a multi-line cell that looks like several rows is ambiguous.
        file.write(f'"premise"{separator}"hypothesis"\n')
        csv.writer(file, delimiter=separator).writerows(pairs)
    assert [row.context for row in Reader().read(path)] == pairs


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,x\none, two,x\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", 'text,label\n"two\nlines",x\n"never closed,x\n', "line 4: unexpected end"),
        ("a.csv", "text,label\n,x\n", "line 2: no text"),
        ("a.csv", "body,label\nhello,x\n", "--column text=NAME"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "text,answer,gold_label\na,b,c\n", "could each be the label"),
        ("a.csv", "premise,label\na,x\n", "no column for 'hypothesis'"),
        ("a.csv", CLEAN_CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "body,kind\nhello,text\nbye,image\n", r"among \['body', 'kind'\]"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.xyz", "", "expected a .jsonl"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n3\n', "line 2: expected a JSON object"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"text": ["a"]}', "contains a list"),
        ("a.jsonl", '{"text": "a"}\n{"premise": "a", "hypothesis": "b"}', "first row has"),
        ("a.jsonl", '{"question": "q", "choices": "a or b"}', "two or more different choices"),
        pytest.param("a.jsonl", '{"text":' * 100_000, "nested deeper", id="deep"),
        pytest.param("a.csv", "text\n" + "x" * (MAX_CELL_CHARACTERS + 1), "limit", id="long"),
    ],
)
def test_invalid_input_raises_descriptive_error(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, name, content)


def test_only_mapped_or_recognized_columns_are_read(tmp_path):
    content = "Subject,Message,Team,Verdict\nHi,It broke,fault,secret\n"
    mapping = {"title": "subject", "text": "Message", "label": "Team"}
    (row,) = read_content(tmp_path, "a.csv", content, columns=ColumnMapping(mapping))
    assert (row.fields, row.label) == ({"text": "It broke", "title": "Hi"}, "fault")
    with pytest.raises(InputError, match="no column 'Why'"):
        read_content(
            tmp_path, "a.csv", content, columns=ColumnMapping(mapping | {"explanation": "Why"})
        )


def test_saved_mapping_accepts_original_and_canonical_columns(tmp_path):
    columns = ColumnMapping(task=Task(("body",), ("a", "b")), saved={"body": "Message"})
    for content in ("Message,text\nhello,other\n", "body\nhello\n"):
        assert read_content(tmp_path, "a.csv", content, columns=columns)[0].fields == {
            "body": "hello"
        }


def test_choice_label_accepts_text_or_letter(tmp_path):
    content = "question,option1,option2,option3,answer\nq,x,,z,C\nq,x,y,z,Y\n"
    rows = read_content(tmp_path, "a.csv", content)
    assert [row.label for row in rows] == ["z", "y"]
    assert rows[0].choices == ("x", "z")


def test_choice_keys_take_precedence_over_choice_text(tmp_path):
    choices = {"text": ["B", "A"], "label": ["A", "B"]}
    record = {"question_stem": "q", "choices": choices, "answerKey": "A"}
    assert read_content(tmp_path, "a.jsonl", json.dumps(record))[0].label == "B"


def test_label_spelling_variants_are_merged(tmp_path):
    spellings = ["Spam", "spam.", "\uff53pam", "spam", "spam", "spam+", "-1", "ham.", "ham"]
    rows = read_content(
        tmp_path, "a.csv", "text,label\n" + "".join(f"a,{label}\n" for label in spellings)
    )
    assert [row.label for row in rows] == ["spam"] * 5 + ["spam+", "-1", "ham", "ham"]


def test_disputed_rows_are_skipped_only_when_labels_are_read(tmp_path):
    pairs = [{"premise": "a", "hypothesis": "b", "label": label} for label in (0, -1, 2)]
    path, reader = write_jsonl(tmp_path / "a.jsonl", pairs), Reader()
    assert [row.label for row in reader.read(path)] == ["0", "2"]
    assert reader.skipped == {NO_AGREEMENT: 1}
    assert len(Reader(with_labels=False).read(path)) == 3
