"""Pairwise comparison of explanations: judge prompts, verdicts and rater agreement."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from dinex.data.normalization import normalize_text
from dinex.data.schema import Row
from dinex.evaluation.intervals import compute_wilson_interval
from dinex.evaluation.verdict_parsing import Verdict, parse_verdict
from dinex.hashing import compute_hash

VERDICTS: tuple[Verdict, ...] = ("win", "tie", "lose")
JUDGE_COMPLETION_TOKENS = 12
MAX_CHARACTERS = 2000


@dataclass(frozen=True)
class PairwiseComparison:
    """Two explanations of `row`. The verdict `win` means that `candidate` is better."""

    row: Row
    candidate: str
    baseline: str

    @property
    def id(self) -> str:
        """Independent of the order, and prefixed so that no spreadsheet parses it as a number."""
        return (
            "item-" + compute_hash(self.row.context, sorted([self.candidate, self.baseline]))[:12]
        )

    @property
    def is_identical(self) -> bool:
        return normalize_text(self.candidate) == normalize_text(self.baseline)

    def create_prompts(self) -> list[str]:
        """Return a prompt for each order, to cancel position bias. Identical texts need none."""
        if self.is_identical:
            return []
        orders = ((self.candidate, self.baseline), (self.baseline, self.candidate))
        return [
            f"{format_row(self.row)}\nCorrect answer: {self.row.label}\n"
            f"Explanation 1: {flatten_text(first)}\nExplanation 2: {flatten_text(second)}\n"
            "Which explanation supports the correct answer better? Reply with 1, 2 or tie."
            for first, second in orders
        ]


def format_row(row: Row) -> str:
    """Return the fields and choices of `row` for a prompt, one per line."""
    lines = [f"{name.capitalize()}: {flatten_text(text)}" for name, text in row.fields.items()]
    if row.choices:
        lines.append(f"Choices: {flatten_text('; '.join(row.choices))}")
    return "\n".join(lines)


def invert_verdict(verdict: Verdict) -> Verdict:
    """Return the equivalent verdict on the other explanation."""
    return VERDICTS[2 - VERDICTS.index(verdict)]


def collect_verdicts(
    comparisons: Sequence[PairwiseComparison], completions: Mapping[str, str]
) -> tuple[list[Verdict | None], dict[str, Any]]:
    """Return each comparison's verdict and a summary. `completions` is keyed by prompt.

    A verdict is a tie if the two orders disagree, and None if either completion is unparsable.
    """
    verdicts: list[Verdict | None] = []
    is_consistent = []
    for comparison in comparisons:
        if comparison.is_identical:
            verdicts.append("tie")
            continue
        forward, reverse = (
            parse_verdict(completions[prompt]) for prompt in comparison.create_prompts()
        )
        if forward and reverse:
            is_consistent.append(forward == invert_verdict(reverse))
            verdicts.append(forward if is_consistent[-1] else "tie")
        else:
            verdicts.append(None)
    counts = Counter(verdicts)
    decided_count = counts["win"] + counts["lose"]
    return verdicts, {
        "labelled_by": "model",
        "rows": len(comparisons),
        **{verdict: counts[verdict] for verdict in VERDICTS},
        "unreadable": counts[None],
        "same_text": sum(comparison.is_identical for comparison in comparisons),
        "self_agreement": fmean(is_consistent) if is_consistent else None,
        "wins_of_decided_interval": compute_wilson_interval(counts["win"], decided_count)
        if decided_count
        else None,
    }


def compute_agreement(pairs: Sequence[tuple[Verdict, Verdict]]) -> dict[str, Any]:
    """Return two raters' agreement and Cohen's kappa, which is None if chance agreement is 1."""
    first_counts, second_counts = (Counter(ratings) for ratings in zip(*pairs, strict=True))
    observed = fmean(first == second for first, second in pairs)
    expected = (
        sum(first_counts[verdict] * second_counts[verdict] for verdict in VERDICTS)
        / len(pairs) ** 2
    )
    kappa = (observed - expected) / (1 - expected) if expected < 1 else None
    return {"rows": len(pairs), "agreement": observed, "kappa": kappa}


def flatten_text(text: str) -> str:
    """Return `text` as one truncated line, so it cannot imitate or overflow the prompt."""
    line = " ".join(text.split())
    if len(line) > MAX_CHARACTERS:
        return f"{line[:MAX_CHARACTERS]} …"
    return line
