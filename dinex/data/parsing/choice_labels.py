"""Resolve the label of a choice task to a choice. An ambiguous label is an error."""

import itertools
import re
import string
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from dinex.data.normalization import normalize_label
from dinex.errors import InputError

LabelAs = Literal["auto", "text", "letter", "index-from-0", "index-from-1"]
LabelInterpretations = dict[str, str]
_KEY = "key"
_BRACKETED = re.compile(r"\(?([A-Z]|[0-9]{1,4})(?:\.0|[.)])?")


def interpret_label(
    label: str, options: Sequence[str], keys: Sequence[str]
) -> LabelInterpretations:
    """Return the choice that `label` denotes under each encoding for which it is valid.

    `keys` are the file's identifiers of `options`, if it has any.
    """
    interpretations = {
        _KEY: dict(zip(keys, options, strict=False)).get(label),
        "text": label if label in options else _match_normalized_text(label, options),
    }
    symbol = match[1] if (match := _BRACKETED.fullmatch(label.upper())) else ""
    interpretations["letter"] = dict(zip(string.ascii_uppercase, options, strict=False)).get(symbol)
    if symbol.isdigit():
        for start_index in (0, 1):
            interpretations[f"index-from-{start_index}"] = dict(
                enumerate(options, start_index)
            ).get(int(symbol))
    return {encoding: choice for encoding, choice in interpretations.items() if choice}


def get_unambiguous_choice(interpretations: LabelInterpretations) -> str | None:
    """Return the choice if one row's `interpretations` determine it, or else None."""
    # The file's keys take precedence, since in OpenBookQA a choice's text can be "A".
    if _KEY in interpretations:
        return interpretations[_KEY]
    choices = set(interpretations.values())
    return (
        choices.pop() if len(choices) == 1 and interpretations.keys() & {"text", "letter"} else None
    )


def infer_label_encoding(rows: Iterable[LabelInterpretations]) -> str | None:
    """Return the encoding that is valid for all `rows`, or None.

    The result is also None if another valid encoding gives any row a different choice.
    """
    encodings: list[str] = list(get_args(LabelAs)[1:])
    conflicts = set[tuple[str, str]]()
    for interpretations in rows:
        # A label with no valid encoding is reported later, with its line number.
        if interpretations and _KEY not in interpretations:
            encodings = [encoding for encoding in encodings if encoding in interpretations]
            for first, second in itertools.combinations(encodings, 2):
                if interpretations[first] != interpretations[second]:
                    conflicts.add((first, second))
    if not encodings or any((encodings[0], encoding) in conflicts for encoding in encodings):
        return None
    return encodings[0]


def describe_invalid_label(
    label: str, options: Sequence[str], interpretations: LabelInterpretations, encoding: str | None
) -> InputError:
    """Return the error for a `label` that matches none of `options`, or is ambiguous.

    `encoding` is the configured or inferred encoding, if there is one.
    """
    if encoding or not interpretations:
        detail = "; give the choice's text, letter or index"
        if encoding:
            detail = f", when read as {encoding}"
        return InputError(f"the label {label!r} is none of the choices {list(options)}{detail}")
    meanings = ", or ".join(
        f"{choice!r} as {encoding}" for encoding, choice in interpretations.items()
    )
    return InputError(
        f"the label {label!r} could mean {meanings}, and the other rows do not resolve it; "
        "say which with --label-as WAY, or data.label_as=WAY in a job"
    )


def _match_normalized_text(label: str, options: Sequence[str]) -> str | None:
    matches = {option for option in options if normalize_label(option) == normalize_label(label)}
    return matches.pop() if len(matches) == 1 else None
