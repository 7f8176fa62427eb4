"""Recognize the records that Label Studio, Argilla, Prodigy and doccano export."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dinex.data.formats.delimited import Record
from dinex.data.formats.spreadsheet import is_dinex_output
from dinex.data.parsing.columns import ColumnMapping, normalize_column_name
from dinex.data.parsing.records import convert_to_text, decode_values
from dinex.errors import InputError

NOT_ANNOTATED = "not annotated"
_PRODIGY_SKIP_REASONS = {"reject": "rejected in Prodigy", "ignore": "ignored in Prodigy"}
_PRODIGY_KEYS = ("inputhash", "taskhash", "viewid", "accept", "label")
# The control names in Label Studio's text classification templates.
_LABEL_STUDIO_COLUMNS = {"label": ("sentiment", "choice", "topic", "intent")}
_RESPONSES = ".responses"


@dataclass(frozen=True)
class AnnotatedItem:
    """One record of an annotation tool's export."""

    data: Record
    """The columns that do not depend on the annotator."""
    annotations: Sequence[Record]
    """Each annotator's submitted values, by question name."""
    skip_reason: str = NOT_ANNOTATED
    """The reason to skip the item if `annotations` is empty."""
    fallback_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The tool's default column names, normalized, for each role that has no other column."""


def parse_export(
    record: Record, columns: ColumnMapping, has_fixed_options: Callable[[], bool]
) -> AnnotatedItem | None:
    """Return `record` as an annotated item, or None if no known tool wrote it.

    `has_fixed_options` returns whether all Prodigy records in the file offer the same options.
    """
    if is_dinex_output(record):
        return None
    if isinstance(record.get("data"), dict) and _is_object_list(record.get("annotations")):
        return _parse_label_studio_task(record, columns)
    # A table's header can have been retyped in another letter case.
    names = _index_column_names(tuple(record))
    if "annotationid" in names and "annotator" in names:
        return _parse_label_studio_row(record)
    if isinstance(record.get("fields"), dict) and isinstance(record.get("responses"), dict):
        return _parse_argilla_record(record, columns)
    if questions := _list_argilla_questions(tuple(record)):
        return _parse_flat_argilla_record(record, questions, columns)
    if _is_prodigy_task(record, names, columns):
        return _parse_prodigy_task(record, names["answer"], has_fixed_options)
    # Many other tables have a column of comments, so doccano's names must match exactly.
    if {"id", "text", "label", "Comments"} <= record.keys():
        return AnnotatedItem(record, [{}], fallback_columns={"explanation": ("comments",)})
    return None


@functools.lru_cache(maxsize=64)
def _index_column_names(names: tuple[str, ...]) -> dict[str, str]:
    return {normalize_column_name(name): name for name in names}


def get_prodigy_options(record: Record) -> dict[str, str]:
    """Return the text of each option by id, for a task of Prodigy's choice interface."""
    options = record.get("options")
    if not _is_object_list(options):
        return {}
    return {
        convert_to_text(option.get("id"), "options"): convert_to_text(
            option.get("text", option.get("id")), "options"
        )
        for option in record["options"]
    }


def _is_object_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _drop_columns(record: Record, names: Sequence[str], columns: ColumnMapping) -> Record:
    """Return `record` without `names`, except those that a mapped column path leads into."""
    paths = [f"{path}." for path in columns.get_nested_paths()]
    return {
        name: value
        for name, value in record.items()
        if name not in names or any(path.startswith(f"{name}.") for path in paths)
    }


def _parse_label_studio_task(record: Record, columns: ColumnMapping) -> AnnotatedItem | None:
    """Parse the JSON format. Model predictions and drafts are not annotations."""
    if not all(_is_object_list(annotation.get("result")) for annotation in record["annotations"]):
        return None
    submitted = [item for item in record["annotations"] if not item.get("was_cancelled")]
    ground_truth = [item for item in submitted if item.get("ground_truth")]
    annotations = []
    for annotation in ground_truth or submitted:
        values = defaultdict[str, list[Any]](list)
        for result in annotation["result"]:
            if "from_name" in result:
                values[str(result["from_name"])].append(result.get("value"))
        if values:
            annotations.append(dict(values))
    data = _drop_columns(record, ("data", "annotations", "predictions", "drafts"), columns)
    return AnnotatedItem(data | record["data"], annotations, fallback_columns=_LABEL_STUDIO_COLUMNS)


def _parse_label_studio_row(record: Record) -> AnnotatedItem:
    """Parse CSV and JSON-MIN, where a control with several values is `{"choices": [...]}`."""
    annotation = {
        name: [value]
        for name, value in record.items()
        if isinstance(value, dict)
        and list(value) in (["choices"], ["text"])
        and all(isinstance(inner, list) for inner in value.values())
    }
    return AnnotatedItem(record, [annotation], fallback_columns=_LABEL_STUDIO_COLUMNS)


def _parse_argilla_record(record: Record, columns: ColumnMapping) -> AnnotatedItem | None:
    """Parse the nested format of `to_json` and `to_disk`. Suggestions are not annotations."""
    if not all(map(_is_object_list, record["responses"].values())):
        return None
    values_by_user = defaultdict[str, Record](dict)
    for question, responses in record["responses"].items():
        for index, response in enumerate(responses):
            if response.get("status") in (None, "submitted"):
                user = str(response.get("user_id", index))
                values_by_user[user][question] = response.get("value")
    data = _drop_columns(record, ("fields", "responses", "suggestions"), columns)
    return AnnotatedItem(data | record["fields"], list(values_by_user.values()))


@functools.lru_cache(maxsize=64)
def _list_argilla_questions(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.removesuffix(_RESPONSES) for name in names if name.endswith(_RESPONSES))


def _parse_flat_argilla_record(
    record: Record, questions: Sequence[str], columns: ColumnMapping
) -> AnnotatedItem:
    """Parse the format of `to_hub` and `to_datasets`: parallel lists, one item per response."""

    def get_list(name: str) -> Sequence[Any]:
        value = record.get(name)
        if isinstance(value, list):
            return value
        return decode_values(value) if value else []

    values_by_user = defaultdict[str, Record](dict)
    unsubmitted_users = set()
    user_lists = {name: get_list(f"{name}{_RESPONSES}.users") for name in questions}
    for question in questions:
        users = user_lists[question] or max(user_lists.values(), key=len)
        statuses = get_list(f"{question}{_RESPONSES}.status")
        for index, value in enumerate(get_list(question + _RESPONSES)):
            user = str(users[index] if index < len(users) else index)
            values_by_user[user][question] = value
            if index < len(statuses) and statuses[index] not in (None, "submitted"):
                unsubmitted_users.add(user)
    annotations = [
        dict.fromkeys(questions) | values
        for user, values in values_by_user.items()
        if user not in unsubmitted_users
    ]
    suffixes = (_RESPONSES, f"{_RESPONSES}.users", f"{_RESPONSES}.status")
    names = [question + suffix for question in questions for suffix in suffixes]
    return AnnotatedItem(_drop_columns(record, names, columns), annotations)


def _is_prodigy_task(record: Record, names: Mapping[str, str], columns: ColumnMapping) -> bool:
    if "answer" not in names or record[names["answer"]] not in ("accept", *_PRODIGY_SKIP_REASONS):
        return False
    label_column = columns.mapping.get("label") or columns.saved.get("label", "")
    return normalize_column_name(label_column) != "answer" and any(
        key in names for key in _PRODIGY_KEYS
    )


def _parse_prodigy_task(
    record: Record, answer_column: str, has_fixed_options: Callable[[], bool]
) -> AnnotatedItem:
    """`answer` is the decision on the task, and `accept` lists the selected option ids."""
    data = dict(record)
    answer = data.pop(answer_column)
    if "accept" in record or get_prodigy_options(record):
        data["label"] = record.get("accept")
    if options := get_prodigy_options(record):
        if has_fixed_options():
            del data["options"]
            selected = [
                convert_to_text(option_id, "accept") for option_id in decode_values(data["label"])
            ]
            if not set(filter(None, selected)) <= options.keys():
                raise InputError(f"'accept' has {selected}, but the options are {list(options)}")
            # A numeric id is an index, and its option's text is the label.
            data["label"] = [
                options[option_id] if option_id.isdecimal() else option_id for option_id in selected
            ]
        else:
            data["options"] = [
                {"label": option_id, "text": text} for option_id, text in options.items()
            ]
    fallback_columns = {"explanation": ("userinput",)}
    if answer == "accept":
        return AnnotatedItem(data, [{}], fallback_columns=fallback_columns)
    return AnnotatedItem(data, [], _PRODIGY_SKIP_REASONS[answer], fallback_columns)
