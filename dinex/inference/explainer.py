"""The interface of a model's generators."""

from collections.abc import Sequence
from typing import Protocol

from dinex.data.schema import Completion, ExplanationSet, Row


class Explainer(Protocol):
    """Generates explanations greedily, so that a row always gets the same ones."""

    attempt_count: int
    """How many different explanations it can generate for a row and its label."""

    def __call__(self, rows: Sequence[Row]) -> list[ExplanationSet]:
        """Return the explanations that the predictor reads, which are attempt 1."""

    def explain_labels(self, items: Sequence[tuple[Row, str]], attempt: int) -> list[Completion]:
        """Return an explanation of each (row, label), for an `attempt` from 2."""
