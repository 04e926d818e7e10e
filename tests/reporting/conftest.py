import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

OFFLINE = "--disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        assert "REQUIRE_BROWSER" not in os.environ, "there is no chromium on PATH"
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE.split())


@pytest.fixture
def visit(browser, tmp_path_factory):
    """Opens a copy of a page, alone in its folder, and checks what every page must hold to."""

    def open_page(path, width=1200):
        page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        address = shutil.copy(path, tmp_path_factory.mktemp("alone") / "page.html").as_uri()
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert not errors
        assert page.evaluate("[...document.images].every(i => i.naturalWidth > 0 && i.alt)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    return open_page
