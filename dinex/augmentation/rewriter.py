"""The types and the retry loop that SVG and the three baselines use to rewrite a text."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from dinex.data.normalization import normalize_text
from dinex.engines.base import create_request_seed
from dinex.engines.failures import EMPTY, MARKUP, TRUNCATED

# The fraction of tokens that each baseline changes, as in the paper.
EDIT_FRACTION = 0.3


class RejectionReason(StrEnum):
    """Why a source row or a candidate is rejected."""

    # These values are saved in the store and in reports.
    NO_EXPLANATION = "no_explanation"
    TOO_LONG = "too_long"
    EMPTY = EMPTY
    TRUNCATED = TRUNCATED
    MARKUP = MARKUP
    UNCHANGED = "unchanged"
    LOOPING = "looping"
    STILL_FRENCH = "still_french"
    LENGTH = "length"
    NUMBER_OR_IDENTIFIER = "number_or_identifier"
    MEANING = "meaning"
    DUPLICATE = "duplicate"


@dataclass(frozen=True, slots=True)
class Candidate:
    """One rewrite of a text. `score` is from the meaning check, and `instruction` is the method."""

    text: str
    reason: str | None = None
    """A `RejectionReason` or an engine's `FailureReason`, or None if the candidate is accepted."""
    score: float | None = None
    instruction: str | None = None
    detail: str | None = None
    """The engine's or provider's message about a rejected prompt."""


@dataclass(frozen=True)
class RewriteConfig:
    """How many rewrites a method adds: `per_row` for each source row, up to the cap of `ratio`."""

    ratio: float | None = field(default=0.25, metadata={"ge": 0})
    """The cap on added rows, as a fraction of explained rows: the paper's λ. None disables it."""
    per_row: int = field(default=1, metadata={"ge": 1, "le": 100})
    attempts: int = field(default=1, metadata={"ge": 1, "le": 100})
    """The maximum number of attempts for each requested rewrite."""

    def compute_cap(self, row_count: int) -> int:
        """Return the maximum number of rows to add to `row_count` explained rows."""
        return (
            row_count * self.per_row
            if self.ratio is None
            else compute_row_cap(self.ratio, row_count)
        )

    def compute_max_tried_rows(self, row_count: int) -> int:
        """Return how many of `row_count` explained rows may be rewritten to reach the cap."""
        return row_count


def compute_row_cap(ratio: float, row_count: int) -> int:
    """Return `ratio * row_count`, rounded down."""
    # Rounded first, since 0.29 * 100 is just under 29.
    return int(round(ratio * row_count, 6))


@dataclass(frozen=True, slots=True)
class Attempt:
    """A request for one candidate of `text`."""

    text: str
    index: int
    """Counts the attempts for this text, from 0."""
    text_seed: int

    @property
    def seed(self) -> int:
        return self.text_seed + self.index


CandidateGenerator = Callable[[Sequence[Attempt]], Sequence[Candidate]]


@dataclass(frozen=True)
class Rewriter:
    """Generates `per_row` distinct rewrites of each text, in at most `attempts` rounds."""

    generate_candidates: CandidateGenerator
    per_row: int
    attempts: int
    seed: int

    def __call__(self, texts: Sequence[str]) -> list[list[Candidate]]:
        """Return all candidates of each of `texts`, including the rejected ones."""
        candidates_by_text: dict[str, list[Candidate]] = {text: [] for text in texts}
        seeds = {
            text: create_request_seed(self.seed, "attempt", text) for text in candidates_by_text
        }
        for _ in range(self.attempts):
            pending: list[Attempt] = []
            for text, candidates in candidates_by_text.items():
                accepted_count = sum(candidate.reason is None for candidate in candidates)
                for offset in range(self.per_row - accepted_count):
                    pending.append(Attempt(text, len(candidates) + offset, seeds[text]))
            if not pending:
                break
            for attempt, candidate in zip(pending, self.generate_candidates(pending), strict=True):
                candidates = candidates_by_text[attempt.text]
                reason = candidate.reason or _get_redundancy_reason(
                    candidate.text, attempt.text, candidates
                )
                candidates.append(dataclasses.replace(candidate, reason=reason))
        return [candidates_by_text[text] for text in texts]


def _get_redundancy_reason(
    text: str, original: str, previous_candidates: Sequence[Candidate]
) -> RejectionReason | None:
    normalized_text = normalize_text(text)
    if not normalized_text:
        return RejectionReason.EMPTY
    if normalized_text == normalize_text(original):
        return RejectionReason.UNCHANGED
    if any(
        candidate.reason is None and normalize_text(candidate.text) == normalized_text
        for candidate in previous_candidates
    ):
        return RejectionReason.DUPLICATE
    return None
