"""Model-written demonstrations, for prompts that must not depend on a user's explanations."""

from typing import NamedTuple

from dinex.models.config import FewShotPrompt


class BuiltinExample(NamedTuple):
    """`fields` is the text of a row, with each field's name."""

    fields: str
    options: tuple[str, ...]
    answer: str
    reason: str


CHOICE_EXAMPLES = (
    BuiltinExample(
        "Question: The pond froze overnight. What is the cause?",
        ("The temperature fell below zero.", "It rained all evening."),
        "The temperature fell below zero.",
        "Water turns into ice when it cools below its freezing point.",
    ),
    BuiltinExample(
        "Question: Which would a hiker use to find north?",
        ("a whistle", "a compass", "a thermometer"),
        "a compass",
        "A compass needle is a magnet, so it lines up with the Earth's magnetic field.",
    ),
    BuiltinExample(
        "Question: Ana left the bread out for two weeks. What is the effect?",
        ("It rose higher.", "It became mouldy."),
        "It became mouldy.",
        "Mould spores in the air grow on moist food at room temperature.",
    ),
    BuiltinExample(
        "Question: Where would you borrow a novel?",
        ("bank", "bookshop", "library", "printer"),
        "library",
        "Libraries keep collections of books and lend them to the public for free.",
    ),
    BuiltinExample(
        "Question: A metal spoon in soup gets hot because",
        ("it is shiny", "it is heavy", "it melts", "it is a conductor"),
        "it is a conductor",
        "Heat travels quickly through metals, from the hot end to the cold end.",
    ),
    BuiltinExample(
        "Question: He could not fall asleep. What is the cause?",
        ("He drank coffee after dinner.", "He closed the curtains."),
        "He drank coffee after dinner.",
        "Coffee contains caffeine, a stimulant that keeps the brain alert for hours.",
    ),
    BuiltinExample(
        "Question: Why do some birds fly south in autumn?",
        ("to find food", "to lose weight", "to avoid the sun"),
        "to find food",
        "Insects and seeds become scarce in cold winters but stay plentiful in warm regions.",
    ),
    BuiltinExample(
        "Question: The shop halved its prices. What is the effect?",
        ("Its shelves stayed full.", "More customers came."),
        "More customers came.",
        "People want to save money, so demand rises when goods become cheaper.",
    ),
)
FIXED_LABEL_EXAMPLES = (
    BuiltinExample(
        "Text: The striker scored twice in extra time.",
        ("business", "politics", "science", "sport"),
        "sport",
        "A striker and extra time belong to a football match, which is a sporting event.",
    ),
    BuiltinExample(
        "Text: Mozart wrote songs for the radio.",
        ("false", "true"),
        "false",
        "Mozart died in 1791, long before the radio was invented.",
    ),
    BuiltinExample(
        "Text: Could I take next Friday off?",
        ("expenses", "hiring", "leave", "payroll"),
        "leave",
        "The employee asks for a day away from work, which is a request for leave.",
    ),
    BuiltinExample(
        "Premise: A girl is swimming in a lake.\nHypothesis: A child is wet.",
        ("contradiction", "entailment", "neutral"),
        "entailment",
        "A girl is a child, and anyone who swims is covered in water.",
    ),
    BuiltinExample(
        "Text: We waited an hour, and the soup arrived cold.",
        ("negative (an unhappy guest)", "positive (a happy guest)"),
        "negative",
        "Slow service and cold food are complaints, so the guest is unhappy.",
    ),
    BuiltinExample(
        "Text: Water drips from under the sink.",
        ("electrics", "heating", "plumbing"),
        "plumbing",
        "The tenant reports a leak, and leaking pipes are a plumbing problem.",
    ),
)


def create_justification_prompt(*, has_choices: bool) -> FewShotPrompt:
    """Return the prompt that asks for the reason for a given answer."""
    if has_choices:
        return FewShotPrompt(
            "Write one true sentence with the general fact that connects the question to its "
            "answer. Do not repeat them",
            tuple(
                (f"{example.fields}\nAnswer: {example.answer}\nWhy?", example.reason)
                for example in CHOICE_EXAMPLES
            ),
        )
    return FewShotPrompt(
        "Write one true sentence that connects this text to its label. Do not guess",
        tuple(
            (f"{example.fields}\nLabel: {example.answer}", example.reason)
            for example in FIXED_LABEL_EXAMPLES
        ),
    )
