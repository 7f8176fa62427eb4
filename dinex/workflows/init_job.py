"""Write a first job file, sized for a user's rows and this machine, that passes a run's checks."""

import dataclasses
import functools
import io
import itertools
import json
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from dinex.config.job import PredictorSectionConfig
from dinex.config.json_schema import create_job_schema
from dinex.data.sources.registry import Split
from dinex.data.splits import MIN_LABEL_ROWS, DataConfig, SplitLimits, load_splits
from dinex.engines.config import CPU_MODEL, GENERATOR_MODEL
from dinex.errors import InputError
from dinex.hardware import Hardware, read_memory_bytes
from dinex.models.config import ENCODER_MODEL, ENTAILMENT_MODEL
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.sources import ModelSource
from dinex.pipeline.context import RunContext
from dinex.pipeline.scheduler import collect_stages
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.plan import ExplainPlan
from dinex.pipeline.stages.preflight import check_english
from dinex.pipeline.stages.teacher import SplitAnnotator
from dinex.reports.rendering import format_single_line
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore
from dinex.workflows.job_estimates import RowCost, estimate_download_bytes
from dinex.workflows.job_files import load_job
from dinex.workflows.token_limits import (
    MAX_INPUT_TOKENS,
    compute_predictor_limit,
    compute_prompt_limit,
    select_longest_rows,
)

log = logging.getLogger(__name__)

# For a job without explanations, which fine-tunes an encoder.
CPU_ROWS: dict[Split, int] = {"train": 2_000, "validation": 200, "test": 500}
# The memory that a job with GENERATOR_MODEL needs, by the precision of its weights.
_REQUIRED_MEMORY_BYTES = {"int8": 11e9, "fp32": 16e9}
# A prompted generator writes one sentence.
_MAX_NEW_TOKENS = 48
CPU_TEACHER_ROWS = 300
# For the demonstrations, and for the heads that read an explanation.
# With fewer, the job gets a teacher.
_MIN_EXPLAINED_ROWS = 16
_SCHEMA_FILE = ".dinex-job.schema.json"
_SMALL_ROW_COUNT = 500
_GPU_ENCODER = "FacebookAI/roberta-base"
_MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# A few hundred rows give too few steps in the default number of epochs.
_PREDICTOR_STEPS, _STEPS_PER_LABEL = 60, 10
_MAX_EPOCHS = 20
_DATA_COMMENTS = {
    "train": "Validation and test rows are set aside from it.",
    "limit": "A random sample, for a first run. Remove it to use all.",
}


def write_job(
    data: DataConfig, path: Path, hardware: Hardware | None = None, *, allows_teacher: bool = True
) -> str:
    """Write a job for `data` to the new file `path`, and return its expected time and download.

    Raises InputError if no job would run. `hardware` is that of this machine by default.
    With too few explanations and without `allows_teacher`, the job trains a plain classifier.
    """
    if path.exists():
        raise InputError(f"{path} exists, and is not replaced; choose another --output")
    text, estimate = _JobBuilder(data, hardware or Hardware.detect_local()).build_job(
        allows_teacher=allows_teacher
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{text}")
        path.with_name(_SCHEMA_FILE).write_text(json.dumps(create_job_schema()), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    return estimate


class _JobBuilder:
    def __init__(self, data: DataConfig, hardware: Hardware) -> None:
        self._full_data, self._full_splits = data, load_splits(data)
        self._hardware, self._has_gpu = hardware, hardware.device == "cuda"
        self._get_source = functools.cache(ModelSource.from_name)

    def build_job(self, *, allows_teacher: bool) -> tuple[str, str]:
        """Return the first job that passes its checks, and its estimate.

        The candidates are a job with explanations, one without, and a multilingual one without.
        """
        explained_count = sum(bool(row.explanation) for row in self._full_splits.rows["train"])
        needs_teacher = explained_count < _MIN_EXPLAINED_ROWS
        reason = f"{explained_count} training rows have one, and {_MIN_EXPLAINED_ROWS} are needed."
        if allows_teacher or not needs_teacher:
            try:
                return self._build_prompted_job(has_teacher=needs_teacher)
            except InputError as error:
                reason = f"A job with explanations cannot run: {error}"
        self._limit_rows(CPU_ROWS)
        try:
            job = self._build_finetuned_job(
                _GPU_ENCODER if self._has_gpu else ENCODER_MODEL, reason
            )
        except InputError:
            job = self._build_finetuned_job(_MULTILINGUAL_ENCODER, reason)
        log.warning("The job has predictor.explanations=none. %s", reason)
        return job

    def _build_prompted_job(self, *, has_teacher: bool) -> tuple[str, str]:
        cost = RowCost.from_rows(self._full_splits.task, self._full_splits.rows["train"])
        self._limit_rows(cost.compute_row_limits())
        # Both models are for English, but their tokenizers accept any script.
        check_english(self._get_source(ENCODER_MODEL), list(self._splits.rows.values()))
        generator, comment = GENERATOR_MODEL, "Any chat model. A larger one explains better."
        precision = "int8" if "int8" in self._hardware.cpu_precisions else "fp32"
        if not self._has_gpu and read_memory_bytes() < _REQUIRED_MEMORY_BYTES[precision]:
            generator, comment = CPU_MODEL, f"The better {GENERATOR_MODEL} needs more memory."
        prompt_limit = compute_prompt_limit(self._longest_rows, self._load_tokenizer(generator))
        input_limit = compute_predictor_limit(
            self._longest_rows,
            self._load_tokenizer(ENTAILMENT_MODEL),
            _MAX_NEW_TOKENS,
            joint_choices=False,
        )
        teacher_limit = None if self._has_gpu else CPU_TEACHER_ROWS
        text = self._format_job(
            *(_format_teacher(generator, teacher_limit) if has_teacher else ()),
            "\ngenerator:  # It explains each row, prompted with a few training rows.",
            _format_key("model", generator, comment),
            _format_key("max_new_tokens", _MAX_NEW_TOKENS),
            *_format_limit(prompt_limit),
            "\npredictor:  # It gives the label, and checks the explanation against it.",
            _format_key("kind", "entailment"),
            _format_key("model", ENTAILMENT_MODEL),
            *_format_limit(input_limit),
            "  # target_accuracy: 0.9  # Abstain on the least confident rows, to reach it.",
        )
        sources = [self._get_source(generator), self._get_source(ENTAILMENT_MODEL)]
        lines = [_format_download(sources)]
        if not self._has_gpu:
            row_counts = {split: len(rows) for split, rows in self._splits.rows.items()}
            teacher_rows = min(row_counts["train"], CPU_TEACHER_ROWS) if has_teacher else 0
            minutes = math.ceil(cost.estimate_seconds(row_counts, teacher_rows, *sources) / 60)
            lines.append(f"Expected time: about {minutes} minutes on this CPU, after the download")
        return text, "\n".join(lines)

    def _build_finetuned_job(self, encoder: str, no_explanations_reason: str) -> tuple[str, str]:
        task, row_count = self._splits.task, len(self._splits.rows["train"])
        lines = [
            "\npredictor:  # It gives the label.",
            _format_key("explanations", "none", no_explanations_reason),
            _format_key("model", encoder),
        ]
        compute_limit = functools.partial(
            compute_predictor_limit, self._longest_rows, self._load_tokenizer(encoder), None
        )
        token_count = compute_limit(joint_choices=True)
        if token_count > MAX_INPUT_TOKENS and task.has_choices:
            comment = "A row's choices do not fit in one sequence."
            lines.append(_format_key("choices", "separate", comment))
            token_count = compute_limit(joint_choices=False)
        batch_size = 8 if row_count < _SMALL_ROW_COUNT else 16
        step_count = max(_PREDICTOR_STEPS, _STEPS_PER_LABEL * len(task.labels))
        epochs = math.ceil(step_count / math.ceil(row_count / batch_size))
        training = {"epochs": min(max(epochs, 3), _MAX_EPOCHS), "batch_size": batch_size}
        text = self._format_job(
            *lines, *_format_limit(token_count), _format_key("training", training)
        )
        return text, _format_download([self._get_source(encoder)])

    def _limit_rows(self, max_rows: Mapping[Split, int]) -> None:
        """Set the job's data and splits, which on a CPU have at most `max_rows`."""
        self._data, self._splits = self._full_data, self._full_splits
        limits = {
            split: limit
            for split, limit in max_rows.items()
            if len(self._splits.rows[split]) > limit
        }
        if "train" in limits:
            limits["train"] = max(limits["train"], MIN_LABEL_ROWS * len(self._splits.task.labels))
        if limits and not self._has_gpu:
            self._data = dataclasses.replace(self._data, limit=SplitLimits(**limits))
            self._splits = load_splits(self._data)
        self._longest_rows = select_longest_rows(itertools.chain(*self._splits.rows.values()))

    def _format_job(self, *model_lines: str) -> str:
        """Return the job file with `model_lines`. Raise InputError if a run would reject it."""
        labels = self._splits.task.labels
        task = f"{len(labels)} labels" if labels else "choices"
        device = "GPU" if self._has_gpu else "CPU"
        lines = [f"# A task with {task}, sized for a {device}. --dry-run shows every key.", "data:"]
        changes = _get_changes(dataclasses.asdict(self._data), dataclasses.asdict(DataConfig()))
        for name, value in changes.items():
            lines.append(_format_key(name, value, _DATA_COMMENTS.get(name, "")))
        text = "\n".join([*lines, *model_lines, ""])
        with tempfile.TemporaryDirectory(prefix="dinex-") as directory:
            path = Path(directory, "job.yaml")
            path.write_text(text, encoding="utf-8")
            job = load_job(path)
            with Cluster(job.resources, dry_run=True) as cluster:
                store = ArtifactStore.from_location(directory)
                context = RunContext(job, store, cluster, resolve_model=self._get_source)
                for stage in collect_stages(self._plan_stages(context)):
                    stage.validate_inputs()
        return text

    def _plan_stages(self, context: RunContext) -> list[Stage]:
        if not context.job.teacher.is_enabled:
            return ExplainPlan(context, self._splits).targets
        annotator = SplitAnnotator(context, self._splits)
        return [annotator.stage, *ExplainPlan(context, annotator.complete_splits()).targets]

    def _load_tokenizer(self, model: str) -> Tokenizer:
        return Tokenizer(self._get_source(model).fetch_files(weights=False))


def _format_teacher(model: str, limit: int | None) -> Iterator[str]:
    yield "\nteacher:  # It writes the explanations that your training rows lack."
    yield _format_key("model", model, "Or the name that endpoint.url serves.")
    if limit:
        yield _format_key("limit", limit, "The rows to explain. Remove it to explain all.")
    yield "  # labels: {NAME: DESCRIPTION}  # For labels whose names are not self-explanatory."


def _format_download(sources: Sequence[ModelSource]) -> str:
    total_bytes, missing_bytes = estimate_download_bytes(sources)
    return f"Download: {missing_bytes / 1e9:.1f} GB, of {total_bytes / 1e9:.1f} GB of models"


def _format_limit(token_count: int) -> Iterator[str]:
    """Yield the line for `max_input_tokens`, unless the default holds `token_count` tokens."""
    if token_count > MAX_INPUT_TOKENS:
        comment = f"Longer rows are truncated. Your longest has {token_count:,} tokens."
        yield _format_key("max_input_tokens", MAX_INPUT_TOKENS, comment)
    elif token_count > PredictorSectionConfig.max_input_tokens:
        yield _format_key("max_input_tokens", token_count, "Enough for your longest row.")


def _get_changes(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `values`, at any depth, that differ from `defaults`."""
    return {
        name: _get_changes(value, defaults.get(name) or {}) if isinstance(value, dict) else value
        for name, value in values.items()
        if value != defaults.get(name)
    }


def _format_key(name: str, value: Any, comment: str = "") -> str:
    """Return one line of a section, with `value` in flow style."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 1 << 30
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump({name: value}, stream)
    line = "  " + stream.getvalue().strip().removeprefix("{").removesuffix("}")
    if not comment:
        return line
    # A comment can quote a row's id, and must stay on its line.
    return f"{line}  # {format_single_line(comment)}"
