import time
from email.utils import formatdate

import pytest
from support.mock_endpoint import MockEndpoint, create_completion, create_rewrite

from dinex.config.loader import create_augment_job
from dinex.data.schema import Completion
from dinex.data.splits import DataConfig
from dinex.engines.base import Instruction, Sampling
from dinex.engines.endpoint_config import KEY_VARIABLE, EndpointConfig
from dinex.engines.openai_engine import OpenAiEngine
from dinex.errors import InputError, RunError

TEXTS = [f"Fact {number} holds." for number in range(12)]
EXPECTED = [Completion(create_rewrite(text)) for text in TEXTS]
INSTRUCTION = Instruction("Reword", (("a", "b"),))
KEY = "sk-not-a-real-key"


def generate_completions(
    server, texts=TEXTS, stall_timeout_seconds=10, sampling=None, **endpoint_options
):
    engine = OpenAiEngine(
        "served", EndpointConfig(server.url, **endpoint_options), stall_timeout_seconds
    )
    return engine.generate(texts, 20, INSTRUCTION, sampling)


def test_concurrency_is_bounded_and_completion_order_is_preserved():
    with MockEndpoint(lambda number, _: time.sleep(0.1 * (number % 3))) as server:
        assert generate_completions(server, concurrency=4) == EXPECTED
    assert server.max_active_count in (3, 4)
    first_request = next(request for request in server.requests if request["text"] == TEXTS[0])
    assert (first_request["path"], first_request["key"]) == ("/v1/chat/completions", None)
    assert [message["content"] for message in first_request["body"].pop("messages")] == [
        "Reword:\na",
        "b",
        f"Reword:\n{TEXTS[0]}",
    ]
    assert first_request["body"] == {"model": "served", "max_tokens": 20, "temperature": 0}


def test_sampling_sends_one_seed_per_row():
    with MockEndpoint() as server:
        generate_completions(server, sampling=Sampling(0.5, range(12)))
    seeds = {request["text"]: request["body"]["seed"] for request in server.requests}
    assert [seeds[text] for text in TEXTS] == list(range(12))


FAULTS = {
    "HTTP 429": lambda: (429, {}, "slow down"),
    "HTTP 500": lambda: (500, {}, "oops"),
    "a timeout": lambda: time.sleep(1.5),
    "no chat completion in HTTP 200$": lambda: (200, {}, ""),
    "no chat completion in HTTP 200 {": lambda: (200, {}, '{"choices": []}'),
    "RemoteProtocolError": lambda: (200, {"Content-Length": 500}, '{"choices": [{"mess'),
    "finish_reason='abort'": lambda: create_completion("Fact", "abort"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_transient_fault_is_retried_and_persistent_fault_is_reported(fault):
    with MockEndpoint(lambda number, _: FAULTS[fault]() if number in (1, 5) else None) as server:
        assert generate_completions(server, timeout=0.5) == EXPECTED
    with (
        MockEndpoint(lambda _, text: FAULTS[fault]() if text == TEXTS[3] else None) as server,
        pytest.raises(RunError, match=f"no usable response.*{fault}"),
    ):
        generate_completions(server, stall_timeout_seconds=0.4, timeout=0.5)


@pytest.mark.parametrize(
    "create_header", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)]
)
def test_retry_after_delays_all_requests(create_header):
    def inject_rate_limit(number, _):
        return (429, {"Retry-After": create_header()}, "") if number == 1 else time.sleep(0.2)

    with MockEndpoint(inject_rate_limit) as server:
        assert generate_completions(server, concurrency=2) == EXPECTED
    assert server.requests[2]["time"] - server.requests[0]["time"] >= 1


def test_retry_after_above_stall_timeout_fails_immediately():
    with (
        MockEndpoint(lambda *_: (429, {"Retry-After": "86400"}, "")) as server,
        pytest.raises(RunError, match="Retry-After 86400 s"),
    ):
        generate_completions(server, TEXTS[:1], stall_timeout_seconds=600)
    assert len(server.requests) == 1


def test_single_empty_or_truncated_completion_passes_and_many_empty_fail():
    responses = {TEXTS[0]: create_completion(None), TEXTS[1]: create_completion("Fact 1", "length")}
    with MockEndpoint(lambda _, text: responses.get(text)) as server:
        assert generate_completions(server) == [
            Completion(""),
            Completion("Fact 1", True),
            *EXPECTED[2:],
        ]
    with (
        MockEndpoint(lambda *_: create_completion("")) as server,
        pytest.raises(RunError, match="empty"),
    ):
        generate_completions(server)


@pytest.mark.parametrize("status", [400, 401, 403, 404, 307, 500])
def test_api_key_is_sent_and_redacted_from_errors(monkeypatch, status):
    monkeypatch.setenv(KEY_VARIABLE, KEY + "\n")
    with (
        MockEndpoint(lambda *_: (status, {"Location": "/else"}, f"{'x' * 280}{KEY}")) as server,
        pytest.raises(RunError, match=str(status)) as raised,
    ):
        generate_completions(server, TEXTS[:1], stall_timeout_seconds=0.1)
    assert {(request["key"], request["path"]) for request in server.requests} == {
        (f"Bearer {KEY}", "/v1/chat/completions")
    }
    assert KEY[:5] not in str(raised.value)


def test_openai_key_is_not_sent_to_other_hosts(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with MockEndpoint() as server:
        generate_completions(server, TEXTS[:1])
    assert server.requests[0]["key"] is None


@pytest.mark.parametrize("url", [f"http://me:{KEY}@h/v1", f"http://h/v1?key={KEY}", f"{KEY}/v1"])
def test_url_with_credentials_is_rejected_and_redacted(url):
    with pytest.raises(InputError, match=r"augment\.svg\.endpoint: url") as raised:
        create_augment_job(
            DataConfig(train="in.csv"), "svg", "out.csv", [], [f"endpoint.url={url}"]
        )
    assert KEY not in str(raised.value)
