"""Build the bundle that `dinex submit` uploads: this package, the job and its local inputs."""

import dataclasses
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dinex.config.job import JobConfig
from dinex.config.loader import apply_overrides, to_yaml
from dinex.config.study import TrialFilter
from dinex.data.formats.readers import is_data_file
from dinex.data.sources.files import glob_local_paths, resolve_input_files
from dinex.data.sources.registry import is_under_root
from dinex.errors import InputError
from dinex.models.manifest import MANIFEST_FILE
from dinex.models.sources import MODEL_FILE_PATTERNS
from dinex.storage.filesystem import is_uri
from dinex.workflows.job_files import LoadedStudy
from dinex.workflows.job_outputs import format_source_comment, get_job_source

JOB_ENTRYPOINT = "python -m dinex run job.yaml"
STUDY_ENTRYPOINT = "python -m dinex study study.yaml"
MAX_BUNDLE_BYTES = 100_000_000
_PACKAGE_FILES = ("**/*.py", "reports/templates/*", "data/bundled/*.jsonl")


def write_bundle(job: JobConfig, bundle_directory: Path) -> None:
    """Write `job`, its local inputs and this package to `bundle_directory`.

    Files are selected individually, so unrelated files in the same directories are not uploaded.
    """
    require_persistent_storage(output=job.output, store=job.store)
    text = format_source_comment(get_job_source(job)) + to_yaml(
        relocate_job_inputs(job, BundleInputs(bundle_directory))
    )
    (bundle_directory / "job.yaml").write_text(text, encoding="utf-8")
    copy_package(bundle_directory)


def require_persistent_storage(**locations: str) -> None:
    """Reject a relative path among `locations`, which are keyed by job key."""
    for key, location in locations.items():
        if not is_uri(location) and not Path(location).is_absolute():
            raise InputError(
                f"{key}={location} is a relative path in the job's temporary working directory, "
                "and would be deleted with it; use an s3:// URI or a shared absolute path"
            )


def relocate_job_inputs(job: JobConfig, inputs: BundleInputs) -> JobConfig:
    """Add the local inputs of `job` to `inputs`, and return the job with their bundled paths."""
    data, sss = job.data, job.augment.sss
    changes: dict[str, object] = {
        key: inputs.add_file(key, name) for key, name in job.get_data_files().items()
    }
    auxiliary_datasets = sss.datasets if "sss" in job.augment.methods else ()
    changes["data.root"] = inputs.add_datasets(
        data.root, [*filter(None, [data.dataset]), *auxiliary_datasets]
    )
    changes["augment.sss.files"] = [
        inputs.add_file("augment.sss.files", name) for name in sss.files
    ]
    wordnet = job.augment.rep.wordnet
    changes["augment.rep.wordnet"] = inputs.add_directory(
        "augment.rep.wordnet", wordnet, "data.*", "*.exc"
    )
    network_patterns = (f"*/{pattern}" for pattern in MODEL_FILE_PATTERNS)
    changes["start_from"] = inputs.add_directory(
        "start_from", job.start_from, MANIFEST_FILE, *network_patterns, "*/*.safetensors"
    )
    return apply_overrides(job, changes | inputs.add_models(job.get_model_names()))


def copy_package(bundle_directory: Path) -> None:
    """Copy this package's source, templates and bundled data to `bundle_directory`."""
    package = Path(__file__).parents[1]
    _copy_files(_list_matching_files(package, _PACKAGE_FILES), package, bundle_directory / "dinex")


@dataclasses.dataclass
class BundleInputs:
    """Copies inputs to the directory `bundle`, up to MAX_BUNDLE_BYTES in total.

    Each method takes a location `name` and its job `key`, for error messages, and returns the
    location to use on the cluster.
    """

    bundle: Path
    byte_count: int = 0
    bundled_paths: dict[tuple[Path, ...], str] = dataclasses.field(default_factory=dict)
    """Avoids duplicate copies, since a study's jobs share most inputs."""

    def add_models(self, names: Mapping[str, str | None]) -> dict[str, object]:
        """Bundle the local directories among `names`, and return their new paths by job key."""
        local_models = {
            key: name for key, name in names.items() if name and Path(name).expanduser().is_dir()
        }
        return {
            key: self.add_directory(key, name, *MODEL_FILE_PATTERNS)
            for key, name in local_models.items()
        }

    def add_file(self, key: str, name: str | None) -> str | None:
        """Bundle a data file, or the data files of a directory or glob pattern."""
        if name and not is_uri(name) and (expansion := _expand_location(name)):
            parent, files = expansion
            bundled_path = self._add_files(key, name, files, parent)
            return f"{bundled_path}/**/*.*" if bundled_path else name
        if not name or not (path := self._resolve_local_path(key, name)):
            return name
        if not _can_bundle(path):
            raise InputError(f"{key}={name} is not a data file, and is not shipped")
        files = [path]
        # ComVE keeps its labels and explanations in sibling files of its statements.
        if "subtaskA" in path.name:
            files.extend(path.parent.glob("subtask[AC]_*answers*.csv"))
        bundled_path = self._add_files(key, name, files, path.parent)
        return f"{bundled_path}/{path.name}" if bundled_path else name

    def add_directory(self, key: str, name: str | None, *patterns: str) -> str | None:
        """Bundle the files of a directory that match the glob `patterns`."""
        if not name or not (path := self._resolve_local_path(key, name)):
            return name
        return self._add_files(key, name, _list_matching_files(path, patterns), path) or name

    def add_datasets(self, root: str | None, names: Iterable[str]) -> str | None:
        """Bundle the files of the datasets `names` that are stored under `root`."""
        local_names = filter(is_under_root, names)
        patterns = (f"{name}/**/*{suffix}" for name in local_names for suffix in (".csv", ".jsonl"))
        return self.add_directory("data.root", root, *patterns)

    def _resolve_local_path(self, key: str, name: str) -> Path | None:
        """Return None for a URI, or a missing absolute path, which is assumed to be remote."""
        path = Path(name).expanduser()
        if is_uri(name) or (Path(name).is_absolute() and not path.exists()):
            return None
        if not path.exists():
            raise InputError(f"{key}: there is no {name}")
        return path

    def _add_files(self, key: str, name: str, files: list[Path], parent: Path) -> str | None:
        """Copy `files`, relative to `parent`. Return None if an absolute `name` is too large."""
        if existing_path := self.bundled_paths.get(cache_key := (parent, *files)):
            return existing_path
        added_bytes = sum(file.stat().st_size for file in files)
        if self.byte_count + added_bytes > MAX_BUNDLE_BYTES:
            if Path(name).is_absolute():
                return None
            raise InputError(
                f"{key}={name} brings the inputs over the {MAX_BUNDLE_BYTES / 1e6:.0f} MB upload "
                "limit; put it on an object store, or give its absolute path on the cluster"
            )
        self.byte_count += added_bytes
        bundled_path = self.bundled_paths[cache_key] = f"./inputs/{len(self.bundled_paths) + 1}"
        _copy_files(files, parent, self.bundle / bundled_path)
        return bundled_path


def _can_bundle(path: Path) -> bool:
    return is_data_file(path) and not path.resolve().name.startswith(".env")


def _expand_location(name: str) -> tuple[Path, list[Path]] | None:
    """Return the common parent and the files of a directory or glob pattern, else None."""
    matches = glob_local_paths(name)
    if not matches or (matches == [Path(name).expanduser()] and not matches[0].is_dir()):
        return None
    files = [file.absolute() for file in resolve_input_files(name)]
    for file in files:
        if not _can_bundle(file):
            raise InputError(
                f"{name} matches {file.name}, which is not a data file, and is not shipped"
            )
    files = [Path(os.path.normpath(file)) for file in files]
    return Path(os.path.commonpath([file.parent for file in files])), files


def _list_matching_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    matches = {file for pattern in patterns for file in directory.glob(pattern) if file.is_file()}
    return sorted(
        file
        for file in matches
        if not any(part.startswith(".") for part in file.relative_to(directory).parts)
        and not file.resolve().name.startswith(".env")
    )


def _copy_files(files: Iterable[Path], parent: Path, destination: Path) -> None:
    for file in files:
        (destination / file.relative_to(parent)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination / file.relative_to(parent))


def write_study_bundle(study: LoadedStudy, bundle_directory: Path) -> None:
    """Write `study`, one job file per job variant, their inputs and this package."""
    config, inputs = study.config, BundleInputs(bundle_directory)
    require_persistent_storage(output=config.output, store=study.job_variants[0].job.store)
    # A variant that `only` excludes stays, with no jobs, since other keys may refer to it.
    variants: dict[str, Any] = {name: {"jobs": {}} for name in config.variants}
    for index, job_variant in enumerate(study.job_variants):
        (bundle_directory / f"{index}.yaml").write_text(
            to_yaml(relocate_job_inputs(job_variant.job, inputs)), encoding="utf-8"
        )
        variants[job_variant.variant]["jobs"][job_variant.name] = {
            "file": f"{index}.yaml",
            "seeds": job_variant.seeds,
        }
    models = {
        "judge.model": config.judge.model,
        "reader.model": config.reader.model,
        "faithfulness.simulator": config.faithfulness.simulator,
    }
    annotation_files = [inputs.add_file("judge.sheets", name) for name in config.judge.sheets]
    relocated_config = apply_overrides(
        config, inputs.add_models(models) | {"judge.sheets": annotation_files}
    )
    jobs: dict[str, Any] = dict.fromkeys(config.jobs, "")
    relocated_config = dataclasses.replace(
        relocated_config, jobs=jobs, settings={}, variants=variants, only=TrialFilter()
    )
    text = format_source_comment(study.source) + to_yaml(relocated_config)
    (bundle_directory / "study.yaml").write_text(text, encoding="utf-8")
    copy_package(bundle_directory)
