"""The row type that every stage processes, explanation types, and the task definition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dinex.data.normalization import normalize_label
from dinex.errors import InputError


@dataclass(frozen=True, slots=True)
class Row:
    """One example, with its input texts by name in `fields`.

    `choices` is empty except in a choice task, where `label` is the text of the correct choice.
    `explanations` are the gold references.
    """

    id: str
    fields: dict[str, str]
    choices: tuple[str, ...] = ()
    label: str | None = None
    explanations: tuple[str, ...] = ()

    @property
    def context(self) -> tuple[str, ...]:
        """The texts that a model may read at prediction time."""
        return (*self.fields.values(), *self.choices)

    @property
    def explanation(self) -> str:
        """The first gold explanation, which training uses, or an empty string."""
        return self.explanations[0] if self.explanations else ""

    def strip_annotations(self) -> Row:
        """Return a copy without the id, the label and the explanations."""
        return Row("", self.fields, self.choices)

    def strip_context(self) -> Row:
        """Return a copy with empty fields. It keeps the choices, which a prediction needs."""
        empty_fields = dict.fromkeys(self.fields, "")
        return Row(self.id, empty_fields, self.choices, self.label, self.explanations)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Row:
        """Deserialize a row from the JSON object of its dataclass fields."""
        choices, explanations = tuple(values["choices"]), tuple(values["explanations"])
        return cls(values["id"], values["fields"], choices, values["label"], explanations)

    def to_canonical(self) -> dict[str, Any]:
        """Return the flat record that data files use, without the keys of empty values."""
        record: dict[str, Any] = {"id": self.id, **self.fields}
        if self.choices:
            record["choices"] = list(self.choices)
        if self.label is not None:
            record["label"] = self.label
        if self.explanations:
            has_several = len(self.explanations) > 1
            record["explanation"] = list(self.explanations) if has_several else self.explanation
        return record

    @classmethod
    def from_canonical(cls, record: dict[str, Any]) -> Row:
        """Invert `to_canonical`, without validation. User input must go through `Reader`."""
        fields = dict(record)
        row_id, label = fields.pop("id"), fields.pop("label", None)
        choices, explanation = fields.pop("choices", ()), fields.pop("explanation", ())
        explanations = (explanation,) if isinstance(explanation, str) else tuple(explanation)
        return cls(row_id, fields, tuple(choices), label, explanations)


@dataclass(frozen=True, slots=True)
class Completion:
    """Generated text. `truncated` is set if generation stopped at the token limit."""

    text: str
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class ExplanationSet:
    """The explanations that a predictor receives with a row."""

    explanations: tuple[Completion, ...] = ()
    """Zero, one, or one per label in the task's order."""
    prompt_truncated: bool = False

    @classmethod
    def from_gold_row(cls, row: Row) -> ExplanationSet:
        """Return a set that contains only the gold explanation of `row`."""
        # All labels share one explanation, since a per-label position would leak the gold label.
        return cls((Completion(row.explanation),))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ExplanationSet:
        """Deserialize a set from the JSON object of its dataclass fields."""
        explanations = tuple(Completion(**completion) for completion in values["explanations"])
        return cls(explanations, values["prompt_truncated"])

    @property
    def texts(self) -> list[str]:
        return [explanation.text for explanation in self.explanations]


@dataclass(frozen=True)
class Task:
    """The names of a dataset's text fields, and its label set."""

    fields: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """Empty in a choice task, where the candidates differ by row."""

    @classmethod
    def from_rows(cls, rows: Sequence[Row], extra_labels: Sequence[str] = ()) -> Task:
        """Infer the task of `rows`. Raise InputError if a fixed-label task has under two labels.

        `extra_labels` are added, unless the rows have them in some spelling.
        """
        fields = tuple(rows[0].fields)
        if rows[0].choices:
            return cls(fields)
        row_labels = {row.label for row in rows if row.label is not None}
        keys = set(map(normalize_label, row_labels))
        new_labels = (label for label in extra_labels if normalize_label(label) not in keys)
        labels = sorted([*row_labels, *new_labels])
        if len(labels) < 2:
            raise InputError(f"training needs at least two labels; the rows have {labels}")
        return cls(fields, tuple(labels))

    @property
    def has_choices(self) -> bool:
        return not self.labels

    @property
    def labels_name_fields(self) -> bool:
        """Whether each label is the name of a text field, as in ComVE."""
        return set(self.labels) == set(self.fields)

    def get_candidates(self, row: Row) -> tuple[str, ...]:
        """Return the labels that a model can predict for `row`."""
        # A choice that is listed twice is one candidate.
        return self.labels or tuple(dict.fromkeys(row.choices))


def format_labels(labels: Sequence[str], max_count: int = 20) -> str:
    """Return the first `max_count` labels for a message, and the number of the others."""
    text = ", ".join(map(repr, labels[:max_count]))
    return f"{text} and {len(labels) - max_count:,} more" if len(labels) > max_count else text


def require_explanations(rows: Sequence[Row]) -> None:
    """Raise InputError if any of `rows` has no explanation."""
    for row in rows:
        if not row.explanation:
            raise InputError(
                f"the row with id {row.id} has no explanation for the model to read", "explanation"
            )
