"""Express a row as the premises and hypotheses that an entailment model reads."""

from typing import NamedTuple

from dinex.data.schema import Row, Task

# A field with one of these names is the hypothesis. Otherwise the last field is.
_HYPOTHESIS_FIELDS = ("hypothesis", "claim", "statement")


class TextPair(NamedTuple):
    """A `premise`, and a hypothesis that consists of `context` and a never truncated `choice`."""

    premise: str
    context: str
    choice: str = ""


def has_statement_per_candidate(task: Task) -> bool:
    """Return whether each candidate label has its own hypothesis, or all share one."""
    return task.has_choices or task.labels_name_fields


def create_pairs(task: Task, row: Row, explanation: str | None) -> list[TextPair]:
    """Return one pair for each candidate of `row`, or one pair for a task with fixed labels.

    The premise is `explanation`. If that is None, it is the fields that are not the hypothesis.
    """
    if task.has_choices:
        question = " ".join(row.fields.values())
        return [
            TextPair(explanation or "", question, choice) for choice in task.get_candidates(row)
        ]
    if task.labels_name_fields:
        return [TextPair(explanation or "", row.fields[label]) for label in task.labels]
    hypothesis_name = next(
        (name for name in task.fields if name.casefold() in _HYPOTHESIS_FIELDS), task.fields[-1]
    )
    if explanation is None:
        explanation = " ".join(row.fields[name] for name in task.fields if name != hypothesis_name)
    return [TextPair(explanation, row.fields[hypothesis_name])]


def get_pair_index(task: Task, row: Row, label: str) -> int:
    """Return the index of the pair of `label` in the result of `create_pairs`."""
    return task.get_candidates(row).index(label) if has_statement_per_candidate(task) else 0
