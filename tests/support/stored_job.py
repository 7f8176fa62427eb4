"""A job whose artifacts are all cached in a released version's store, so it runs without Ray."""

import shutil
import sys
from pathlib import Path

import pytest

from dinex.config.loader import create_augment_job
from dinex.data.splits import DataConfig
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job
from support.executors import force_in_process
from support.mock_s3 import ENVIRONMENT, MockS3
from support.samples import FIXTURES

# The changelog's upgrade steps. The stored job has its own generator.share.
DEFAULTS_BEFORE_0_5 = ("check.model=null", "predictor.calibrate=false", "predictor.baseline=false")
STORED_SETTINGS = (
    *("predictor.kind=eap", "predictor.perturbation.probability=0.1"),
    *DEFAULTS_BEFORE_0_5,
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Change into a copy of the directory that contains job.yaml, its models and its store."""
    directory = shutil.copytree(FIXTURES / "store-v1", tmp_path / "project")
    monkeypatch.chdir(directory)
    monkeypatch.setitem(sys.modules, "ray", None)
    force_in_process(monkeypatch)
    return directory


@pytest.fixture
def s3(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with MockS3() as server:
        yield server


def run_stored_job(*overrides, path="job.yaml", dry_run=False):
    return run_job(load_job(Path(path), [*STORED_SETTINGS, *overrides]), dry_run=dry_run)


def run_eda(output, *overrides, dry_run=False):
    """Run `dinex augment rows.jsonl --method eda`."""
    job = create_augment_job(DataConfig(train="rows.jsonl"), "eda", output, [], overrides)
    return run_job(job, dry_run=dry_run)


def read_files(directory):
    """Return the content of each file below `directory` that is not hidden, by relative name."""
    paths = {path.relative_to(directory).as_posix(): path for path in Path(directory).rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path.is_file() and "/." not in f"/{name}"
    }


def write_file(path, text="the user's own"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)
