"""One real `dinex serve`, with three models. The last test stops it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from support.commands import (
    list_actors,
    list_leaked_processes,
    list_listening_addresses,
    run_cli,
    wait_for_exit,
    wait_until,
)
from support.models import create_explain_model, create_layers_model
from support.pages import open_page
from support.predictions import assert_equal_predictions
from support.samples import NLI, NLI_ROWS, QA, QA_ROWS, read_jsonl, write_jsonl
from support.servers import start_server

import dinex as api
from dinex.data.parsing.reader import Reader
from dinex.data.sources.registry import get_dataset_files
from dinex.models.config import GeneratorConfig

pytestmark = pytest.mark.slow

PAIR = {"premise": "A dog runs.", "hypothesis": "An animal moves."}
QUESTION = {"question": "What melts ice?", "choices": ["heat", "darkness"]}
EXPLAIN_NLI, EXPLAIN_QA = "/v1/explain?model=nli", "/v1/explain?model=qa"
UNREADABLE_TEXT = "ᚠᚢᚦ ᚨᚱᚲ"
XSS_PAYLOAD = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


@pytest.fixture(scope="module")
def directory(tmp_path_factory, create_tiny_model, flan_directory):
    directory = tmp_path_factory.mktemp("served")
    conditioned_config = GeneratorConfig("shared", max_new_tokens=6)
    create_explain_model(
        directory / "nli/model",
        create_tiny_model("bert"),
        create_tiny_model("t5"),
        NLI,
        NLI_ROWS,
        conditioned_config,
    )
    prompt = "{question}\nOptions:\n{choices}\nLet's think step by step."
    flan_config = GeneratorConfig(prompt=prompt, max_new_tokens=32)
    create_explain_model(
        directory / "other", create_tiny_model("bert"), flan_directory, QA, QA_ROWS, flan_config
    )
    create_layers_model(directory / "layers", create_tiny_model("roberta"), NLI_ROWS)
    return directory


@pytest.fixture(scope="module")
def server(directory):
    with start_server(directory, "nli/model", "qa=other", "layers") as client:
        yield client


def load_validation_rows(dataset_root, dataset):
    rows = Reader().iter_rows(*get_dataset_files(dataset, "validation", str(dataset_root)))
    return [row.to_canonical() for row, _ in zip(rows, range(50), strict=False)]


def map_concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def read_metric(server, name):
    return float(re.search(rf"^{re.escape(name)} (.*)", server.get("/metrics").text, re.M)[1])


def test_http_cli_and_python_predictions_match(server, directory, dataset_root):
    rows = load_validation_rows(dataset_root, "obqa")
    expected = api.load(directory / "other").predict(
        rows, show_input=True, without_explanation=True
    )
    assert len({row["explanation"] for row in expected}) > 40
    audit_path = f"{EXPLAIN_QA}&show_input=true&without_explanation=true"
    assert_equal_predictions(
        map_concurrently(lambda row: server.post(audit_path, json=row).json(), rows), expected
    )
    assert_equal_predictions(server.post(audit_path, json=rows[:5]).json(), expected[:5])
    options = ["--output", "out.jsonl", "--show-input", "--without-explanation"]
    run_cli(directory, "predict", "other", write_jsonl(directory / "in.jsonl", rows), *options)
    assert_equal_predictions(read_jsonl(directory / "out.jsonl"), expected)

    pairs = load_validation_rows(dataset_root, "esnli")
    interpretations = map_concurrently(
        lambda row: server.post("/v1/interpret", json=row).json(), pairs
    )
    assert_equal_predictions(interpretations, api.load(directory / "layers").interpret(pairs))


def test_response_has_audit_fields_and_marks_supplied_explanation(server):
    models = {model["name"]: model for model in server.get("/v1/models").json()["models"]}
    assert len({model["model_hash"] for model in models.values()}) == 3
    response = server.post(
        f"{EXPLAIN_NLI}&without_explanation=1", json=PAIR | {"explanation": "gold"}
    )
    generated = response.json()
    assert (generated["model_hash"], generated["explanation_supplied"]) == (
        models["nli"]["model_hash"],
        False,
    )
    assert len(generated["explanations"]) == 3 and "gold" not in generated["explanations"]

    def post_with_explanation(explanation):
        path = f"{EXPLAIN_NLI}&use_explanation=1&show_input=1&without_explanation=1"
        return server.post(path, json=PAIR | {"explanation": explanation}).json()

    supplied = post_with_explanation(["dogs sleep", "a dog is an animal", "who knows"])
    assert (
        supplied["explanation_supplied"]
        and "[SEP] who knows [SEP]" in supplied["predictor_input"][0]
    )
    assert supplied["probabilities"] != pytest.approx(generated["probabilities"], abs=1e-3)
    erased_column = "probabilities_without_explanation"
    assert supplied[erased_column] == pytest.approx(generated[erased_column], abs=1e-5)
    assert "one for each" in post_with_explanation("only one")["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        (EXPLAIN_NLI, {"premise": "a"}, 422, "hypothesis"),
        (EXPLAIN_NLI, PAIR | {"premise": None}, 422, "premise"),
        (EXPLAIN_NLI, [PAIR, PAIR | {"hypothesis": " \n"}], 422, "hypothesis"),
        ("/v1/interpret", PAIR | {"premise": ""}, 422, "premise"),
        (EXPLAIN_QA, QUESTION | {"question": None}, 422, "question"),
        (f"{EXPLAIN_NLI}&use_explanations=true", PAIR, 422, "use_explanations"),
        (f"{EXPLAIN_NLI}&attention=true", PAIR, 422, "attention"),
        ("/v1/interpret?show_input=true", PAIR, 422, "show_input"),
        (EXPLAIN_NLI, PAIR | {"use_explanation": True}, 422, "use_explanation"),
        (EXPLAIN_NLI, [PAIR, PAIR | {"premise": ["a"]}], 422, "premise"),
        (EXPLAIN_NLI, PAIR | {"hypothesis": "a" * 10_001}, 422, "hypothesis"),
        (EXPLAIN_NLI, b'{"premise": "\\ud800", "hypothesis": "a"}', 422, "premise"),
        (EXPLAIN_NLI, b"[" * 100_000, 422, "body"),
        (EXPLAIN_NLI, b"\xff", 422, "body"),
        (EXPLAIN_NLI, [PAIR] * 65, 413, "body"),
        (EXPLAIN_NLI, b" " * 1_000_001, 413, "body"),
        (EXPLAIN_NLI, iter([b" " * 600_000] * 2), 413, "body"),
        (f"{EXPLAIN_NLI}&show_input=maybe", PAIR, 422, "show_input"),
        (f"{EXPLAIN_NLI}&use_explanation=1", PAIR, 422, "explanation"),
        (EXPLAIN_QA, QUESTION | {"choices": ["one"]}, 422, "choices"),
        (EXPLAIN_QA, QUESTION | {"choices": list(map(str, range(33)))}, 422, "choices"),
        ("/v1/explain", PAIR, 422, "model"),
        ("/v1/explain?model=layers", PAIR, 422, "model"),
        ("/v1/explain?model=none", PAIR, 404, "model"),
        ("/v2", PAIR, 404, None),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_error_response_names_the_invalid_field(server, path, body, status, field):
    content = json.dumps(body) if isinstance(body, dict | list) else body
    response = server.post(path, content=content)
    assert (response.status_code, response.json()["error"]["field"]) == (status, field)
    assert "--column" not in response.text


def test_unreadable_row_gets_no_label_and_others_do(server):
    unreadable, readable = server.post(
        EXPLAIN_NLI, json=[PAIR | {"premise": UNREADABLE_TEXT}, PAIR]
    ).json()
    assert (readable["input_unreadable"], readable["unreadable_reason"]) == (False, None)
    assert readable["label"] in NLI.labels
    assert (unreadable["label"], unreadable["probabilities"]) == (None, {})
    assert unreadable["input_unreadable"] and "premise" in unreadable["unreadable_reason"]


def test_server_listens_only_on_loopback(server):
    addresses = list_listening_addresses(server.process.pid)
    assert ("127.0.0.1", server.base_url.port) in addresses
    assert {host for host, _ in addresses} == {"127.0.0.1"}


def test_overload_is_rejected_without_any_ray_worker(server, directory):
    assert server.get("/healthz").status_code == 200
    workers = list_actors(directory, "ray::Serve") + list_actors(directory, "ray::Proxy")
    assert len(workers) >= 6
    with ThreadPoolExecutor() as pool:
        for worker in workers:
            worker.suspend()
        try:
            queued = [pool.submit(server.post, EXPLAIN_NLI, json=[PAIR] * 64) for _ in range(2)]
            full_queue = 'dinex_queued_rows{model="nli"} 128'
            wait_until(lambda: full_queue in server.get("/metrics", timeout=10).text)
            # A body that is never parsed cannot get a 422.
            rejection = server.post(EXPLAIN_NLI, content=b"not JSON", timeout=10)
            health = server.get("/healthz", timeout=10)
        finally:
            for worker in workers:
                worker.resume()
        assert [len(future.result().json()) for future in queued] == [64, 64]
    assert (rejection.status_code, rejection.headers["Retry-After"]) == (503, "2")
    assert "full queue" in rejection.json()["error"]["message"]
    assert health.status_code == 200


def test_non_loopback_host_or_origin_is_rejected(server):
    for name, value, status in [
        ("Host", "localhost:1", 200),
        ("Host", "[::1]:8000", 200),
        ("Host", "example.com", 403),
        ("Host", "127.0.0.1.example.com", 403),
        ("Origin", "http://localhost:3000", 200),
        ("Origin", "https://example.com", 403),
        ("Origin", "null", 403),
    ]:
        assert server.get("/v1/models", headers={name: value}).status_code == status, value


def test_invalid_request_does_not_fail_its_batch(server):
    # Only the generator's tokenizer can detect that these choices do not fit.
    invalid_row = QUESTION | {"choices": ["long " * 300, "short"]}
    rows = [QUESTION | {"id": str(index)} if index % 4 else invalid_row for index in range(1, 13)]
    statuses = map_concurrently(lambda row: server.post(EXPLAIN_QA, json=row).status_code, rows)
    assert statuses == [200, 200, 200, 422] * 3


def create_questions(count, word):
    return [
        QUESTION | {"question": f"Why does {word} {index} melt? " * 12} for index in range(count)
    ]


def test_full_queue_returns_503_and_drops_cancelled_requests(server):
    def post_with_timeout(rows):
        try:
            return server.post(EXPLAIN_QA, json=rows, timeout=1.5)
        except httpx2.TimeoutException:
            return None

    before = read_metric(server, 'dinex_rows_total{model="qa"}')
    responses = map_concurrently(
        post_with_timeout, [create_questions(8, index) for index in range(30)]
    )
    rejections = [
        response for response in responses if response is not None and response.status_code == 503
    ]
    assert rejections and {response.headers["Retry-After"] for response in rejections} == {"2"}
    assert responses.count(None) >= 10
    assert server.post(EXPLAIN_QA, json=QUESTION).status_code == 200
    assert read_metric(server, 'dinex_queued_rows{model="qa"}') == 0
    assert read_metric(server, 'dinex_rows_total{model="qa"}') - before < 64
    assert read_metric(server, 'dinex_requests_total{path="/v1/explain",status="499"}') >= 10


def test_schemathesis_finds_no_server_error_or_undocumented_response(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-path = "/v1/explain"\nparameters = {model = "nli"}\n'
    )
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{server.base_url}/openapi.json",
    ]
    options = ["--checks", checks, "--max-examples", "40", "--seed", "0"]
    result = subprocess.run(command + options, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_page_predicts_updates_after_edit_and_escapes_html(server):
    from playwright.sync_api import expect

    with open_page() as page:
        requested_urls, errors = [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(str(server.base_url))

        page.get_by_label("Model").select_option("qa")
        page.get_by_label("Question").fill(XSS_PAYLOAD)
        page.get_by_label("Choices").fill(f"{XSS_PAYLOAD}\n<b>bold</b>\n")
        page.get_by_role("button", name="Answer").click()
        probabilities = page.locator("#probabilities")
        expect(probabilities).to_contain_text(f"{XSS_PAYLOAD}")
        expect(probabilities).to_contain_text("<b>bold</b>")
        before = probabilities.text_content()
        page.get_by_label("Explanation").fill(f"Bees turn nectar into honey. {XSS_PAYLOAD}")
        expect(page.get_by_text("your text")).to_be_visible()
        expect(page.locator("#read")).to_contain_text("nectar")
        assert probabilities.text_content() != before
        page.get_by_role("button", name="Restore").click()
        expect(probabilities).to_have_text(before)

        page.get_by_label("Question").fill(UNREADABLE_TEXT)
        page.get_by_role("button", name="Answer").click()
        expect(page.locator("#label")).to_have_text("No answer")
        expect(page.locator("#notes")).to_contain_text("outside the model's vocabulary")
        expect(probabilities).to_be_empty()

        page.get_by_label("Model").select_option("layers")
        page.get_by_role("button", name="apron").click()
        expect(page.locator("#alignment")).to_contain_text("sausages")
        page.get_by_label("Hypothesis").fill(XSS_PAYLOAD)
        page.get_by_role("button", name="Answer").click()
        expect(page.locator("#alignment")).to_contain_text("<script>")
        for layer in (1, 2):
            page.get_by_role("button", name=f"Layer {layer}").click()
            expect(page.locator("#aligned")).to_contain_text(f"Layer {layer}")
        assert (
            page.locator("#alignment path").count() and not page.locator("main img, main b").count()
        )
        assert page.evaluate("window.hacked") is None and not errors
        assert all(url.startswith(str(server.base_url)) for url in requested_urls)


def test_replica_restarts_after_sigkill(server, directory):
    expected = server.post("/v1/interpret", json=PAIR).json()
    assert server.get("/healthz").status_code == 200
    (replica,) = list_actors(directory, "layers-layers")
    replica.kill()
    replica.wait()
    assert server.get("/healthz").status_code == 503
    assert server.post(EXPLAIN_NLI, json=PAIR).status_code == 200
    while (response := server.post("/v1/interpret", json=PAIR)).status_code == 503:
        time.sleep(int(response.headers["Retry-After"]))
    assert response.json() == expected and server.get("/healthz").status_code == 200


def test_sigterm_finishes_requests_in_flight_and_leaves_no_process(server, directory):
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(server.post, EXPLAIN_QA, json=create_questions(48, "wax"))
        while not read_metric(server, 'dinex_queued_rows{model="qa"}'):
            time.sleep(0.01)
        os.killpg(server.process.pid, signal.SIGTERM)
        while server.get("/healthz").status_code == 200:
            time.sleep(0.01)
        assert not in_flight.done() and server.post(EXPLAIN_QA, json=QUESTION).status_code == 503
        assert len(in_flight.result().json()) == 48
    result = wait_for_exit(server.process, 0)
    assert "Traceback" not in result.stderr and result.stdout == ""
    assert not list_leaked_processes(directory)
