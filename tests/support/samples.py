"""Model-written sample rows for each task type, with widely varying lengths."""

import json
from pathlib import Path

from dinex.data.corpus import Corpus, CorpusEntry
from dinex.data.schema import Row, Task

FIXTURES = Path(__file__).parents[1] / "fixtures"
NLI = Task(("premise", "hypothesis"), ("contradiction", "entailment", "neutral"))
_FACT_TEMPLATE = "Parcel {} was late because heavy snow closed the mountain road."
QA = Task(("question",))


def create_nli_row(premise, hypothesis, label, explanation):
    return Row(
        premise[:8].strip(),
        {"premise": premise, "hypothesis": hypothesis},
        (),
        label,
        (explanation,),
    )


def create_qa_row(request, choices, explanation):
    return Row(request[:8].strip(), {"question": request}, choices, choices[0], (explanation,))


NLI_ROWS = [
    create_nli_row("A dog runs.", "An animal moves.", "entailment", "A dog is an animal."),
    create_nli_row(
        "Two women in heavy coats wait at a bus stop while snow piles up on the bench beside them.",
        "The women are sunbathing on a beach.",
        "contradiction",
        "Nobody can wait in the snow at a bus stop and lie on a beach at the same time.",
    ),
    create_nli_row(
        "A boy reads.", "A boy reads a comic for school.", "neutral", "Not all books are comics."
    ),
    create_nli_row("The chef slices onions.", "Someone cooks.", "entailment", "Chefs cook."),
    create_nli_row(
        "A man sleeps on a train.", "He is driving.", "contradiction", "Sleepers cannot drive."
    ),
]
QA_ROWS = [
    create_qa_row("What melts ice?", ("heat", "darkness"), "Ice melts when it warms."),
    create_qa_row(
        "Where would a sailor who has been at sea for many months most want to tie up?",
        ("a sheltered harbour", "a desert", "the top of a mountain", "a library"),
        "Ships moor in harbours, which shelter them from storms.",
    ),
    create_qa_row("Which animal flies?", ("bat", "cow", "trout"), "Bats have wings."),
    create_qa_row("What do bees make?", ("honey", "milk", "silk"), "Bees turn nectar into honey."),
    create_qa_row("Which is a metal?", ("iron", "wood"), "Iron conducts and can be forged."),
]


def create_fact_rows(count):
    """Return `count` canonical records, each with a unique explanation."""
    return [
        {
            "id": f"r{index}",
            "text": f"Case {index}",
            "label": "ab"[index % 2],
            "explanation": _FACT_TEMPLATE.format(index),
        }
        for index in range(count)
    ]


def create_corpus(texts, seed=0):
    rows = (Row(str(index), {}, (), None, (text,)) for index, text in enumerate(texts))
    return Corpus(map(CorpusEntry, rows), seed)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
