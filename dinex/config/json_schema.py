"""The JSON Schema of a job file, for completion and validation in editors."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from dinex.config.job import JobConfig


@dataclass(frozen=True)
class _DocumentedJob(JobConfig):
    """A DINEX job."""

    # Reading the docstrings parses the source files, which loading a job should not pay for.
    __pydantic_config__ = JobConfig.__pydantic_config__ | {"use_attribute_docstrings": True}


def create_job_schema() -> dict[str, Any]:
    schema = TypeAdapter(_DocumentedJob).json_schema()
    # A section's defaults are its keys' own, and every key of a job file is optional.
    for definition in (schema, *schema["$defs"].values()):
        definition.pop("required", None)
        for key_schema in definition.get("properties", {}).values():
            if "$ref" in key_schema:
                key_schema.pop("default", None)
    return schema | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "DINEX job",
    }
