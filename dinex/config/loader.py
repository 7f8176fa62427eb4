"""Parse and strictly validate job files and overrides, and serialize a resolved config."""

import dataclasses
import difflib
import functools
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from dinex.config.job import AugmentSectionConfig, JobConfig
from dinex.data.splits import DataConfig
from dinex.errors import InputError
from dinex.storage.filesystem import has_secret, reject_secret

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


MAX_FILE_BYTES, MAX_DEPTH = 200_000, 20
_get_type_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def create_job(
    path: Path,
    file_keys: dict[str, Any],
    overrides: Sequence[str] = (),
    changes: Sequence[Mapping[str, Any]] = (),
) -> JobConfig:
    """Validate `file_keys`, the content of the job file at `path`.

    `changes` may have dotted keys, and apply before the KEY=VALUE `overrides`.
    """
    if "variants" in file_keys:
        raise InputError(f"{path} is a study; use dinex study")
    values = merge_job_defaults(path, file_keys)
    for change in changes:
        for key, value in change.items():
            values = _merge_mappings(values, _nest_under_key(key, value))
    return validate_config(JobConfig(output=f"runs/{path.stem}"), values, overrides, f"{path}: ")


def merge_job_defaults(path: Path, file_keys: dict[str, Any]) -> dict[str, Any]:
    """Return every key of the job file at `path`, without validation."""
    return _merge_mappings(dataclasses.asdict(JobConfig(output=f"runs/{path.stem}")), file_keys)


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of the YAML file at `path`, within the size and depth limits."""
    reject_secret("the job file's path", str(path))
    try:
        with path.open("rb") as file:
            file_keys = _parse_yaml(file.read(MAX_FILE_BYTES + 1), str(path)) or {}
    except OSError as error:
        raise InputError(f"cannot read the job file {path}: {error.strerror}") from error
    if not isinstance(file_keys, dict):
        raise InputError(f"{path}: expected lines of the form 'key: value'")
    return file_keys


def create_augment_job(
    data: DataConfig,
    method: str,
    output: str,
    extra_files: Sequence[str],
    overrides: Sequence[str],
) -> JobConfig:
    """Build the job for `dinex augment`. `extra_files` are the auxiliary corpora of SSS.

    An override of a key in the section of `method` may omit the prefix `augment.METHOD.`.
    """
    method = method.lower()
    sections = dataclasses.asdict(AugmentSectionConfig())
    if not isinstance(sections.get(method), dict):
        raise InputError(f"--method {method}: choose from {', '.join(list(sections)[1:])}")
    if extra_files and method != "sss":
        raise InputError(f"--extra applies only to --method sss, not to {method}")
    job_keys = {
        "kind": "augment",
        "data": dataclasses.asdict(data),
        "augment": {"methods": [method], "sss": {"files": list(extra_files)}},
    }
    qualified_overrides = _qualify_overrides(overrides, f"augment.{method}")
    return validate_config(JobConfig(output=output), job_keys, qualified_overrides, "")


def create_annotate_job(data: DataConfig, output: str, overrides: Sequence[str]) -> JobConfig:
    """Build the job for `dinex annotate`. An override may omit the prefix `teacher.`."""
    job_keys = {"kind": "annotate", "data": dataclasses.asdict(data)}
    qualified_overrides = _qualify_overrides(overrides, "teacher")
    return validate_config(JobConfig(output=output), job_keys, qualified_overrides, "")


def _qualify_overrides(overrides: Sequence[str], section: str) -> list[str]:
    for override in overrides:
        # With the prefix, a misplaced URI would no longer be recognised.
        if has_secret(override):
            reject_secret("an override", override)
    return [qualify_key(override, section) for override in overrides]


def qualify_key(key: str, section: str) -> str:
    """Prefix `section` to the dotted `key`, or KEY=VALUE, unless it starts with a top-level key."""
    top_level_keys = {job_field.name for job_field in dataclasses.fields(JobConfig)}
    return key if re.split("[.=]", key)[0] in top_level_keys else f"{section}.{key}"


def create_inference_job(output: str, store: str, overrides: Sequence[str]) -> JobConfig:
    """Build the job for an inference command. `overrides` may set only store and resources."""
    for override in overrides:
        if not override.startswith(("store=", "resources.")):
            reject_secret("an override", override)
            raise InputError(f"{override!r}: this command accepts only store and resources.NAME")
    return validate_config(JobConfig(output=output), {"store": store}, overrides, "")


def validate_config[Config: DataclassInstance](
    base_config: Config, file_keys: dict[str, Any], overrides: Sequence[str], error_prefix: str
) -> Config:
    """Return `base_config` updated with nested `file_keys`, and then with KEY=VALUE `overrides`.

    An unknown key or invalid value raises an InputError that starts with `error_prefix`.
    """
    # Merge explicitly, so that setting one key of a section keeps the section's other defaults.
    defaults = dataclasses.asdict(base_config)
    values = _merge_mappings(defaults, file_keys)
    for override in overrides:
        values = _merge_mappings(values, _parse_override(override))
    # Check before validation, whose messages quote the invalid values.
    _reject_secrets(values, error_prefix)
    try:
        config: Config = _get_type_adapter(type(base_config)).validate_python(values)
    except ValidationError as error:
        message = "; ".join(
            _format_validation_error(details, defaults) for details in error.errors()
        )
        raise InputError(error_prefix + message) from None
    return config


def apply_overrides[Config: DataclassInstance](
    config: Config, changes: Mapping[str, object]
) -> Config:
    """Return a validated copy of `config` with `changes`, which maps dotted keys to values."""
    values: dict[str, Any] = {}
    for key, value in changes.items():
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        values = _merge_mappings(values, _nest_under_key(key, value))
    return validate_config(config, values, (), "")


def to_yaml(config: object) -> str:
    """Serialize the dataclass `config`, with its keys in declaration order."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(_get_type_adapter(type(config)).dump_python(config, mode="json"), stream)
    return stream.getvalue()


def _parse_yaml(text: bytes | str, source_name: str) -> Any:
    try:
        if len(text) > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
        events = YAML(typ="safe", pure=True).parse(text)
        alias_count = depth = 0
        for event in events:
            if isinstance(event, AliasEvent):
                alias_count += 1
            elif isinstance(event, CollectionStartEvent):
                depth += 1
            elif isinstance(event, CollectionEndEvent):
                depth -= 1
            if max(alias_count, depth) > MAX_DEPTH:
                raise ValueError(f"it is over the limit of {MAX_DEPTH} aliases or levels")
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError, ValueError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        # For a duplicate key, ruamel.yaml quotes both values, which may contain a secret.
        problem = str(getattr(error, "problem", None) or error).partition(" with value ")[0]
        raise InputError(f"{source_name}{line}: {problem}") from None


def _reject_secrets(value: object, prefix: str, key: str = "") -> None:
    """Raise InputError for the first URI with a credential anywhere in `value`."""
    if isinstance(value, dict):
        for name, item in value.items():
            reject_secret(f"{prefix}a key", str(name))
            _reject_secrets(item, prefix, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            _reject_secrets(item, prefix, key)
    # `EndpointConfig` validates its URL more strictly, and its message names the key variable.
    elif isinstance(value, str) and not key.endswith("endpoint.url"):
        reject_secret(prefix + key, value)


def _parse_override(override: str) -> dict[str, Any]:
    key, separator, text = override.partition("=")
    if has_secret(override) or not key or not separator:
        reject_secret("an override", override)
        raise InputError(f"{override!r}: an override has the form key=value, such as seed=1")
    # Other values stay text until their key's type is known, so output=007 keeps its zeros.
    is_yaml_value = text == "null" or (text.startswith("[") and text.endswith("]"))
    return _nest_under_key(key, _parse_yaml(text, key) if is_yaml_value else text)


def _nest_under_key(key: str, value: Any) -> dict[str, Any]:
    for name in reversed(key.split(".")):
        value = {name: value}
    return dict(value)


def _merge_mappings(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if not isinstance(base.get(key), dict):
            merged[key] = value
        elif value is not None:
            merged[key] = _merge_mappings(base[key], value) if isinstance(value, dict) else value
    return merged


def _format_validation_error(details: ErrorDetails, defaults: dict[str, Any]) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "unexpected_keyword_argument":
        for name in details["loc"][:-1]:
            defaults = defaults[str(name)]
        close_matches = difflib.get_close_matches(str(details["loc"][-1]).lower(), defaults, n=1)
        hint = (
            f"did you mean {close_matches[0]!r}?"
            if close_matches
            else f"expected one of {', '.join(defaults)}"
        )
        return f"unknown key {key!r} ({hint})"
    if details["type"] == "value_error":
        # Omit the value, since it may be a URL with a secret.
        message = str(details["ctx"]["error"])
        return f"{key}: {message}" if key else message
    value_text = repr(details["input"])[:200]
    if details["type"] == "dataclass_type":
        return f"{key} is a section of keys, not {value_text}"
    return f"{key}={value_text}: {details['msg'].replace('Input should', 'it should')}"
