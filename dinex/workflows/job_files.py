"""Load a job or study file for a command: with its identity, and with its default output."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dinex.config.job import JobConfig
from dinex.config.loader import create_job, merge_job_defaults, read_yaml_mapping
from dinex.config.study import Study
from dinex.config.study_loader import create_study
from dinex.errors import InputError
from dinex.models.config import ENCODER_MODEL, FINETUNED_GENERATOR_MODEL
from dinex.workflows.job_outputs import (
    LoadedJob,
    create_job_output,
    create_study_output,
    read_job_source,
    select_default_output,
)
from dinex.workflows.output_layout import JOB_FILE, Output
from dinex.workflows.output_manifest import JobSource

# Each has the value that version 0.3 saved if the job file did not set the key.
_IDENTIFYING_KEYS = (
    ("data", "dataset", None),
    ("data", "train", None),
    ("generator", "model", FINETUNED_GENERATOR_MODEL),
    ("predictor", "model", ENCODER_MODEL),
    ("layers", "model", None),
)


@dataclass(frozen=True)
class LoadedStudy(Study):
    """A study that was read from the file `source`, which is None for a pipe."""

    source: JobSource | None = field(default=None, compare=False)


def load_job(path: Path, overrides: Sequence[str] = ()) -> JobConfig:
    """Read the job file at `path`, and apply the KEY=VALUE `overrides`."""
    file_keys = read_yaml_mapping(path)
    job = LoadedJob(**vars(create_job(path, file_keys, overrides)), source=read_job_source(path))
    if _has_output_key(file_keys, overrides):
        return job
    candidates = [merge_job_defaults(path, file_keys), dataclasses.asdict(job)]
    output = select_default_output(
        path,
        lambda location: create_job_output(dataclasses.replace(job, output=location)),
        functools.partial(_has_similar_job, candidates),
    )
    return dataclasses.replace(job, output=output)


def load_study(path: Path, overrides: Sequence[str] = ()) -> LoadedStudy:
    """Read the study file at `path` and its job files, and apply the KEY=VALUE `overrides`."""
    file_keys = read_yaml_mapping(path)
    study, source = create_study(path, file_keys, overrides), read_job_source(path)
    config = study.config
    if not _has_output_key(file_keys, overrides):
        output = select_default_output(path, lambda location: create_study_output(location, source))
        config = dataclasses.replace(config, output=output)
    return LoadedStudy(config, study.job_variants, source)


def _has_output_key(file_keys: Mapping[str, Any], overrides: Sequence[str]) -> bool:
    return "output" in file_keys or any(override.startswith("output=") for override in overrides)


def _has_similar_job(candidates: Sequence[dict[str, Any]], output: Output) -> bool:
    """Return whether the job saved in `output` has the data and models of one of `candidates`."""
    try:
        saved = read_yaml_mapping(Path(output.get_path(output.report_prefix + JOB_FILE)))
    except InputError:
        # The run was interrupted before it saved its job.
        return True
    return any(
        all(
            saved[section].get(name) == (candidate[section][name] or default)
            for section, name, default in _IDENTIFYING_KEYS
            if isinstance(saved.get(section), dict) and isinstance(candidate[section], dict)
        )
        for candidate in candidates
    )
