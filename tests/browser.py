"""A real browser for the report page."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@contextmanager
def open_page():
    """Yields a browser tab. It fails if the page loads anything, opens an alert, or logs an error."""
    surprises = []

    def note_request(request):
        if not request.url.endswith("report.html"):
            surprises.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        page = browser.new_page()
        page.on("request", note_request)
        page.on("dialog", surprises.append)
        page.on("pageerror", surprises.append)
        page.on("console", lambda message: surprises.append(message.text))
        yield page
        browser.close()
    assert not surprises


def state_of(page):
    """Opens `report.html`, and returns its verdict: "good", "doubt" or "bad"."""
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator("#verdict")).not_to_have_attribute("data-state", "checking")
    return page.locator("#verdict").get_attribute("data-state")
