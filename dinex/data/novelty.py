"""Measure how much of an explanation is absent from its row, by comparing word stems."""

from collections.abc import Iterable

from dinex.data.normalization import split_words
from dinex.data.schema import Row

_STEM_LENGTH = 4
# English function words, and the words with which an explanation refers to its task.
_STOP_WORDS = frozenset(
    """a about also am an and answer any are as at be because been being both but by called can
    cannot claim correct could did do does doesn don due during each either entail entails false for
    from had has have he her him his how hypothesis i if implies imply in incorrect indeed indicates
    into is isn it its may me mean means might must my no not of on one option or other our premise
    s same sentence she should since so some statement such t than that the their them then there
    therefore these they this those to true very was we were what when where which while who why
    will with would you your""".split()
)
_MIN_NOVEL_FRACTION = 0.25
# A generator that sees all choices often joins the question and one of them, and rewords them.
_MIN_NOVEL_FRACTION_WITH_CHOICES = 0.55


def extract_stems(texts: Iterable[str]) -> set[str]:
    """Return the prefixes of the content words in `texts`, which approximate their stems."""
    words = (word for text in texts for word in split_words(text) if word not in _STOP_WORDS)
    return {word[:_STEM_LENGTH].removesuffix("s") or word for word in words}


def is_restatement(explanation: str, row: Row, label: str, *, is_retry: bool = True) -> bool:
    """Return whether `explanation` only repeats or negates one text of `row`, with `label`.

    That holds if too few of its stems are new. A choice task needs more of them, unless the
    explanation `is_retry`: written for `label` alone. Each field is compared separately, since a
    reason can consist of one word from each of two fields, as in "A man is not a child".
    """
    is_strict = bool(row.choices) and not is_retry
    min_novel_fraction = _MIN_NOVEL_FRACTION_WITH_CHOICES if is_strict else _MIN_NOVEL_FRACTION
    stems = extract_stems([explanation])
    for text in row.fields.values():
        novel_stems = stems - extract_stems([text, label])
        if len(novel_stems) < min_novel_fraction * len(stems):
            return True
    context_stems = extract_stems(row.fields.values())
    return not stems or stems == context_stems
