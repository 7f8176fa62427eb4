"""The page's states in a browser. The server's responses are scripted, to control their timing."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.pages import open_page

import dinex.serving

pytestmark = pytest.mark.slow

PAGE_DIRECTORY = Path(dinex.serving.__file__).with_name("page")
MODEL = {"endpoint": "/v1/explain", "fields": ["text"], "explanations": "generated", "examples": []}
MODELS = [
    MODEL | {"name": "demo", "labels": ["account", "billing", "delivery", "fault"]},
    MODEL | {"name": "own", "labels": ["light", "pests"]},
    MODEL | {"name": "quiz", "fields": ["question"], "labels": None},
]
API_KEY = "the key of this test"


class ScriptedServer:
    """Holds each prediction request of `page` in `requests`, until a test answers it."""

    def __init__(self, page):
        self.page, self.requests, self.needs_key = page, [], False
        page.route("**/*", self._handle_request)

    def _handle_request(self, route):
        name = route.request.url.partition("?")[0].rpartition("/")[2] or "index.html"
        if name not in ("models", "explain"):
            route.fulfill(path=PAGE_DIRECTORY / name)
        elif self.needs_key and route.request.headers.get("authorization") != f"Bearer {API_KEY}":
            route.fulfill(status=401)
        elif name == "models":
            route.fulfill(json={"models": MODELS})
        else:
            self.requests.append(route)

    def take_request(self):
        while not self.requests:
            self.page.wait_for_timeout(20)
        return self.requests.pop()

    def send_answer(self, label, route=None):
        reason = f"It is {label}."
        prediction = {"label": label, "probabilities": {label: 0.9, "other": 0.1}}
        (route or self.take_request()).fulfill(
            json=prediction | {"explanation": reason, "explanations": [reason]}
        )


@pytest.fixture(scope="module")
def browser():
    with open_page() as page:
        yield page.context.browser


@pytest.fixture
def server(browser):
    page, errors = browser.new_page(viewport={"width": 390, "height": 600}), []
    page.on("pageerror", lambda error: errors.append(error))
    scripted_server = ScriptedServer(page)
    page.goto("http://127.0.0.1:1234/")
    yield scripted_server
    assert not errors and page.evaluate("document.documentElement.scrollWidth") <= 390
    page.close()


def submit_text(page, text):
    page.get_by_label("Text").fill(text)
    page.get_by_role("button", name="Answer").click()


def test_slow_request_is_shown_and_its_result_comes_into_view(server):
    page = server.page
    submit_text(page, "word " * 2000)
    expect(page.get_by_text("Working")).to_be_in_viewport()
    server.send_answer("billing")
    expect(page.locator("#label")).to_be_in_viewport()
    expect(page.locator("#status")).to_be_hidden()


def test_result_is_stale_once_the_input_changes_and_a_late_answer_is_dropped(server):
    page = server.page
    submit_text(page, "first")
    server.send_answer("billing")
    expect(page.get_by_label("Explanation")).to_be_enabled()
    submit_text(page, "second")
    late_request = server.take_request()
    expect(page.get_by_label("Explanation")).to_be_disabled()
    page.get_by_label("Text").fill("third")
    server.send_answer("fault", late_request)
    page.wait_for_timeout(200)
    expect(page.locator("#status")).to_contain_text("the input has changed")
    expect(page.locator(".stale #label")).to_have_text("billing")


def test_failed_request_marks_the_result_and_shows_its_cause_in_view(server):
    page = server.page
    submit_text(page, "first")
    server.send_answer("billing")
    page.get_by_label("Explanation").fill("My own words.")
    server.take_request().abort()
    expect(page.get_by_role("alert")).to_contain_text("could not be reached")
    expect(page.locator(".stale #label")).to_be_visible()
    expect(page.get_by_text("your text")).to_be_visible()
    submit_text(page, "word " * 3000)
    server.take_request().fulfill(status=422, json={"error": {"message": "row 1: 'text' is long"}})
    expect(page.get_by_role("alert")).to_have_text("'text' is long")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    submit_text(page, "   ")
    expect(page.get_by_role("alert")).to_have_text("Enter the text.")


def test_form_survives_a_model_switch_and_a_reload_and_examples_fit_the_task(server):
    page = server.page
    expect(page.get_by_role("button", name="billed twice")).to_be_visible()
    page.get_by_label("Text").fill("My ivy has webs.")
    page.get_by_label("Model").select_option("own")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("own")
    expect(page.get_by_label("Text")).to_have_value("My ivy has webs.")
    expect(page.locator("#examples")).to_be_empty()


def test_choice_task_sends_a_list_of_choices(server):
    server.page.get_by_label("Model").select_option("quiz")
    server.page.get_by_role("button", name="puddle").click()
    route = server.take_request()
    assert json.loads(route.request.post_data)["choices"][:2] == ["evaporation", "magnetism"]
    server.send_answer("evaporation", route)
    expect(server.page.locator("#label")).to_have_text("evaporation")


def test_api_key_form_reports_a_wrong_key_and_stores_none(server):
    page, server.needs_key = server.page, True
    page.reload()
    for key in ("wrong", API_KEY):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        expect(page.get_by_text("key was rejected")).to_be_visible(visible=key == "wrong")
    submit_text(page, "first")
    server.send_answer("billing")
    expect(page.locator("#label")).to_have_text("billing")
    assert API_KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
