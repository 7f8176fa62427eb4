"""Corrupt and Reconstruct (Ng, Cho and Ghassemi, 2020): a masked language model replaces words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from dinex.augmentation.baselines.word_spans import (
    Span,
    find_replaceable_words,
    get_edit_count,
    replace_words,
)
from dinex.augmentation.rewriter import Attempt, Candidate, RewriteConfig

FillMasksFunction = Callable[[Sequence[tuple[str, Sequence[Span]]]], list[list[str]]]


@dataclass(frozen=True)
class CrConfig(RewriteConfig):
    """C&R's configuration. `model` is the masked language model."""

    model: str = "google-bert/bert-base-uncased"


def generate_cr_candidates(
    fill_masks: FillMasksFunction, attempts: Sequence[Attempt]
) -> list[Candidate]:
    """Return one candidate per attempt. `fill_masks` predicts a word for each span of a text."""
    masked_texts = [
        (attempt.text, _sample_mask_spans(attempt.text, Random(attempt.seed)))
        for attempt in attempts
    ]
    return [
        Candidate(replace_words(text, dict(zip(spans, words, strict=True))))
        for (text, spans), words in zip(masked_texts, fill_masks(masked_texts), strict=True)
    ]


def _sample_mask_spans(text: str, random_generator: Random) -> list[Span]:
    spans = find_replaceable_words(text)
    mask_count = min(get_edit_count(len(text.split())), len(spans))
    return sorted(random_generator.sample(spans, mask_count))
