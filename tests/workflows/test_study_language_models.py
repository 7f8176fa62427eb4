"""A study's judge and reader behind mock endpoints, with tiny models trained in this process."""

import json
import re
import sys
from pathlib import Path

import pytest
from support.executors import force_in_process
from support.mock_endpoint import (
    EXHAUSTED_RESPONSES,
    ROW_REJECTIONS,
    MockEndpoint,
    create_completion,
)
from support.samples import FIXTURES, create_fact_rows, write_jsonl

from dinex.errors import InputError, RunError
from dinex.workflows.job_files import load_study
from dinex.workflows.study import runner

pytestmark = pytest.mark.slow

ROWS = create_fact_rows(24)
TEST_ROWS = ROWS[20:]


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    splits = {"train": ROWS[:16], "validation": ROWS[16:20], "test": TEST_ROWS}
    job = {
        "data": {
            name: str(write_jsonl(directory / f"{name}.jsonl", rows))
            for name, rows in splits.items()
        },
        "generator": {"model": str(FIXTURES / "model-format-1/generator"), "max_new_tokens": 4},
        "predictor": {"model": str(FIXTURES / "store-v1/bert"), "training": {"epochs": 1}},
    }
    study = {
        "jobs": {"facts": "job.yaml"},
        "variants": {"gold": {"predictor.explanations": "gold"}, "generated": {}},
        "judge": {"pairs": [["gold", "generated"]], "model": "mock"},
        "reader": {"model": "mock"},
        "at_once": 1,
    }
    (directory / "job.yaml").write_text(json.dumps(job))
    (directory / "study.yaml").write_text(json.dumps(study))
    return directory


@pytest.fixture(autouse=True)
def working_directory(study_directory, monkeypatch):
    monkeypatch.chdir(study_directory)
    monkeypatch.setitem(sys.modules, "ray", None)


def run_study(judge_server, *overrides, reader_server=None):
    """Return the content of metrics.json."""
    overrides = [f"judge.endpoint.url={judge_server.url}", *overrides]
    if reader_server:
        overrides += [f"reader.endpoint.url={reader_server.url}", "reader.variants=[gold]"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_in_process(monkeypatch)
        runner.run_study(load_study(Path("study.yaml"), overrides))
    return json.loads(Path("runs/study/metrics.json").read_text())


def prefer_gold(_request_number, prompt):
    first_explanation = re.search("Explanation 1: (.*)", prompt)[1]
    is_gold_first = any(row["explanation"] == first_explanation for row in TEST_ROWS)
    return create_completion(f"<think>Is it 1 or 2, or a tie?</think>{1 if is_gold_first else 2}")


def get_keys(server):
    return {request["key"] for request in server.requests}


def test_report_names_a_run_whose_augmenter_added_no_rows():
    with (
        MockEndpoint(prefer_gold) as judge,
        MockEndpoint(lambda _, text: create_completion(text)) as echo_server,
    ):
        overrides = ["model=mock", f"endpoint.url={echo_server.url}", "meaning.check=false"]
        overrides = [f"augment.svg.{override}" for override in overrides]
        run_study(judge, "augment.methods=[svg]", "augment.svg.ratio=1", *overrides)
    assert "generated/seed-0, svg added no rows" in Path("runs/study/report.md").read_text()


def test_reasoning_judge_retries_with_higher_token_limit():
    def check_body(body):
        return EXHAUSTED_RESPONSES["open block"] if body["max_tokens"] < 100 else None

    with MockEndpoint(prefer_gold, check_body) as server:
        (result,) = run_study(server)["judge"]
    assert (result["win"], result["unreadable"]) == (4, 0)


def test_judge_token_limit_can_be_set():
    with MockEndpoint(prefer_gold) as server:
        run_study(server, "judge.max_new_tokens=300")
    assert {request["body"]["max_tokens"] for request in server.requests} == {300}


def test_row_rejected_by_judge_is_reported_and_skipped():
    def reject_one_row(request_number, prompt):
        is_rejected = TEST_ROWS[0]["explanation"] in prompt
        return (
            ROW_REJECTIONS["openrouter"][0] if is_rejected else prefer_gold(request_number, prompt)
        )

    def accept_other_text(body):
        return (
            None if "Explanation 1" in body["messages"][0]["content"] else create_completion("Yes")
        )

    with MockEndpoint(reject_one_row, accept_other_text) as server:
        (result,) = run_study(server)["judge"]
    assert (result["win"], result["failed_ids"]) == (3, {"content_filter": ["r20"]})
    assert "id r20" in Path("runs/study/report.md").read_text()


def test_judge_without_any_completion_is_an_error_that_names_judge_keys():
    with MockEndpoint(lambda *_: EXHAUSTED_RESPONSES["open block"]) as server:
        with pytest.raises(RunError, match=r"judge\.max_reasoning_tokens"):
            run_study(server)
        server.fault = prefer_gold
        assert run_study(server)["judge"][0]["win"] == 4


def test_cached_incomplete_reasoning_is_regenerated():
    with MockEndpoint(prefer_gold) as server:
        previous_artifacts = set(Path("runs/store/v1").glob("replies-*"))
        run_study(server)
        (artifact_directory,) = set(Path("runs/store/v1").glob("replies-*")) - previous_artifacts
        (shard,) = artifact_directory.glob("shard-*")
        shard.write_text(json.dumps(["<think>\nFirst I compare"] * 8))
        for checksum in artifact_directory.glob("checksums/*"):
            checksum.unlink()
        assert run_study(server)["judge"][0]["win"] == 4


def test_default_key_is_sent_to_neither_of_two_providers(monkeypatch):
    monkeypatch.setenv("DINEX_ENDPOINT_KEY", "for-the-judge")
    with (
        MockEndpoint(prefer_gold) as judge,
        MockEndpoint() as reader,
        pytest.raises(InputError, match="key_variable"),
    ):
        run_study(judge, reader_server=reader)
    assert not judge.requests and not reader.requests


@pytest.mark.parametrize(
    ("override", "reader_key"),
    [
        ("judge.endpoint.key_variable=DINEX_ENDPOINT_KEY", None),
        ("reader.endpoint.key_variable=DINEX_ENDPOINT_KEY_READER", "Bearer for-the-reader"),
    ],
)
def test_key_variable_selects_the_endpoint_key(monkeypatch, override, reader_key):
    monkeypatch.setenv("DINEX_ENDPOINT_KEY", "for-the-judge")
    monkeypatch.setenv("DINEX_ENDPOINT_KEY_READER", "for-the-reader")
    with MockEndpoint(prefer_gold) as judge, MockEndpoint() as reader:
        run_study(judge, override, reader_server=reader)
    assert (get_keys(judge), get_keys(reader)) == ({"Bearer for-the-judge"}, {reader_key})


def test_default_key_serves_one_endpoint_in_two_roles(monkeypatch):
    monkeypatch.setenv("DINEX_ENDPOINT_KEY", "only-key")
    with MockEndpoint(lambda *_: create_completion("a")) as server:
        metrics = run_study(server, reader_server=server)
    assert get_keys(server) == {"Bearer only-key"}
    assert [result["accuracy"] for result in metrics["reader"]] == [0.5, 0.5]
