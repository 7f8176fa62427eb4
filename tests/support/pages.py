"""A real browser, for tests of the server's page and of the reports."""

import os
import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def open_page():
    """Yield a page for which no name resolves, so that it reaches only the server's address."""
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[no_network]).new_page()


def check_report(path):
    """Assert that the report at `path` fits a phone, and loads its charts from no other file."""
    with open_page() as page:
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(path.absolute().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        if mistake_count := page.locator("#mistakes .card").count():
            page.get_by_label("Search the mistakes").fill("no row has these words")
            assert not page.locator("#mistakes .card:visible").count()
        assert not errors and len([url for url in urls if not url.startswith("data:")]) == 1
        return mistake_count
