"""The bundle that `dinex submit` uploads, and the storage locations that a cluster run rejects."""

import pytest
from support.samples import create_fact_rows, write_jsonl

from dinex.errors import InputError
from dinex.runtime.job_client import JobSubmission
from dinex.runtime.storage_checks import check_shared_storage
from dinex.workflows import submit
from dinex.workflows.job_files import load_job
from dinex.workflows.submit import write_bundle

REMOTE_OVERRIDES = ["output=s3://bucket/out", "store=s3://bucket/store"]


@pytest.fixture
def create_bundle(tmp_path, monkeypatch):
    project_directory = tmp_path / "home"
    for directory in ("model", "sets/obqa", "sets/ecqa"):
        (project_directory / directory).mkdir(parents=True)
    monkeypatch.chdir(project_directory)
    for name in (".env", "model/.env", "model/.secret.json", "notes.txt", "model/pickle.bin"):
        (project_directory / name).write_text("SECRET=1")
    (project_directory / "model/config.json").write_text("{}")
    (project_directory / "link.csv").symlink_to(".env")
    for name in ("rows.jsonl", "sets/obqa/train_complete.jsonl", "sets/ecqa/unused.jsonl"):
        write_jsonl(project_directory / name, create_fact_rows(3))
    (project_directory / "job.yaml").write_text("data: {train: rows.jsonl}")

    def write_job_bundle(*overrides):
        (tmp_path / "bundle").mkdir()
        write_bundle(load_job(project_directory / "job.yaml", overrides), tmp_path / "bundle")
        return tmp_path / "bundle"

    return write_job_bundle


def test_bundle_contains_only_package_job_and_referenced_inputs(create_bundle):
    overrides = ["predictor.model=model", "data.root=sets", "data.test=/cluster/test.csv"]
    directory = create_bundle(
        *REMOTE_OVERRIDES, *overrides, "augment.methods=[sss]", "augment.sss.datasets=[obqa]"
    )
    files = {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}
    assert {name for name in files if not name.startswith("dinex/")} == {
        "job.yaml",
        "inputs/1/rows.jsonl",
        "inputs/2/obqa/train_complete.jsonl",
        "inputs/3/config.json",
    }
    assert {"dinex/cli.py", "dinex/reports/templates/run.html"} <= files
    job = load_job(directory / "job.yaml")
    assert (job.data.train, job.data.test) == ("./inputs/1/rows.jsonl", "/cluster/test.csv")
    assert (job.data.root, job.predictor.model) == ("./inputs/2", "./inputs/3")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (REMOTE_OVERRIDES[:1], "store=runs/store .* deleted with it"),
        (REMOTE_OVERRIDES[1:], "output=runs/job .* deleted with it"),
        ([*REMOTE_OVERRIDES, "data.test=.env"], "is not shipped"),
        ([*REMOTE_OVERRIDES, "data.test=link.csv"], "is not shipped"),
        ([*REMOTE_OVERRIDES, "data.test=missing.csv"], "there is no missing.csv"),
        ([*REMOTE_OVERRIDES, "data.test=sets/ecqa/unused.jsonl"], "object store"),
        ([*REMOTE_OVERRIDES, "store=s3://name:hunter2@bucket/store"], "no password"),
    ],
)
def test_bundle_rejects_invalid_or_sensitive_paths(create_bundle, monkeypatch, overrides, message):
    monkeypatch.setattr(submit, "MAX_BUNDLE_BYTES", 500)
    with pytest.raises(InputError, match=message) as raised:
        create_bundle(*overrides)
    assert "hunter2" not in str(raised.value)


def test_submission_rejects_non_dashboard_address(tmp_path):
    with pytest.raises(InputError, match="URL of Ray's dashboard"):
        JobSubmission("127.0.0.1:6379", tmp_path, "true")


def test_storage_check_rejects_pod_local_disk(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with pytest.raises(InputError, match="on the pod's ephemeral disk"):
        check_shared_storage(None, {"output": "/results"}, {})
