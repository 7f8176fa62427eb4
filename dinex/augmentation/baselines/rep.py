"""REP (Zhang, Zhao and LeCun, 2015): replace words with their synonyms in WordNet."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from dinex.augmentation.baselines.word_spans import (
    Span,
    find_replaceable_words,
    get_edit_count,
    replace_words,
)
from dinex.augmentation.baselines.wordnet import WordNet
from dinex.augmentation.rewriter import Attempt, Candidate, RewriteConfig

# WordNet lists only unrelated senses of these: "a" as angstrom, "can" as a tin, "in" as indium.
_FUNCTION_WORDS = frozenset(
    "a about all am an and any are as at be been being but by can could did do does down had has "
    "have he her here his i if in is it its may me might more most must no not of off on one or "
    "out over same she should so some than that the their then there they this to up us was we "
    "were what when while who why will with would you".split()
)


@dataclass(frozen=True)
class RepConfig(RewriteConfig):
    """REP's configuration."""

    wordnet: str | None = None
    """The directory of WordNet's database files. None searches the default locations."""


def generate_rep_candidates(wordnet: WordNet, attempts: Sequence[Attempt]) -> list[Candidate]:
    """Return one candidate for each of `attempts`, with synonyms from `wordnet`."""
    return [
        Candidate(_replace_with_synonyms(attempt.text, wordnet, Random(attempt.seed)))
        for attempt in attempts
    ]


def _replace_with_synonyms(text: str, wordnet: WordNet, random_generator: Random) -> str:
    synonyms_by_span: dict[Span, list[str]] = {}
    for start, end in find_replaceable_words(text):
        word = text[start:end].lower()
        if word not in _FUNCTION_WORDS and (synonyms := wordnet.get_synonyms(word)):
            synonyms_by_span[start, end] = synonyms
    edit_count = min(get_edit_count(len(text.split())), len(synonyms_by_span))
    spans = random_generator.sample(list(synonyms_by_span), edit_count)
    replacements = {span: random_generator.choice(synonyms_by_span[span]) for span in spans}
    return replace_words(text, replacements)
