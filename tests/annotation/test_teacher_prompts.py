"""Parsing a teacher's answer, and its `labels` key."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dinex.annotation.config import TeacherConfig
from dinex.annotation.prompts import TeacherPrompts
from dinex.data.schema import Row, Task
from dinex.errors import InputError

ROW = Row("1", {"text": "An essay."})
GRADES = TeacherPrompts({"A": "good", "A+": "", "not graded": ""})


@pytest.mark.parametrize(
    ("text", "reason", "label"),
    [
        ("It is clear.\nAnswer: A", "It is clear.", "A"),
        ("It is clear.\nAnswer: a+.", "It is clear.", "A+"),
        ("It is\nclear.\n\n**Answer:** A (good)", "It is clear.", "A"),
        ('It is blank. ANSWER: "Not graded"', "It is blank.", "not graded"),
        ("Answer: A\nIt is clear.", "It is clear.", "A"),
        ("Its answer: B is wrong.\nAnswer: A", "Its answer: B is wrong.", "A"),
        ("It is clear.\nAnswer: A!", "It is clear.", None),
        ("It is clear.\nAnswer: graded", "It is clear.", None),
        ("It is clear.\nAnswer:", "It is clear.", None),
        ("It deserves an A.", "It deserves an A.", None),
    ],
)
def test_answer_names_exactly_one_label_or_none(text, reason, label):
    assert GRADES.parse_answer(ROW, text) == (reason, label)


@given(
    st.lists(st.text("ab 1.;(", min_size=1).map(str.strip).filter(bool), min_size=2, unique=True)
)
def test_a_copied_choice_is_never_read_as_another(choices):
    row = Row("1", {"question": "Which?"}, tuple(choices))
    for choice in choices:
        assert TeacherPrompts({}).parse_answer(row, f"So.\nAnswer: {choice}") == ("So.", choice)


def test_labels_from_yaml_become_text_and_match_the_data_in_any_case():
    config = TeacherConfig(labels={True: "It holds", 0: None, "Other": "The rest"})
    descriptions = config.get_descriptions(Task(("text",), ("0", "other", "true", "unlisted")))
    assert descriptions == {"0": "", "other": "The rest", "true": "It holds", "unlisted": ""}
    with pytest.raises(InputError, match="distinct"):
        TeacherConfig(labels=["spam", "Spam"])
