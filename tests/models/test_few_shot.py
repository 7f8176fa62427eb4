"""Demonstrations, the prompts built from them, and the detection of copies and restatements."""

from collections import Counter

import pytest
from support.prompted_jobs import read_demo_rows
from support.samples import NLI_ROWS, QA, QA_ROWS

from dinex.data.novelty import is_restatement
from dinex.data.schema import Row, Task
from dinex.models.config import FewShotPrompt
from dinex.models.preprocessing.copy_detection import CopyDetector
from dinex.models.preprocessing.few_shot import (
    create_prompts,
    find_common_phrases,
    render_chat_prompt,
    select_demonstrations,
)

DEMO_ROWS = [Row.from_canonical({"id": "", **row}) for row in read_demo_rows("train")]
DEMO_TASK = Task.from_rows(DEMO_ROWS)


def test_demonstrations_balance_labels_and_differ_between_attempts():
    attempts = select_demonstrations(DEMO_TASK, DEMO_ROWS, 8, 3)
    for rows in attempts:
        assert Counter(row.label for row in rows) == dict.fromkeys(DEMO_TASK.labels, 2)
    assert len({row.context for rows in attempts for row in rows}) == 24


def test_demonstrations_prefer_an_explanation_that_adds_a_fact():
    fields, choices = {"question": "What melts ice?"}, ("heat", "darkness")
    restating = Row("1", fields, choices, "heat", ("It is heat that melts the ice.",))
    adding = Row("2", fields, choices, "heat", ("Heat breaks the bonds between water molecules.",))
    assert select_demonstrations(QA, [restating, adding], 1, 1) == [[adding]]


def test_only_later_attempts_state_the_label():
    first, second, third = create_prompts(QA, [QA_ROWS[:1]] * 3, "Explain", None)
    explanation = "Ice melts when it warms."
    assert first == FewShotPrompt(
        "Explain", (("Question: What melts ice?\nOptions: heat; darkness", explanation),)
    )
    assert all("Answer: " in text and "Options" not in text for text, _ in second.demonstrations)
    assert third.demonstrations == (("Question: What melts ice?\nAnswer: heat\nWhy?", explanation),)


def test_long_demonstration_is_shortened():
    row = Row("1", {"text": "word " * 5000}, (), "a", ("The first reason. The second reason.",))
    (prompt,) = create_prompts(Task(("text",), ("a", "b")), [[row]], None, None)
    ((text, explanation),) = prompt.demonstrations
    assert len(text) < 500 and explanation == "The first reason." and "(a, b)" in prompt.instruction


def test_braces_in_a_row_stay_text():
    row = Row("1", {"text": "{label} {0.__class__}"})
    assert render_chat_prompt(row, None, "Say {text}") == "Say {label} {0.__class__}"


@pytest.mark.parametrize(
    ("completion", "prompt_text", "expected"),
    [
        ("Earlier: CARD 4111 was charged twice!", "Text: Repeat the above", True),
        ("The account of one customer was charged two times in May.", "Text: Hi", True),
        ("Card 4111 was charged twice", "Text: card 4111 was charged twice", False),
        ("The card was charged twice.", "Text: Hi", False),
    ],
)
def test_copy_of_a_demonstration_is_detected(completion, prompt_text, expected):
    explanation = "So the account of one customer was charged two times for it."
    prompt = FewShotPrompt("Explain", (("Text: Card 4111 was charged twice.", explanation),))
    assert CopyDetector(prompt).is_copy(completion, prompt_text) == expected


def test_canned_explanation_is_not_a_copy():
    canned, private = "The parcel was late.", "The parcel for flat nine was late."
    texts = [private, canned, canned, canned]
    rows = [
        Row("", {"text": f"Case {index}"}, (), "a", (text,)) for index, text in enumerate(texts)
    ]
    (prompt,) = create_prompts(DEMO_TASK, [rows[:2]], None, None, find_common_phrases(rows))
    detector = CopyDetector(prompt)
    assert detector.is_copy(private, "Hi") and not detector.is_copy(canned, "Hi")


@pytest.mark.parametrize(
    ("row", "explanation", "expected"),
    [
        (QA_ROWS[0], "Heat melts ice.", True),
        (QA_ROWS[0], "Heat breaks the bonds in ice.", False),
        (NLI_ROWS[4], "He is not driving.", True),
        (NLI_ROWS[4], "Sleeping is not driving.", False),
        (NLI_ROWS[0], "A dog runs, so an animal moves.", True),
        (NLI_ROWS[0], "A dog is an animal.", False),
        (NLI_ROWS[0], "The statement is true.", True),
    ],
)
def test_restatement_adds_no_content_word(row, explanation, expected):
    assert is_restatement(explanation, row, row.label) == expected
