"""`dinex.train`, `evaluate`, `augment` and `annotate`."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dinex
from dinex.api.isolation import call_in_subprocess
from dinex.config.job import JobConfig
from dinex.config.loader import apply_overrides, qualify_key
from dinex.data.formats.delimited import Record
from dinex.data.sources.in_memory import Data, is_location, iter_records
from dinex.data.splits import DataConfig
from dinex.errors import InputError
from dinex.inference.model import Model
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.runtime.cluster import get_caller_address
from dinex.storage.filesystem import append_path_suffix, resolve_local_path
from dinex.workflows.evaluate import evaluate_file
from dinex.workflows.job_files import load_job
from dinex.workflows.output_layout import METRICS_FILE
from dinex.workflows.run import run_job

Location = str | os.PathLike[str]
# A job file's path, or a mapping of job keys, which may be nested or dotted.
Config = Location | Mapping[str, Any] | None


def train(
    data: Data,
    *,
    output: Location | None = None,
    config: Config = None,
    validation: Data | None = None,
    test: Data | None = None,
) -> Model:
    """Run a training job on `data`, as `dinex run` does, and return its model.

    `output` defaults to that of `config`, or to runs/model. The `validation` and `test` rows
    default to those of `config`, or else are held out from `data`.
    """
    job = _create_job(config, "runs/model")
    if job.kind not in ("explain", "layers"):
        raise InputError(f"the job's kind is {job.kind!r}; call dinex.{job.kind}")
    with _open_directory() as directory:
        splits = {"train": data, "validation": validation, "test": test}
        changes: dict[str, object] = {
            f"data.{split}": _locate_data(rows, directory, split)
            for split, rows in splits.items()
            if rows is not None
        }
        job = _update_job(job, changes | {"output": os.fspath(output or job.output)})
        _run_job(job)
    return dinex.load(append_path_suffix(job.output, "/model"))


def evaluate(
    model: Model | Location,
    data: Data,
    *,
    output: Location | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Score `model` on the labelled `data`, and return the content of metrics.json.

    With `output`, that directory also receives the predictions and the report. `columns` maps a
    field to its column, as `--column` does.
    """
    if isinstance(model, Model):
        request = InferenceRequest(
            "explain", model.location, engine=model.engine, precision=model.precision
        )
    else:
        request = InferenceRequest("explain", os.fspath(model))
    with _open_directory() as directory:
        location = os.fspath(output or directory / "evaluation")
        data_config = DataConfig(
            train=_locate_data(data, directory, "data"), columns=dict(columns or {})
        )
        address = get_caller_address()
        call_in_subprocess(evaluate_file, request, data_config, location, address=address)
        path = resolve_local_path(append_path_suffix(location, f"/{METRICS_FILE}"))
        return dict(json.loads(path.read_bytes()))


def augment(
    data: Data, *, method: str = "svg", config: Config = None, extra: Sequence[Data] = ()
) -> list[Record]:
    """Return the rows that `method` adds to `data`. SSS retrieves from the corpora in `extra`.

    A mapping `config` may omit the prefix `augment.METHOD.` from the method's own keys.
    """
    if is_location(extra) or not isinstance(extra, list | tuple):
        raise InputError("extra is a list of corpora, as in extra=[facts]")
    with _open_directory() as directory:
        changes: dict[str, object] = {"kind": "augment", "augment.methods": [method]}
        if extra:
            changes["augment.sss.files"] = [
                _locate_data(rows, directory, f"extra-{number}")
                for number, rows in enumerate(extra, 1)
            ]
        return _run_table_job(data, directory, config, f"augment.{method}", changes)


def annotate(data: Data, *, config: Config = None) -> list[Record]:
    """Return every row of `data`, with its missing label and explanation written by a teacher.

    A mapping `config` may omit the prefix `teacher.` from the teacher's own keys.
    """
    with _open_directory() as directory:
        return _run_table_job(data, directory, config, "teacher", {"kind": "annotate"})


def _run_table_job(
    data: Data, directory: Path, config: Config, section: str, changes: Mapping[str, object]
) -> list[Record]:
    if isinstance(config, Mapping):
        config = {qualify_key(key, section): value for key, value in config.items()}
    path = directory / "rows.jsonl"
    locations = {"data.train": _locate_data(data, directory, "data"), "output": str(path)}
    _run_job(_update_job(_create_job(config, str(path)), {**changes, **locations}))
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def _create_job(config: Config, default_output: str) -> JobConfig:
    if config is None or isinstance(config, Mapping):
        return apply_overrides(JobConfig(output=default_output), config or {})
    return load_job(Path(config))


def _update_job(job: JobConfig, changes: Mapping[str, object]) -> JobConfig:
    """Keep the identity of the job's file, which decides the outputs that it may replace."""
    names = [field.name for field in dataclasses.fields(JobConfig)]
    updated_job = apply_overrides(
        JobConfig(**{name: getattr(job, name) for name in names}), changes
    )
    return dataclasses.replace(job, **{name: getattr(updated_job, name) for name in names})


def _run_job(job: JobConfig) -> None:
    print(call_in_subprocess(run_job, job, address=get_caller_address()), file=sys.stderr)


def _locate_data(data: Data, directory: Path, name: str) -> str:
    """Return the location of `data`, after writing rows in memory to a file in `directory`."""
    if is_location(data):
        return str(os.fspath(data))  # type: ignore[arg-type]
    path = directory / f"{name}.jsonl"
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, default=str) + "\n" for record in iter_records(data))
    return str(path)


@contextmanager
def _open_directory() -> Iterator[Path]:
    """Yield a temporary directory, whose path no error message of the block shows."""
    with tempfile.TemporaryDirectory(prefix="dinex-") as directory:
        try:
            yield Path(directory)
        except InputError as error:
            raise InputError(str(error).replace(f"{directory}/", ""), error.field) from None
