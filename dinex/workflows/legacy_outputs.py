"""Infer the manifest of an output from version 0.3 or earlier.

Those versions listed the top-level entries that a command might write, whether or not it wrote
them, and kept no record of a table. The files that they did write follow from their content.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from dinex.data.formats.readers import read_records
from dinex.errors import InputError
from dinex.storage.files import list_files, read_bytes
from dinex.storage.filesystem import get_local_copy
from dinex.workflows.output_layout import JOB_FILE, MANIFEST_FILE, METRICS_FILE, Output
from dinex.workflows.output_manifest import FileRecord, OutputManifest

_REPORT_FILES = ("report.html", METRICS_FILE)
_LEVELS = ("lower", "middle", "higher")
_SHARD = re.compile(r"part-\d{5,}\.parquet")
_STUDY_RUN_FILE = re.compile(r"[^/]+/[^/]+/seed--?\d+/(predictions\.jsonl|metrics\.json|job\.yaml)")
# Model format 1 lists no files.
_MODEL_FILE = re.compile(
    r"(predictor|generator(-\d+)?)/"
    r"((generation_|tokenizer_)?config\.json|tokenizer\.json|model\.safetensors)"
)
_REQUIRED_COLUMNS = {
    "predict": {"id", "label", "probabilities", "explanation", "explanations", "truncated"},
    "interpret": {"id", "label", "probabilities", "layer_weights", "level"},
    "augment": {"id", "explanation", "source_id", "method", "model", "score"},
}
_OPTIONAL_COLUMNS = {
    *("explanations_truncated", "input_truncated", "explanation_supplied", "model_hash"),
    *("predictor_input", "probabilities_without_explanation", "layer", "words", "attention"),
}


def infer_directory_manifest(output: Output, entries: list[str]) -> OutputManifest:
    """`entries` are the lines of the old marker file, which version 0.1 left empty."""
    names: Iterable[str]
    if "model" in entries or not entries:
        command, names = "run", _list_run_files(output)
    elif "runs" in entries:
        run_files = list_files(output.filesystem, output.get_path("runs"))
        command = "study"
        names = [f"runs/{name}" for name in run_files if _STUDY_RUN_FILE.fullmatch(name)]
        names += ["results.csv", "report.md"]
    elif "rejected.jsonl" in entries:
        command, names = "augment", ["rejected.jsonl", JOB_FILE]
    else:
        command, names = "evaluate", ["predictions.jsonl"]
    return _create_manifest(output, command, [*names, *_REPORT_FILES])


def infer_table_manifest(output: Output, table: str) -> OutputManifest | None:
    """Return None unless `table` can be the output of a released version's `output.command`."""
    if output.command not in _REQUIRED_COLUMNS:
        return None
    names = []
    if output.command == "augment":
        if not output.get_info(output.report_prefix + MANIFEST_FILE).is_file:
            return None
        report_files = (MANIFEST_FILE, "rejected.jsonl", JOB_FILE, *_REPORT_FILES)
        names += [output.report_prefix + name for name in report_files]
    elif table == "predictions.jsonl" and output.get_info(METRICS_FILE).is_file:
        # It has the columns of `dinex predict`, but belongs to a run or an evaluation.
        return None
    table_files = [table]
    if output.shard_directory and not output.get_info(table).is_file:
        shard_files = list_files(output.filesystem, output.get_path(table))
        table_files = [f"{table}/{name}" for name in shard_files if _SHARD.fullmatch(name)]
    names += [name for name in table_files if _has_released_columns(output, name)]
    return _create_manifest(output, output.command, names)


def _create_manifest(output: Output, command: str, names: Iterable[str]) -> OutputManifest:
    infos = {name: output.get_info(name) for name in names if ".." not in name.split("/")}
    files = {
        name: [FileRecord(info.size, None, info.mtime_ns)]
        for name, info in infos.items()
        if info.is_file
    }
    return OutputManifest(command, None, files, is_legacy=True)


def _list_run_files(output: Output) -> Iterator[str]:
    yield from ("predictions.jsonl", JOB_FILE, "model/dinex.json")
    model_files = _read_json_object(output, "model/dinex.json").get("files")
    if not model_files:
        existing_files = list_files(output.filesystem, output.get_path("model"))
        model_files = filter(_MODEL_FILE.fullmatch, existing_files)
    yield from (posixpath.join("model", name.lstrip("/")) for name in model_files)
    metrics = _read_json_object(output, METRICS_FILE)
    for method in metrics.get("augmentation", ()):
        yield from (f"augmentation/{method}-{kind}.jsonl" for kind in ("added", "rejected"))
    for model_name in metrics.get("training", ()):
        yield f"tensorboard/{model_name}/events.out.tfevents.dinex"
    if "layers" in metrics:
        yield from (f"levels/{level}.jsonl" for level in _LEVELS)


def _read_json_object(output: Output, name: str) -> dict[str, Any]:
    """Return an empty dictionary if an interrupted run left the file missing or incomplete."""
    try:
        return dict(json.loads(read_bytes(output.filesystem, output.get_path(name))))
    except FileNotFoundError, ValueError, TypeError:
        return {}


def _has_released_columns(output: Output, name: str) -> bool:
    if not output.get_info(name).is_file:
        return False
    required_columns = _REQUIRED_COLUMNS[output.command]
    path = get_local_copy(output.filesystem, output.get_path(name))
    try:
        first_record = next(read_records(path, required_columns.__contains__), None)
    except InputError:
        return False
    if output.command == "augment":
        # Its rows also have all the input's columns, and there may be no rows.
        return first_record is None or required_columns <= set(first_record[1])
    if first_record is None:
        return False
    # Any other column was added by the user, or by a version that also writes a manifest.
    return required_columns <= set(first_record[1]) <= required_columns | _OPTIONAL_COLUMNS
