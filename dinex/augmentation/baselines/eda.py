"""Easy Data Augmentation (Wei and Zou, 2019): insert, delete and swap words at random."""

from collections.abc import Sequence
from random import Random

from dinex.augmentation.baselines.word_spans import get_edit_count
from dinex.augmentation.rewriter import Attempt, Candidate


def generate_eda_candidates(attempts: Sequence[Attempt]) -> list[Candidate]:
    """Return one randomly edited candidate for each of `attempts`."""
    return [Candidate(_edit_text(attempt.text, Random(attempt.seed))) for attempt in attempts]


def _edit_text(text: str, random_generator: Random) -> str:
    words = text.split()
    slots = [[word] for word in words]
    # No word is edited twice, so that one edit cannot undo another.
    positions = random_generator.sample(range(len(words)), get_edit_count(len(words)))
    while positions:
        position = positions.pop()
        operations = ["insert", "delete", "swap"] if positions else ["insert", "delete"]
        operation = random_generator.choice(operations)
        if operation == "swap":
            other_position = positions.pop()
            slots[position], slots[other_position] = slots[other_position], slots[position]
        elif operation == "delete" and len(words) > 1:
            slots[position] = []
        else:
            slots[position].insert(random_generator.randrange(2), random_generator.choice(words))
    return " ".join(word for slot in slots for word in slot)
