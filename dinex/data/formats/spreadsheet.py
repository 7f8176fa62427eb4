"""Cell values that spreadsheet programs treat specially: formulas and error codes."""

import re
from collections.abc import Container

ERROR_CODES = frozenset(
    "#NULL! #DIV/0! #VALUE! #REF! #NAME? #NUM! #N/A #SPILL! #CALC! #ERROR!".split()
)
# Leading apostrophes match too, so that escaping is reversible for text that starts with one.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class ErrorCell(str):
    """A cell that holds an error code, such as `#N/A`, in place of its value."""

    __slots__ = ()


def is_dinex_output(column_names: Container[str]) -> bool:
    """Return whether a table has the columns that one of DINEX's commands adds."""
    if "source_id" in column_names and "method" in column_names:
        return True
    if "label_model" in column_names and "explanation_model" in column_names:
        return True
    return "model_hash" in column_names and "probabilities" in column_names


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        return "'" + text
    return text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    if text.startswith("'") and _FORMULA.match(text):
        return text[1:]
    return text
