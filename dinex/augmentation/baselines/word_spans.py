"""Find and replace words of a text, preserving its spacing, punctuation and case."""

import re
from collections.abc import Mapping

from dinex.augmentation.rewriter import EDIT_FRACTION

Span = tuple[int, int]

# Excludes the parts of "doesn't", "well-known" or "B12", which no other word can replace.
_PLAIN_WORD = re.compile(r"(?<![\w'’-])[^\W\d_]+(?![\w'’-])")  # noqa: RUF001
_LEADING_PUNCTUATION, _TRAILING_PUNCTUATION = "(\"'\u201c\u2018", ".,;:!?)\"'\u201d\u2019"
# Inside a token these mark an abbreviation, an address, a path or code, or a combining accent.
_CONNECTOR_CHARACTER = re.compile(r"[.@/\\:&+=#$%<>\[\]{}`~|\u0300-\u036f]")
_ABBREVIATIONS = frozenset(
    "al approx apr assn aug ave blvd capt co col corp dec dept dr ed eq est etc feb fig ft gen gov "
    "inc jan jr lt ltd max min mr mrs ms mt nov oct pp prof rd ref rev sec sen sep sept sgt sr st "
    "tel vol vs".split()
)


def get_edit_count(token_count: int) -> int:
    """Return how many words to edit in a text of `token_count` tokens: at least one."""
    return max(1, round(EDIT_FRACTION * token_count))


def find_plain_words(text: str) -> list[Span]:
    """Return the spans of the alphabetic words in `text` that are not part of a compound."""
    return [match.span() for match in _PLAIN_WORD.finditer(text)]


def find_replaceable_words(text: str) -> list[Span]:
    """Return the spans of the plain words in `text`, except abbreviations and addresses."""
    spans = []
    is_uppercase = text.isupper()
    for token in re.finditer(r"\S+", text):
        unquoted = token[0].lstrip(_LEADING_PUNCTUATION)
        stripped_token = unquoted.rstrip(_TRAILING_PUNCTUATION)
        is_abbreviation = stripped_token.casefold() in _ABBREVIATIONS and unquoted.startswith(
            f"{stripped_token}."
        )
        if is_abbreviation or _CONNECTOR_CHARACTER.search(stripped_token):
            continue
        for match in _PLAIN_WORD.finditer(text, token.start(), token.end()):
            word = match[0]
            # An acronym, its plural, an initial, or a unit such as "m".
            stem = word.removesuffix("s")
            is_acronym = len(stem) > 1 and stem.isupper()
            is_symbol = len(word) == 1 and word.isascii() and word not in "aAI"
            if not is_symbol and (is_uppercase or not is_acronym):
                spans.append(match.span())
    return spans


def replace_words(text: str, replacements: Mapping[Span, str]) -> str:
    """Replace each span of `text` by its word in `replacements`, in the case of the original."""
    parts, position = [], 0
    for (start, end), word in sorted(replacements.items()):
        original = text[start:end]
        if original[0].isupper() and original != "I":
            word = (
                word.upper()
                if len(original) > 1 and original.isupper()
                else word[:1].upper() + word[1:]
            )
        parts += [text[position:start], word]
        position = end
    return "".join(parts) + text[position:]
