"""Split an explanation into sentences."""

import re

_ABBREVIATIONS = "Mr Mrs Ms Dr St Prof etc vs approx".split()
_NOT_ABBREVIATED = "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS)
_SENTENCE_BOUNDARY = re.compile(
    # Crowd workers often start a sentence in lower case, or with no space before it.
    rf"((?<=[^\W\d_]{{2}}[.!?]){_NOT_ABBREVIATED}(?:\s+(?=\w)|(?=[A-Z][a-z]))"
    r"|(?:(?<=\w\s\d[.!?])|(?<=\d\d[.!?])|(?<=[\")][.!?])|(?<=[.!?][\")]))\s+(?=[A-Z])"
    r"|\n\s*)"
)


def split_sentences(text: str) -> tuple[list[str], list[str]]:
    """Return the sentences of `text`, and the separators between them."""
    parts = _SENTENCE_BOUNDARY.split(text)
    return [part.strip() for part in parts[::2]], [separator or " " for separator in parts[1::2]]


def join_sentences(sentences: list[str], separators: list[str]) -> str:
    """Invert `split_sentences`. `separators` has one item fewer than `sentences`."""
    pairs = zip(sentences, [*separators, ""], strict=True)
    return "".join(sentence + separator for sentence, separator in pairs).strip()
