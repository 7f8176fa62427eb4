"""The server's configuration: its models, request limits and API key."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from dinex.data.formats.delimited import Record
from dinex.data.parsing.reader import Reader
from dinex.data.sources.files import resolve_input_files
from dinex.engines.config import EngineConfig
from dinex.engines.saved_generator import select_engine
from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.inference.schema import create_column_mapping
from dinex.models.model_directory import ModelDirectory
from dinex.storage.filesystem import reject_secret

KEY_VARIABLE = "DINEX_API_KEY"
MIN_KEY_LENGTH = 16
BATCH_ROWS = 64
# Capacity in addition to the queues, for requests whose bodies are still arriving.
SPARE_REQUESTS = 256
_EXAMPLE_COUNT = 5
_NAME_PATTERN = r"[A-Za-z0-9_.-]{1,64}"


class RequestLimits(BaseModel):
    """The maximum size of a request, and its timeout in `seconds`. Reported by /v1/models."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    body_bytes: int = Field(default=1_000_000, ge=1)
    rows: int = Field(default=BATCH_ROWS, ge=1, le=BATCH_ROWS)
    text_characters: int = Field(default=10_000, ge=1)
    choices: int = Field(default=32, ge=2)
    queued_rows: int = Field(default=128, ge=BATCH_ROWS)
    """The maximum for each model, counting both waiting and running rows."""
    seconds: float = Field(default=120, gt=0)


class ServeConfig(BaseModel):
    """The `args` of a Serve file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    models: dict[Annotated[str, Field(pattern=f"^{_NAME_PATTERN}$")], str] = Field(min_length=1)
    engine: str = "auto"
    precision: str | None = None
    limits: RequestLimits = RequestLimits()
    examples: str | None = None
    """A data file, whose first rows the page shows for each model that can read them."""


def load_examples(
    config: ServeConfig, models: Mapping[str, ModelDirectory]
) -> dict[str, list[Record]]:
    """Return each model's examples, which have only the columns that it reads."""
    examples: dict[str, list[Record]] = {name: [] for name in models}
    if not config.examples:
        return examples
    paths, errors = resolve_input_files(config.examples), []
    for name, model in models.items():
        reader = Reader(create_column_mapping(model.manifest), with_labels=False)
        try:
            for row in itertools.islice(reader.iter_rows(*paths), _EXAMPLE_COUNT):
                examples[name].append(
                    row.fields | ({"choices": row.choices} if row.choices else {})
                )
        except InputError as error:
            errors.append(error)
    if len(errors) == len(models):
        raise errors[0]
    return examples


def check_engines(config: ServeConfig, models: Iterable[ModelDirectory]) -> None:
    """Reject an engine or a precision that no hardware runs. A replica checks its own hardware."""
    hardware = Hardware("cpu", has_fast_bf16=True, has_vllm=True)
    for model in models:
        # They apply to local generators, which the other served models need not have.
        if model.manifest.get_generator_directories():
            select_engine(model, config.engine, config.precision, hardware)
    EngineConfig.from_names(config.engine, config.precision or "fp32").resolve_defaults("cpu")


def parse_model_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """Map names to locations. Each argument is NAME=MODEL, or a MODEL named after its run."""
    models: dict[str, str] = {}
    for argument in arguments:
        name, _, location = argument.partition("=")
        if not (location and re.fullmatch(_NAME_PATTERN, name)) or Path(argument).exists():
            location, path = argument, Path(argument.partition("?")[0]).absolute()
            name = path.parent.name if path.name == "model" else path.name
            name = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:64] or "model"
        reject_secret("MODEL", location)
        if name in models:
            raise InputError(f"two models are named {name}; name one of them, as in NAME=MODEL")
        models[name] = location
    return models


def read_server_key(*, required: bool) -> str | None:
    """Return the API key, or None if it is unset and not `required`.

    It is read only from the environment, since Serve's API exposes a deployment's arguments.
    """
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and not required:
        return None
    if len(key) < MIN_KEY_LENGTH or not (key.isascii() and key.isprintable()):
        reason = "other hosts could reach this server, so " if required else ""
        raise InputError(
            f"{reason}{KEY_VARIABLE} must be a key of at least {MIN_KEY_LENGTH} ASCII characters"
        )
    return key
