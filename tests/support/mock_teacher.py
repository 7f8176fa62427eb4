"""A scripted teacher behind the mock endpoint, and `dinex annotate` in this process."""

import json
from pathlib import Path

import pytest

from dinex.config.loader import create_annotate_job
from dinex.data.splits import DataConfig
from dinex.workflows.run import run_job
from support.executors import force_in_process
from support.mock_endpoint import MockEndpoint, create_response
from support.samples import read_jsonl, write_jsonl

USAGE = {"prompt_tokens": 100, "completion_tokens": 10}
REASONS = {
    "delivery": "Couriers carry goods between towns.",
    "billing": "Banks move money between accounts.",
}
JUSTIFICATION = "Support teams file such requests under that heading."


def create_ticket_rows(count, *, labelled=True):
    """Return `count` records with distinct texts, whose labels the teacher gives too."""
    rows = []
    for index in range(count):
        subject, label = [("parcel", "delivery"), ("invoice", "billing")][index % 2]
        row = {"id": f"r{index}", "text": f"Where is {subject} {index}?"}
        rows.append(row | {"label": label} if labelled else row)
    return rows


def create_teacher_response(_request_number, text):
    content = JUSTIFICATION
    if "Options: " in text:
        label = "delivery" if "parcel" in text else "billing"
        content = f"{REASONS[label]}\nAnswer: {label}"
    return create_response({"content": content}, usage=USAGE)


def run_annotate(server, rows, *overrides, dry_run=False):
    """Annotate `rows`, or the file that they name, in the working directory."""
    name = rows if isinstance(rows, str) else write_jsonl(Path("in.jsonl"), rows).name
    overrides = [f"endpoint.url={server.url}", "model=mock", *overrides]
    job = create_annotate_job(DataConfig(train=name), "out.jsonl", overrides)
    return run_job(job, dry_run=dry_run)


def read_output(name="out.jsonl"):
    return read_jsonl(Path(name))


def read_summary():
    return json.loads(Path("out.jsonl.report/metrics.json").read_text())["annotation"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    force_in_process(monkeypatch)
    with MockEndpoint(create_teacher_response) as endpoint:
        yield endpoint
