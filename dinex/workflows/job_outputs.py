"""The output of each kind of job, and the inputs that it must not replace."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dinex.config.job import JobConfig
from dinex.data.sources.files import glob_local_paths, list_data_files
from dinex.errors import InputError
from dinex.hashing import compute_hash, to_json
from dinex.models.config import LEVELS
from dinex.runtime.environment import get_submitted_address
from dinex.storage.filesystem import is_uri
from dinex.workflows.output_layout import JOB_FILE, METRICS_FILE, Output
from dinex.workflows.output_manifest import JobSource
from dinex.workflows.output_ownership import is_owner, read_manifest

_REPORT_FILES = ("report.html", METRICS_FILE)
_ANNOTATION_FILES = ("rejected.jsonl", "disagreements.jsonl")
# The first line of a job file that `dinex submit` uploads, since its cluster path is temporary.
_SOURCE_COMMENT = "# Submitted from: "


@dataclass(frozen=True)
class LoadedJob(JobConfig):
    """A job that was read from a file. `source` is not a job key."""

    source: JobSource | None = field(default=None, compare=False, metadata={"exclude": True})


def read_job_source(path: Path) -> JobSource | None:
    """Identify the job or study file at `path`. Return None for a pipe, which has no identity."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    if get_submitted_address() and content.startswith(_SOURCE_COMMENT.encode()):
        return JobSource(**json.loads(content.splitlines()[0][len(_SOURCE_COMMENT) :]))
    relative_path = os.path.relpath(path)
    # Ray's Jobs API runs each submission in a new working directory.
    absolute_path = relative_path if get_submitted_address() else str(path.resolve())
    return JobSource(absolute_path, relative_path, hashlib.sha256(content).hexdigest())


def format_source_comment(source: JobSource | None) -> str:
    """Return the line that gives an uploaded file the identity of its original `source`."""
    return f"{_SOURCE_COMMENT}{to_json(source).decode()}\n" if source else ""


def get_job_source(job: JobConfig) -> JobSource | None:
    return job.source if isinstance(job, LoadedJob) else None


def create_job_output(job: JobConfig) -> Output:
    """Describe the output of `job`: a table if it augments or annotates, or else a directory."""
    source = get_job_source(job)
    if job.kind in ("augment", "annotate"):
        row_files = _ANNOTATION_FILES if job.kind == "annotate" else ("rejected.jsonl",)
        report_files = (*row_files, JOB_FILE, *_REPORT_FILES)
        return Output.from_table(job.output, job.kind, source, report_files)
    names = [JOB_FILE, "predictions.jsonl", *_REPORT_FILES, "model/dinex.json", "model/README.md"]
    if job.kind == "layers":
        names += ["model/layers/config.json", *(f"levels/{level}.jsonl" for level in LEVELS)]
    else:
        names.append("model/predictor/config.json")
    if job.kind == "explain" and job.predictor.explanations == "generated":
        for method in job.augment.methods:
            names += [f"augmentation/{method}-{kind}.jsonl" for kind in ("added", "rejected")]
    if job.teacher.is_enabled:
        names += [f"annotation/{name}" for name in _ANNOTATION_FILES]
    return Output.from_directory(job.output, "run", source, names)


def create_study_output(location: str, source: JobSource | None) -> Output:
    """Describe the output directory at `location` of the study file that `source` identifies."""
    names = ("results.csv", "report.md", *_REPORT_FILES)
    return Output.from_directory(location, "study", source, names)


def create_evaluation_output(location: str) -> Output:
    """Describe the output directory of `dinex evaluate` at `location`."""
    return Output.from_directory(location, "evaluate", None, ("predictions.jsonl", *_REPORT_FILES))


def select_default_output(
    path: Path,
    create_output: Callable[[str], Output],
    has_similar_job: Callable[[Output], bool] = lambda _: True,
) -> str:
    """Return `runs/NAME` for the file NAME.yaml at `path`, unless another file's output is there.

    The alternatives add the name of the file's directory, and then a hash of its path. A location
    that already has this file's output is preferred, so that reruns keep their location.

    An output from version 0.3 or earlier names no job file, so `has_similar_job` decides for it.
    """
    resolved_path = path.resolve()
    default_location = f"runs/{path.stem}"
    qualified_location = f"runs/{resolved_path.parent.name}-{path.stem}"
    unique_location = f"{qualified_location}-{compute_hash(str(resolved_path))[:8]}"
    available_locations = []
    for location in (default_location, qualified_location, unique_location):
        try:
            output = create_output(location)
            manifest = read_manifest(output)
        except InputError:
            # `check_output` reports it, if this location is selected.
            available_locations.append(location)
            continue
        if manifest is None:
            available_locations.append(location)
        elif is_owner(output, manifest):
            if not manifest.is_legacy:
                return location
            if location == default_location and has_similar_job(output):
                return location
    return available_locations[0] if available_locations else unique_location


def list_job_inputs(job: JobConfig) -> list[str]:
    """Return every location that `job` reads, none of which its output may replace."""
    names = (
        job.data.root,
        *job.get_data_files().values(),
        job.store,
        job.start_from,
        *job.augment.sss.files,
    )
    return expand_local_paths(name for name in (*names, *job.get_model_names().values()) if name)


def expand_local_paths(names: Iterable[str]) -> list[str]:
    """Return `names`, and the paths that each local glob pattern or directory expands to."""
    locations = list(names)
    matches = [path for name in locations if not is_uri(name) for path in glob_local_paths(name)]
    contained_files = (file for path in matches if path.is_dir() for file in list_data_files(path))
    return [*locations, *map(str, (*matches, *contained_files))]
