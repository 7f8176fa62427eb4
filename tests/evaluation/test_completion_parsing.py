"""Verdicts and answers in a language model's free text."""

import pytest

from dinex.evaluation.llm_reader import parse_reader_answer
from dinex.evaluation.verdict_parsing import parse_verdict

VERDICTS = {
    "win": [
        "1",
        "1.0",
        "**Explanation 1**",
        "First",
        "Answer: 1",
        "1, because it names the cause.",
        "Both are good, but 1 is better",
        "Neither is perfect. The first one is clearer.",
        "It is not a tie: I prefer 1.",
        "Explanation 1 supports the correct answer better than Explanation 2.",
        "Explanation 2 is worse.",
    ],
    "lose": [
        "2.",
        "The second",
        "Both are equally valid, but 2 is more specific",
        "The better explanation is Explanation 2.",
        "Both are fine; however, 2 is more accurate",
        "Explanation 1 is vague.\n\n2",
        "Explanation 1 is vague, while Explanation 2 is stronger.",
    ],
    "tie": ["Tie.", "Both", "neither", "Both are good.", "1 and 2 are equally good", "It's a tie"],
    None: [
        "",
        "1, 2 or tie",
        "1 or 2",
        "12",
        "Almost a tie, though 2 edges it",
        "Equally good, but",
        "Explanation 1, unfortunately, is wrong",
        "Both are good, but",
        "Both explanations support the correct answer. However,",
        "Explanation 1 is wrong",
        "Explanation 1 is not better",
        "Okay, so first I need to read the",
        "First, let us look at the premise",
        "Is 1 better?",
        "1 is better. No, 2 is better.",
    ],
}


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (completion, verdict)
        for verdict, completions in VERDICTS.items()
        for completion in completions
    ],
)
def test_verdict_is_the_stated_preference_or_unreadable(completion, expected):
    assert parse_verdict(completion) == expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("It is not entailment, it is neutral.", "neutral"),
        ("This isn't a contradiction but an entailment", "entailment"),
        ("Entailment is tempting, but the answer is neutral.", "neutral"),
        ("Neutral, since entailment would need more.", "neutral"),
        ("- entailment\n- neutral\n- contradiction", None),
        ("It could be entailment or neutral", None),
        ("Not neutral.", None),
    ],
)
def test_answer_is_the_asserted_candidate_or_unreadable(completion, expected):
    assert parse_reader_answer(completion, ["entailment", "neutral", "contradiction"]) == expected


@pytest.mark.parametrize("label", ["A", "A+", "-", "not spam", "spam"])
def test_answer_distinguishes_similar_candidates(label):
    assert parse_reader_answer(f"{label}.", ["A", "A+", "+", "-", "spam", "not spam"]) == label
