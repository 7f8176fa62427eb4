"""Convert the cells of one record to a row."""

import ast
import base64
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from dinex.data.formats.delimited import Record
from dinex.data.formats.limits import MAX_CELL_CHARACTERS, MAX_DEPTH
from dinex.data.formats.spreadsheet import ErrorCell
from dinex.data.parsing.columns import ColumnLayout
from dinex.data.schema import Row
from dinex.errors import InputError

# The keys under which Label Studio holds the value of a control.
_CONTROL_KEYS = ("choices", "text", "rating", "number", "taxonomy")
_CONTROL_JSON = re.compile(rf'\[?\{{\s*"({"|".join(_CONTROL_KEYS)})"')
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+(?:'|$)|"(?:[^"\\]|\\.)*+(?:"|$)""", re.DOTALL)


class MultipleLabelsError(InputError):
    """One row has more than one label."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(
            f"several labels in one row ({', '.join(map(repr, labels))}); "
            "multi-label classification is not supported",
            "label",
        )


def flatten_record(record: Mapping[Any, Any], paths: Sequence[str] = (), depth: int = 1) -> Record:
    """Give the members of nested objects dotted names, such as `question.stem`.

    A list's items get names, such as `turns.0`, where one of the `paths` leads into it.
    """
    flat_record: Record = {}
    for key, value in record.items():
        name = str(key)
        if isinstance(value, str) or not isinstance(value, Mapping | list | tuple):
            flat_record[name] = value
            continue
        if depth >= MAX_DEPTH:
            raise InputError(f"it is nested deeper than the limit of {MAX_DEPTH}")
        nested_paths = [path[len(name) + 1 :] for path in paths if path.startswith(f"{name}.")]
        is_object = isinstance(value, Mapping)
        children = value if isinstance(value, Mapping) else dict(enumerate(value))
        members = flatten_record(children, nested_paths, depth + 1)
        if not is_object:
            flat_record[name] = value
        if is_object or nested_paths:
            flat_record.update(
                {f"{name}.{member}": member_value for member, member_value in members.items()}
            )
    return flat_record


def convert_record(
    record: Record,
    layout: ColumnLayout,
    row_number: int,
    *,
    with_label: bool,
    keep_empty_text: bool = False,
) -> Row:
    """Build a row from a flat `record`. A choice task's label is not resolved to a choice.

    `row_number` is the id if the record has none. The label column is ignored unless `with_label`
    is set. `keep_empty_text` accepts a record without text instead of raising InputError.
    """
    fields = {}
    for name, column in layout.fields.items():
        if keep_empty_text and isinstance(record[column], ErrorCell):
            fields[name] = ""
        else:
            fields[name] = convert_to_text(record[column], column)
    is_empty = bool(fields) and not any(fields.values())
    if is_empty and not keep_empty_text:
        raise InputError(f"no text in {list(layout.fields.values())}", next(iter(fields)))
    choices = tuple(filter(None, extract_choices(record, layout.choices)[0]))
    if layout.choices and len(set(choices)) < 2 and not is_empty:
        expected = "a list of two or more different choices"
        raise InputError(f"expected {expected}, found {choices}", "choices")
    label = ""
    if layout.label and with_label:
        label = _parse_label(record[layout.label], layout.label, choices)
    row_id = convert_to_text(record[layout.id], layout.id) if layout.id else ""
    explanations = extract_explanations(record, layout.explanation)
    return Row(row_id or str(row_number), fields, choices, label or None, explanations)


def _parse_label(value: object, column: str, choices: Sequence[str]) -> str:
    """Return the one label in a cell, which can also be a list. It is empty if there is none."""
    if isinstance(value, str) and value.startswith(("[", "{")) and value not in choices:
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    values = [value] if isinstance(value, str) and value in choices else decode_values(value)
    labels = list(dict.fromkeys(filter(None, (convert_to_text(item, column) for item in values))))
    if len(labels) > 1:
        raise MultipleLabelsError(labels)
    return labels[0] if labels else ""


def decode_values(value: Any, depth: int = 1) -> list[Any]:
    """Return the values in a cell that holds one value, a list, or a Label Studio result."""
    if isinstance(value, str):
        if value == "[]":
            return []
        if not _CONTROL_JSON.match(value):
            return list(_decode_list(value))
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict) and len(value) == 1 and next(iter(value)) in _CONTROL_KEYS:
        value = list(value.values())
    if not isinstance(value, list | tuple) or depth >= MAX_DEPTH:
        return [value]
    values: list[Any] = []
    for item in value:
        values.extend([item] if isinstance(item, str) else decode_values(item, depth + 1))
    return values


def extract_explanations(record: Record, columns: Sequence[str]) -> tuple[str, ...]:
    """Return the non-empty texts in the `columns` of `record`. A cell can contain a list."""
    texts = (
        convert_to_text(item, name) for name in columns for item in decode_values(record[name])
    )
    return tuple(filter(None, texts))


def extract_unmapped_columns(record: Mapping[str, Any], used_columns: Set[str | None]) -> Record:
    """Return the columns of `record` that are not in `used_columns`, as JSON values.

    A nested object is flattened only if one of its members is used.
    """
    unmapped_columns = {}
    for name, value in record.items():
        members = flatten_record({name: value})
        unused_members = {
            member: member_value
            for member, member_value in members.items()
            if member not in used_columns
        }
        unmapped_columns.update(
            {str(name): value} if len(unused_members) == len(members) else unused_members
        )
    return {name: _convert_to_json(value, name) for name, value in unmapped_columns.items()}


def _convert_to_json(value: object, column: str) -> object:
    match value:
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else str(value)
        case None | int() | float():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case list() | tuple():
            return [_convert_to_json(item, column) for item in value]
        case dict():
            return {
                _validate_unicode(str(key), column): _convert_to_json(item, column)
                for key, item in value.items()
            }
    return _validate_unicode(str(value), column)


def _validate_unicode(text: str, column: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{column!r} contains an unpaired surrogate, which is not valid Unicode", column
        ) from error
    return text


def convert_to_text(value: object, column: str) -> str:
    """Return a scalar cell as stripped text, or raise an InputError that names `column`."""
    match value:
        case None:
            return ""
        case ErrorCell():
            raise InputError(f"{column!r} contains the spreadsheet error {value}", column)
        case bool():
            return str(value).lower()
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer():
            return str(int(value))
        case list() | tuple() | dict() | bytes():
            raise InputError(
                f"{column!r} contains a {type(value).__name__}, where text is expected", column
            )
    text = str(value)
    if len(text) > MAX_CELL_CHARACTERS:
        raise InputError(
            f"{column!r} is over the limit of {MAX_CELL_CHARACTERS:,} characters", column
        )
    return _validate_unicode(text, column).replace("\r\n", "\n").strip()


def _decode_list(value: Any) -> Sequence[Any]:
    # A table holds a list in one cell: as JSON, or as pandas writes it.
    if isinstance(value, str) and value.startswith(('["', "['")) and value.endswith("]"):
        return _parse_list_literal(value) or [value]
    return value if isinstance(value, list | tuple) else [value]


def _parse_list_literal(text: str) -> list[Any] | None:
    with suppress(ValueError, RecursionError):
        return list(json.loads(text))
    # Accept only quoted strings, so that no deep or large object is built. NumPy omits the commas.
    if len(text) <= MAX_CELL_CHARACTERS and not _QUOTED.sub("", text).strip("[], \r\n"):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [ast.literal_eval(literal) for literal in _QUOTED.findall(text)]
    return None


def extract_choices(record: Record, columns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the choices in `columns`, including empty ones, and the file's keys for them."""
    options, keys = [], []
    for column in columns:
        items = _decode_list(record[column]) if len(columns) == 1 else [record[column]]
        for item in items:
            if isinstance(item, Mapping):
                keys.append(convert_to_text(item.get("label"), column))
                item = item.get("text")
            options.append(convert_to_text(item, column))
        if len(columns) > 1:
            keys.append(column.rpartition(".")[2])
        elif column.endswith(".text"):
            key_cell = record.get(column.removesuffix("text") + "label")
            keys += [convert_to_text(key, column) for key in _decode_list(key_cell)]
    return options, keys
