"""Rule-based filters that a rewrite must pass to become training data."""

import re
from collections import Counter
from collections.abc import Sequence

from dinex.augmentation.rewriter import RejectionReason
from dinex.data.normalization import split_words
from dinex.data.schema import Completion
from dinex.engines.completions import has_markup

MAX_LENGTH_RATIO = 1.8

_PREAMBLE = re.compile(
    r"(?:(?:sure|certainly|of course)[,.!]\s*)?"
    r"(?:here(?:'s| is)[^:\n]{0,80}|(?:the )?"
    r"(?:paraphrased?|rewrite|rewritten|translation|english|french)"
    r"(?: sentence| text| version| translation)?(?: is)?):\s*",
    re.IGNORECASE,
)
_QUOTED = re.compile(r'["“«]\s*([^"“”«»]*?)\s*["”»]')
_FRENCH_WORDS = frozenset(
    "le la les un une des du est sont et pas ne que qui dans avec pour sur il elle ce cette au aux"
    " peut être ils nous vous de".split()
)
_IDENTIFIER = re.compile(r"\w+(?:[.,:/@-]\w+)*")
_URL = re.compile(r"(?:https?://|www\.)\S*\w")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()


def strip_preamble(text: str, original: str) -> str:
    """Remove a preamble and enclosing quotes from `text`, unless `original` has them too."""
    text = text.strip()
    if (preamble := _PREAMBLE.match(text)) and not _PREAMBLE.match(original):
        text = text[preamble.end() :]
    if (quoted := _QUOTED.fullmatch(text)) and not _QUOTED.fullmatch(original):
        text = quoted[1]
    return text


def get_rejection_reason(original: str, rewrite: Completion) -> RejectionReason | None:
    """Return the first rule that `rewrite` of `original` violates, or None if it passes all."""
    original_words, rewrite_words = split_words(original), split_words(rewrite.text)
    length_ratio = len(rewrite_words) / max(len(original_words), 1)
    french_words = _FRENCH_WORDS.intersection(rewrite_words).difference(original_words)
    is_looping = _count_max_trigram_repeats(rewrite_words) > max(
        2, _count_max_trigram_repeats(original_words)
    )
    has_changed_terms = _extract_exact_terms(original) != _extract_exact_terms(rewrite.text)
    violations = {
        RejectionReason.EMPTY: not rewrite_words and not rewrite.truncated,
        RejectionReason.TRUNCATED: rewrite.truncated,
        RejectionReason.MARKUP: has_markup(rewrite.text, original),
        RejectionReason.UNCHANGED: rewrite_words == original_words,
        RejectionReason.LOOPING: is_looping,
        RejectionReason.STILL_FRENCH: len(french_words) >= 2,
        RejectionReason.LENGTH: not 1 / MAX_LENGTH_RATIO <= length_ratio <= MAX_LENGTH_RATIO,
        RejectionReason.NUMBER_OR_IDENTIFIER: has_changed_terms,
    }
    return next((reason for reason, is_violated in violations.items() if is_violated), None)


def _count_max_trigram_repeats(words: Sequence[str]) -> int:
    trigram_counts = Counter(zip(words, words[1:], words[2:], strict=False))
    return max(trigram_counts.values(), default=0)


def _extract_exact_terms(text: str) -> set[str]:
    """Return the numbers, URLs, and identifiers such as `B12` in `text`, which have no synonym."""
    terms = set(_URL.findall(text))
    for term in _IDENTIFIER.findall(text.casefold()):
        if term in _NUMBER_WORDS:
            terms.add(str(_NUMBER_WORDS.index(term)))
        elif re.search(r"[\d_@]", term):
            terms.add(term.replace(",", ""))
    # "One" is as often a pronoun as a count.
    if not re.search(r"\b1\b", text):
        terms.discard("1")
    return terms
