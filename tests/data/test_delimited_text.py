"""CSV and TSV files parse to the intended rows, or raise an error with the line number."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.reader import Reader
from dinex.errors import InputError

HEADER = "id,text,label,explanation\n"
COMPLETE_ROWS = "1,The van is late,delivery,It has not come\n2,Charged twice,billing,Overpaid\n"
phrases = st.lists(st.sampled_from(['"', "a", "so, b", '""', " c ", "'"]), min_size=1, max_size=4)
phrases = phrases.map(lambda parts: "".join(parts).strip())


def read_text(tmp_path, name, content, reader=None):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    return [row.to_canonical() for row in (reader or Reader()).read(tmp_path / name)]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Soon, they promised', "Charged twice", "A dent", 'Not even 15"', "Still waiting"],
        ['"Express" took a month', "Charged twice"],
        ['"Never closed', "Charged twice"],
        ['"Great"', 'It said "fragile" on it'],
    ],
)
def test_unquoted_tsv_keeps_quotes_as_text(tmp_path, texts):
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert [row["text"] for row in read_text(tmp_path, "a.tsv", content)] == texts


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(phrases, min_size=1, max_size=3).map("\n".join), min_size=1, max_size=4))
def test_spreadsheet_tsv_is_unquoted(tmp_path_factory, texts):
    content = io.StringIO()
    rows = [("text", "label", "explanation"), *((text, "x", text) for text in texts)]
    csv.writer(content, dialect="excel-tab").writerows(rows)
    actual = read_text(tmp_path_factory.getbasetemp(), "quoted.tsv", content.getvalue())
    assert [(row["text"], row["explanation"]) for row in actual] == [(text, text) for text in texts]


@pytest.mark.parametrize("title", ["", "Tickets\n", '"Draft\n'])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_header_with_wrapped_cell_is_one_record(tmp_path, title, separator):
    content = 'id,"your\nmessage",label,explanation\n7,Late fee,billing,A fee\n'
    reader = Reader(ColumnMapping({"text": "your\nmessage"}))
    rows = read_text(tmp_path, "a.csv", title + content.replace(",", separator), reader)
    assert rows == [{"id": "7", "text": "Late fee", "label": "billing", "explanation": "A fee"}]


def test_single_column_tsv_keeps_commas(tmp_path):
    assert read_text(tmp_path, "a.tsv", "text\nLate, again\n")[0]["text"] == "Late, again"


@pytest.mark.parametrize(
    "content",
    [
        'text,label\nLate,delivery\n"Soon, they said,delivery\nA dent,fault\nNot 15",fault\n',
        'id,text\n1,Late\n2,"Soon they said\n3,A dent\n4,Not 15"\n',
    ],
)
def test_csv_rows_merged_by_stray_quotes_are_rejected(tmp_path, content):
    with pytest.raises(InputError, match="line 3: a quote opens a cell that contains the next"):
        read_text(tmp_path, "a.csv", content)


def test_multiline_csv_cell_with_commas_is_one_row(tmp_path):
    rows = read_text(tmp_path, "a.csv", 'text,label\n"Hi,\nit is late, again\nBye",delivery\n')
    assert [row["text"] for row in rows] == ["Hi,\nit is late, again\nBye"]


@pytest.mark.parametrize(
    "line",
    [
        "3,The lid is bent,It was dropped\n",
        "3,Hello, the lid is bent,fault\n",
        "3,Hello, the lid is bent,fault,\n",
        "3,Hello,friend,billing\n",
    ],
)
def test_shifted_cell_does_not_become_a_label(tmp_path, line):
    with pytest.raises(InputError, match=r"a\.csv, line 4: the label"):
        read_text(tmp_path, "a.csv", HEADER + COMPLETE_ROWS + line)


@pytest.mark.parametrize(
    "content",
    [
        HEADER + COMPLETE_ROWS + '3,Hello,"friend",billing\n',
        "id,text,label,explanation,source_id,method\n"
        "1,Late fee,billing,A fee,1,eda\n3,Hello,friend,billing,3,eda\n",
    ],
    ids=["quoted", "dinex-output"],
)
def test_unique_label_before_another_labels_name_is_read_if_unambiguous(tmp_path, content):
    row = read_text(tmp_path, "a.csv", content)[-1]
    assert (row["label"], row["explanation"]) == ("friend", "billing")


def test_short_row_with_known_label_is_read_and_reported(tmp_path):
    reader = Reader()
    rows = read_text(tmp_path, "a.csv", HEADER + COMPLETE_ROWS + "3,No refund,billing\n", reader)
    assert rows[2] == {"id": "3", "text": "No refund", "label": "billing"}
    (notice,) = reader.notices
    assert "fewer cells" in notice and notice.endswith("a.csv, line 4")


def test_rare_multiword_label_is_accepted(tmp_path):
    content = "text, label\nA, true\nB, false\nC, not enough info\n"
    assert read_text(tmp_path, "a.csv", content)[2]["label"] == "not enough info"


@pytest.mark.parametrize(
    "content",
    [
        "Input,Input,Annotation,Annotation\n" + HEADER + COMPLETE_ROWS,
        HEADER + COMPLETE_ROWS.replace("2,", "\ufeff" + HEADER + "2,"),
        HEADER + COMPLETE_ROWS.replace("2,", HEADER.upper() + "2,"),
    ],
)
def test_extra_header_rows_are_not_data(tmp_path, content):
    expected = read_text(tmp_path, "clean.csv", HEADER + COMPLETE_ROWS)
    assert read_text(tmp_path, "a.csv", content) == expected


def test_spreadsheet_error_code_is_rejected_only_in_used_columns(tmp_path):
    assert len(read_text(tmp_path, "a.csv", "text,label,note\nLate,x,#N/A\n")) == 1
    with pytest.raises(InputError, match="line 2: 'label' contains the spreadsheet error #N/A"):
        read_text(tmp_path, "a.csv", "text,label\nLate,#N/A\n")


def test_undecodable_byte_is_reported_with_its_line(tmp_path):
    (tmp_path / "a.csv").write_bytes("text\nLate\nCafé\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 3: not UTF-8"):
        Reader().read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,text\n1,\n2,Late\n"),
        ("a.csv", "id,text\n1,#NAME?\n2,Late\n"),
        ("a.csv", 'text\n""\nLate\n'),
        ("a.jsonl", '{"text": null}\n{"text": "Late"}'),
        ("a.jsonl", '{"id": 1}\n{"text": "Late"}'),
    ],
)
def test_empty_text_is_kept_on_request(tmp_path, name, content):
    reader = Reader(ColumnMapping(), with_labels=False, keep_empty_text=True)
    expected = [{"id": "1", "text": ""}, {"id": "2", "text": "Late"}]
    assert read_text(tmp_path, name, content, reader) == expected


def test_empty_field_of_a_pair_is_reported(tmp_path):
    reader = Reader()
    read_text(tmp_path, "a.csv", "premise,hypothesis\nA,B\n,C\n", reader)
    (notice,) = reader.notices
    assert "empty text field" in notice and notice.endswith("a.csv, line 3")


def test_repeated_ids_are_counted(tmp_path):
    reader = Reader()
    read_text(tmp_path, "a.csv", "id,text\n7,A\n7,B\n,C\n3,D\n5,E\n", reader)
    assert reader.notices == ["2 rows repeat an earlier row's id, such as '3'"]
