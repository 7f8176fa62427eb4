"""Normalized forms of texts and labels, for comparing them."""

import functools
import re
import unicodedata

_ZERO_WIDTH = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0+")


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`, without whitespace or punctuation."""
    return re.findall(r"\w+", text.casefold())


def normalize_text(text: str) -> str:
    """Return the words of `split_words`, joined by single spaces."""
    return " ".join(split_words(text))


@functools.lru_cache(maxsize=1024)
def normalize_label(label: str) -> str:
    """Return a key that is equal for spelling variants of `label`.

    Punctuation other than a final period is significant, as in `A` and `A+`.
    """
    visible = _ZERO_WIDTH.sub("", unicodedata.normalize("NFKC", label))
    key = " ".join(visible.casefold().split()).removesuffix(".")
    # pandas writes an integer column as floats if it has a missing value.
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(key)) else key
