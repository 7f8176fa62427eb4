"""The JSON Schema that `init` links, against the shipped jobs."""

from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from dinex.config.json_schema import create_job_schema
from dinex.config.loader import read_yaml_mapping

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture(scope="module")
def validator():
    Draft202012Validator.check_schema(schema := create_job_schema())
    return Draft202012Validator(schema)


def test_every_shipped_job_is_valid(validator):
    paths = [path for path in JOBS.rglob("*.yaml") if path.parent.name != "studies"]
    assert len(paths) > 10
    for path in paths:
        validator.validate(read_yaml_mapping(path))


@pytest.mark.parametrize(
    "job", [{"generator": {"modle": "x"}}, {"kind": "train"}, {"resources": {"zero": 4}}]
)
def test_invalid_job_is_rejected(validator, job):
    assert not validator.is_valid(job)
