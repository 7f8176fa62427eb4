"""SVG against a mock of each kind of reasoning model and provider."""

import json
import sys
from pathlib import Path

import pytest
from support.language_models import read_added, read_rejected, run_svg
from support.mock_endpoint import (
    EXHAUSTED_RESPONSES,
    MESSAGE_FORMATS,
    ROW_REJECTIONS,
    TEXT_FORMATS,
    MockEndpoint,
    create_completion,
    create_error,
    create_response,
    create_rewrite,
)
from support.samples import create_fact_rows, read_jsonl

from dinex.errors import RunError

ROWS = create_fact_rows(4)
EXPECTED = [create_rewrite(row["explanation"]) for row in ROWS]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_reasoning_and_end_tokens_are_stripped(name):
    with MockEndpoint(
        lambda _, text: create_completion(TEXT_FORMATS[name].format(create_rewrite(text)))
    ) as server:
        run_svg(server)
    assert read_added() == EXPECTED


@pytest.mark.parametrize("name", MESSAGE_FORMATS)
def test_message_text_is_read_without_its_reasoning(name):
    with MockEndpoint(
        lambda _, text: create_response(MESSAGE_FORMATS[name](create_rewrite(text)))
    ) as server:
        run_svg(server, "resources.patience=1")
    assert read_added() == EXPECTED


def test_tags_in_the_source_text_stay_text():
    rows = [{"explanation": "The page has a <think> tag and a stray </s> in its title."}]
    with MockEndpoint(
        lambda _, text: create_completion(f"<think>Plan.</think>{create_rewrite(text)}")
    ) as server:
        run_svg(server, rows=rows)
    assert read_added() == [create_rewrite(rows[0]["explanation"])]


@pytest.mark.parametrize(("template", "reason"), [("<think>{}", "empty"), ("<|tool|>{}", "markup")])
def test_unparsable_markup_rejects_its_row(template, reason):
    responses = {ROWS[1]["explanation"]: create_completion(template.format(EXPECTED[1]))}
    with MockEndpoint(lambda _, text: responses.get(text)) as server:
        run_svg(server)
    assert read_rejected() == {"r1": reason}


@pytest.mark.parametrize("name", EXHAUSTED_RESPONSES)
def test_token_limit_increases_when_spent_on_reasoning(name):
    def check_body(body):
        return EXHAUSTED_RESPONSES[name] if body["max_tokens"] < 1000 else None

    with MockEndpoint(check_body=check_body) as server:
        run_svg(server)
    assert read_added() == EXPECTED
    assert {request["body"]["max_tokens"] for request in server.requests} == {96, 96 + 4096}


def test_reasoning_that_the_servers_template_opened_gets_more_tokens():
    def check_body(body):
        return create_completion("Okay, the user", "length") if body["max_tokens"] < 1000 else None

    def respond_with_reasoning(_number, text):
        return create_completion(f"Okay, the user wants a rewrite.</think>{create_rewrite(text)}")

    with MockEndpoint(respond_with_reasoning, check_body) as server:
        run_svg(server)
    assert read_added() == EXPECTED


def test_reasoning_is_disabled_after_detection():
    def check_body(body):
        is_disabled = body.get("chat_template_kwargs", {}).get("enable_thinking") is False
        return None if is_disabled else EXHAUSTED_RESPONSES["open block"]

    with MockEndpoint(check_body=check_body) as server:
        run_svg(server)
    assert read_added() == EXPECTED


def test_reasoning_switch_is_dropped_where_it_is_rejected():
    def check_body(body):
        if "chat_template_kwargs" in body:
            return create_error(400, "Invalid request.")
        return EXHAUSTED_RESPONSES["open block"] if body["max_tokens"] < 1000 else None

    with MockEndpoint(check_body=check_body) as server:
        run_svg(server)
    assert read_added() == EXPECTED


@pytest.mark.parametrize(
    "rejected_names",
    [
        ["temperature"],
        ["top_p"],
        ["seed"],
        ["max_tokens"],
        ["max_tokens", "max_completion_tokens", "temperature", "top_p", "seed"],
    ],
)
def test_only_rejected_parameters_are_dropped(rejected_names):
    def check_body(body):
        errors = (
            create_error(400, f"Unsupported: '{name}'") for name in rejected_names if name in body
        )
        return next(errors, None)

    with MockEndpoint(check_body=check_body) as server:
        run_svg(server, "per_row=2")
    assert read_added() == EXPECTED
    limit_name = "max_completion_tokens" if "max_tokens" in rejected_names else "max_tokens"
    expected_names = {"model", "messages", "temperature", "top_p", "seed", limit_name}
    assert set(server.requests[-1]["body"]) == expected_names - set(rejected_names)


def test_extra_body_is_sent_and_is_part_of_the_key():
    overrides = ["reasoning_effort=low", "temperature=null", "options.top_k=5", "echo=false"]
    with MockEndpoint() as server:
        run_svg(server)
        run_svg(server, *(f"endpoint.extra_body.{override}" for override in overrides))
    assert len(server.requests) == 2 * len(ROWS)
    assert server.requests[-1]["body"] | {"messages": None} == {
        "model": "mock",
        "messages": None,
        "max_tokens": 96,
        "reasoning_effort": "low",
        "options": {"top_k": 5},
        "echo": False,
    }


@pytest.mark.parametrize("name", ROW_REJECTIONS)
def test_rejected_row_is_named_and_the_others_finish(name):
    response, reason = ROW_REJECTIONS[name]
    rows = create_fact_rows(4)
    rows[2]["explanation"] = "The first sentence is fine. The second one is forbidden."
    with MockEndpoint(lambda _, text: response if "forbidden" in text else None) as server:
        console_text = run_svg(server, "resources.patience=1", rows=rows)
    assert read_added() == EXPECTED[:2] + EXPECTED[3:]
    (rejected,) = read_jsonl(Path("out.jsonl.report/rejected.jsonl"))
    assert (rejected["source_id"], rejected["reason"]) == ("r2", reason) and rejected["detail"]
    assert "id r2." in console_text
    assert all(request["body"]["temperature"] == 0 for request in server.requests)


def test_many_filtered_rows_do_not_stop_the_others():
    rows, (response, _) = create_fact_rows(20), ROW_REJECTIONS["azure"]
    filtered_texts = {row["explanation"] for row in rows[1:]}
    with MockEndpoint(lambda _, text: response if text in filtered_texts else None) as server:
        run_svg(server, rows=rows)
    assert read_added() == EXPECTED[:1] and len(read_rejected()) == 19


@pytest.mark.parametrize("status", [400, 403])
def test_error_for_every_prompt_ends_the_run_and_caches_nothing(status):
    with MockEndpoint(lambda *_: create_error(status, "No access to this model.")) as server:
        with pytest.raises(RunError, match="No access to this model"):
            run_svg(server)
        server.fault = lambda *_: None
        run_svg(server)
    assert read_added() == EXPECTED


@pytest.mark.parametrize(
    "response", [create_error(429, "See billing.", code="insufficient_quota"), (402, {}, "")]
)
def test_exhausted_quota_is_not_retried(response):
    with MockEndpoint(lambda *_: response) as server, pytest.raises(RunError, match="out of quota"):
        run_svg(server, "resources.patience=2", rows=ROWS[:1])
    assert len(server.requests) == 1


def test_missing_finish_reason_is_accepted():
    def omit_finish_reason(_number, text):
        return 200, {}, json.dumps({"choices": [{"message": {"content": create_rewrite(text)}}]})

    with MockEndpoint(omit_finish_reason) as server:
        run_svg(server, "resources.patience=1")
    assert read_added() == EXPECTED


def test_changed_reported_model_is_not_mixed_with_cached_completions():
    def serve_model(name):
        return lambda _, text: create_response({"content": f"{name} {text}"}, model=name)

    with MockEndpoint(serve_model("Old")) as server:
        run_svg(server)
        server.fault = serve_model("New")
        with pytest.raises(RunError, match=r"'New'.*'Old'.*augment.svg.endpoint.revision"):
            run_svg(server, rows=create_fact_rows(5))
        run_svg(server, "endpoint.revision=2")
        assert {text.split()[0] for text in read_added()} == {"New"}
        run_svg(server, "endpoint.allow_model_change=true", rows=create_fact_rows(5))
    assert len(read_added()) == 5


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (create_completion("Indeed the", "length"), "4 cut off.*augment.svg.max_new_tokens"),
        (create_completion(""), "4 empty"),
        (EXHAUSTED_RESPONSES["open block"], "4 reasoning limit.*augment.svg.max_reasoning_tokens"),
        (ROW_REJECTIONS["refusal"][0], "4 content filter.*I cannot"),
    ],
)
def test_no_usable_completion_is_an_error_and_is_not_cached(response, cause):
    with MockEndpoint(lambda *_: response) as server:
        with pytest.raises(RunError, match=cause):
            run_svg(server)
        assert not Path("out.jsonl").exists()
        server.fault = lambda *_: None
        run_svg(server)
    assert read_added() == EXPECTED


def rewrite_store_as_version_0_3(old_text, new_text):
    """Replace text in every stored result, and remove what version 0.3.0 did not write."""
    for path in list(Path("runs/store/v1").rglob("*")):
        if path.is_file() and "checksums" in str(path):
            path.unlink()
        elif path.is_file() and path.suffix in (".json", ".jsonl"):
            content = path.read_text().replace(', "detail": null', "")
            content = content.replace(', "failed_ids": {}', "")
            path.write_text(content.replace(old_text, new_text))


@pytest.mark.parametrize(("prefix", "request_count"), [("<think></think>Indeed", 8), ("Indeed", 4)])
def test_stored_results_are_generated_again_only_if_they_hold_tags(prefix, request_count):
    with MockEndpoint() as server:
        run_svg(server)
        rewrite_store_as_version_0_3("Indeed", prefix)
        run_svg(server)
        run_svg(server)
    assert read_added() == EXPECTED
    assert len(server.requests) == request_count
