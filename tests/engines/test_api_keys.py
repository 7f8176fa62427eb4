"""Which API key and which options reach an endpoint. No request leaves this process or loopback."""

import json
import sys
from pathlib import Path

import httpx2
import pytest
from support.language_models import read_rejected, run_augment, run_svg
from support.mock_endpoint import MockEndpoint, create_completion
from support.samples import create_fact_rows

from dinex.errors import InputError

KEY = "sk-not/a-real-key-0123456789"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    for variable in ("DINEX_ENDPOINT_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def build_request(monkeypatch):
    """Return the request that SVG builds for a URL. A stub responds, so it is never sent."""
    requests = []

    async def send_stub_response(_client, request, **_options):
        requests.append(request)
        return httpx2.Response(200, text=create_completion("Hounds yap.")[2])

    def build_request(url):
        run_augment([{"explanation": "Dogs bark."}], f"endpoint.url={url}", "model=mock")
        return requests[-1]

    monkeypatch.setattr(httpx2.AsyncClient, "send", send_stub_response)
    return build_request


@pytest.mark.parametrize("host", ["api.openai.com", "eu.api.openai.com"])
def test_openai_request_has_openai_key_and_store_false(build_request, monkeypatch, host):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("DINEX_ENDPOINT_KEY", "for-another-provider")
    request = build_request(f"https://{host}/v1")
    assert json.loads(request.content)["store"] is False
    assert request.headers["Authorization"] == "Bearer for-openai"


@pytest.mark.parametrize("url", ["http://api.openai.com/v1", "https://api.openai.com.invalid/v1"])
def test_openai_key_is_not_sent_in_clear_text_or_to_a_similar_host(build_request, monkeypatch, url):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "Authorization" not in build_request(url).headers


def test_loopback_endpoint_bypasses_the_proxy(monkeypatch):
    monkeypatch.setenv("DINEX_ENDPOINT_KEY", KEY)
    with MockEndpoint() as server, MockEndpoint() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        run_svg(server)
    assert not proxy.requests
    assert {request["key"] for request in server.requests} == {f"Bearer {KEY}"}


@pytest.mark.parametrize("echo", [KEY, KEY.replace("/", "\\/"), f"{KEY[:20]}..."])
def test_key_in_a_rows_rejection_is_not_saved(monkeypatch, echo):
    monkeypatch.setenv("DINEX_ENDPOINT_KEY", KEY)
    responses = {
        create_fact_rows(1)[0]["explanation"]: (400, {}, f'{{"error": "Blocked for {echo}"}}')
    }
    with MockEndpoint(lambda _, text: responses.get(text)) as server:
        run_svg(server)
    assert read_rejected() == {"r0": "request_rejected"}
    files = (path for path in Path().rglob("*") if path.is_file())
    assert not any(b"a-real-key" in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    "override", [f"key_variable={KEY}", "key_variable=HF_TOKEN", f"extra_body.api_key={KEY}"]
)
def test_setting_that_could_leak_a_secret_is_rejected_and_not_shown(override):
    with MockEndpoint() as server, pytest.raises(InputError, match="DINEX_ENDPOINT_KEY") as raised:
        run_svg(server, f"endpoint.{override}")
    assert KEY not in str(raised.value) and not server.requests
