"""Validate a study file and its overrides, and expand it into job variants."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dinex.config.loader import create_job, read_yaml_mapping, validate_config
from dinex.config.study import JobVariant, Study, StudyConfig
from dinex.errors import InputError

MAX_TRIALS = 2000
# Job and variant names become directory names.
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9+._-]{0,59}")
_JOB_KEY_SECTIONS = {"jobs", "variants", "settings"}
_STUDY_KEYS = {field.name for field in dataclasses.fields(StudyConfig)} - _JOB_KEY_SECTIONS


@dataclasses.dataclass(frozen=True)
class _VariantScope:
    """The keys of a `jobs` or `variants` entry that belong to the study, not to the job."""

    seeds: tuple[int, ...] = dataclasses.field(metadata={"min_length": 1})
    file: str = ""
    jobs: tuple[str, ...] | dict[str, str | dict[str, Any]] = ()

    def apply_entry(
        self, entry: str | dict[str, Any], entry_key: str
    ) -> tuple[_VariantScope, dict[str, Any]]:
        """Return this scope updated by `entry`, and the job keys that remain in `entry`."""
        job_keys = {"file": entry} if isinstance(entry, str) else dict(entry)
        scope_keys = {
            name: job_keys.pop(name) for name in dataclasses.asdict(self) if name in job_keys
        }
        if job_keys.keys() & {"seed", "output"}:
            raise InputError(
                f"{entry_key}: use the study's own `seeds` and `output`, and not a job's"
            )
        return validate_config(self, scope_keys, (), f"{entry_key}: "), job_keys


def is_study(path: Path) -> bool:
    """Whether the YAML file at `path` is a study rather than a job."""
    return "variants" in read_yaml_mapping(path)


def create_study(path: Path, file_keys: dict[str, Any], overrides: Sequence[str] = ()) -> Study:
    """Validate `file_keys`, the content of the study file at `path`, and resolve its jobs.

    An override that is not a study key applies to every job, after the variant's keys.
    """
    overrides = [re.sub(r"^seed=(.*)", r"seeds=[\1]", override) for override in overrides]
    study_overrides = [
        override for override in overrides if re.split("[.=]", override)[0] in _STUDY_KEYS
    ]
    defaults = StudyConfig(output=f"runs/{path.stem}")
    if "variants" not in file_keys:
        raise InputError(f"{path} has no variants; if it is a job, use dinex run")
    config = validate_config(defaults, file_keys, study_overrides, f"{path}: ")
    try:
        _check_names(config)
        has_seed_override = any(override.startswith("seeds=") for override in study_overrides)
        job_overrides = [override for override in overrides if override not in study_overrides]
        job_variants = tuple(
            _iter_job_variants(
                config, path.parent, job_overrides, has_seed_override=has_seed_override
            )
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not job_variants:
        raise InputError(f"{path}: no job variant is selected")
    jobs = [job_variant.job for job_variant in job_variants]
    if len({(job.store, job.resources) for job in jobs}) > 1:
        raise InputError(f"{path}: all runs need the same store and resources; use `settings`")
    return Study(config, job_variants)


def _iter_job_variants(
    study: StudyConfig, study_directory: Path, overrides: Sequence[str], *, has_seed_override: bool
) -> Iterator[JobVariant]:
    trial_count = 0
    study_scope, study_keys = _VariantScope(study.seeds).apply_entry(study.settings, "settings")
    for name, variant in itertools.product(study.jobs, study.variants):
        scope, job_keys = study_scope.apply_entry(study.jobs[name], f"jobs.{name}")
        scope, variant_keys = scope.apply_entry(
            study.variants[variant] or {}, f"variants.{variant}"
        )
        variant_jobs = scope.jobs if "jobs" in (study.variants[variant] or ()) else study.jobs
        _require_known_names(f"variants.{variant}.jobs", variant_jobs, study.jobs)
        is_job_selected = not study.only.jobs or name in study.only.jobs
        is_variant_selected = not study.only.variants or variant in study.only.variants
        if name not in variant_jobs or not is_job_selected or not is_variant_selected:
            continue
        entry = scope.jobs[name] if isinstance(scope.jobs, dict) else {}
        scope, job_variant_keys = scope.apply_entry(entry, f"variants.{variant}.jobs.{name}")
        if not scope.file:
            raise InputError(f"jobs.{name} needs a job file, under `file`")
        seeds = tuple(dict.fromkeys(study.seeds if has_seed_override else scope.seeds))
        trial_count += len(seeds)
        if trial_count > MAX_TRIALS:
            raise InputError(f"it is over the limit of {MAX_TRIALS:,} runs")
        try:
            job_path = study_directory / scope.file
            job = create_job(
                job_path,
                read_yaml_mapping(job_path),
                overrides,
                [study_keys, job_keys, variant_keys, job_variant_keys],
            )
        except InputError as error:
            raise InputError(f"the variant {variant} of {error}") from None
        if job.kind != "explain":
            raise InputError(f"jobs.{name}: a study takes jobs of the kind 'explain'")
        if job.teacher.is_enabled:
            raise InputError(
                f"jobs.{name}: a study has no teacher; run dinex annotate, and use its output"
            )
        if job.tracking.report_to:
            raise InputError(f"jobs.{name}: a study has no tracking; set tracking.report_to=[]")
        yield JobVariant(name, variant, job, seeds)


def _check_names(study: StudyConfig) -> None:
    for section, names in (("jobs", study.jobs), ("variants", study.variants)):
        for name in names:
            if not _NAME_PATTERN.fullmatch(name):
                raise InputError(f"{section}: {name!r} may have only letters, digits and + . _ -")
        if len(set(map(str.casefold, names))) < len(names):
            raise InputError(f"{section}: two names differ only in case")
    for key, referenced_names in (("average", study.average), ("only.jobs", study.only.jobs)):
        _require_known_names(key, referenced_names, study.jobs)
    for key, referenced_names in {
        "baselines": study.baselines,
        "only.variants": study.only.variants,
        "faithfulness.variants": study.faithfulness.variants,
        "reader.variants": study.reader.variants,
        "judge.pairs": tuple(name for pair in study.judge.pairs for name in pair),
    }.items():
        _require_known_names(key, referenced_names, study.variants)


def _require_known_names(key: str, names: Iterable[str], known_names: Mapping[str, Any]) -> None:
    for name in names:
        if name not in known_names:
            raise InputError(f"{key}: {name!r} is not one of {', '.join(known_names)}")
