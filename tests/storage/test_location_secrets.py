"""A credential in a location is rejected, and appears in no message."""

import json
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dinex
from dinex.config.loader import create_augment_job, create_inference_job
from dinex.data.splits import DataConfig
from dinex.errors import InputError
from dinex.storage.filesystem import has_secret
from dinex.workflows.job_files import load_job, load_study

SECRET = "hunter2"
LOCATION = f"s3://KEY:{SECRET}/def@bucket/x"


def assert_rejected(function, *arguments):
    with pytest.raises(InputError) as raised:
        function(*arguments)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.fixture
def job_path(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {dataset: demo}")
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(
    "location",
    [
        LOCATION,
        f"s3://KEY:123/{SECRET}@bucket/x",
        f"s3://KEY:{SECRET}?a#b@bucket/x",
        f"s3://KEY%3A{SECRET}@bucket/x",
        f"https://{SECRET}@host/x",
        f"s3://bucket/x?secret_key={SECRET}",
        f"s3://bucket/x?endpoint_override=user:{SECRET}@host",
        f"abfs://container@account.dfs.core.windows.net/x?sv=1&sig={SECRET}",
        f"https://host/x.csv?X-Amz-Signature={SECRET}",
    ],
)
def test_store_with_credential_is_rejected(job_path, location):
    assert_rejected(load_job, job_path, [f"store={location}"])


@given(st.text(min_size=1))
def test_any_password_is_detected(password):
    assert has_secret(f"s3://KEY:{password}@bucket/x")


@pytest.mark.parametrize(
    "location",
    [
        "s3://bucket/2026-01-01T10:00/user@example.org/x",
        "s3://bucket/x?endpoint_override=localhost:9000&scheme=http&region=eu-west-1",
        "hf://datasets/owner/name@revision/train.csv",
        "hdfs://user@host:8020/a@b",
        "abfs://container@account.dfs.core.windows.net/x?credential_kind=cli",
        "gs://anonymous@bucket/x",
        "runs/a:b@c",
    ],
)
def test_location_without_credential_is_accepted(job_path, location):
    assert load_job(job_path, [f"store={location}"]).store == location


@pytest.mark.parametrize(
    "override",
    [
        f"predictor.model={LOCATION}",
        f"augment.rep.wordnet={LOCATION}",
        f"augment.sss.files=['{LOCATION}']",
        f"data={LOCATION}",
        f"seed={LOCATION}",
        f"{LOCATION}?region=eu",
        LOCATION,
    ],
)
def test_credential_in_any_override_is_rejected(job_path, override):
    assert_rejected(load_job, job_path, [override])
    assert_rejected(create_inference_job, "out.csv", "store", [override])
    assert_rejected(
        create_augment_job, DataConfig(train="rows.csv"), "eda", "out.csv", [], [override]
    )


def test_duplicate_key_error_omits_values(job_path):
    job_path.write_text(f"store: {LOCATION}\nstore: other\n")
    assert_rejected(load_job, job_path)


def test_credential_in_unselected_study_variant_is_rejected(job_path):
    variants = {"public": {}, "private": {"data.test": LOCATION}}
    study = {"jobs": {"demo": "job.yaml"}, "variants": variants, "only": {"variants": ["public"]}}
    job_path.with_name("study.yaml").write_text(json.dumps(study))
    assert_rejected(load_study, job_path.with_name("study.yaml"))


def test_model_location_with_credential_is_rejected():
    assert_rejected(dinex.load, f"file://KEY:{SECRET}/def@localhost/model")
