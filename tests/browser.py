"""Real browsers for the report page."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from helpers import eventually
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


class Chromium:
    """Opens a file and runs scripts in it, as `Firefox` does."""

    def __init__(self, page):
        self._page = page

    def open(self, path):
        self._page.goto(Path(path).absolute().as_uri())

    def run(self, function, argument=None):
        return self._page.evaluate(function, argument)


# With these, Firefox looks up no host, and reports to nobody.
_FIREFOX_OFFLINE = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "browser.region.network.url": "",
    "dom.push.connection.enabled": False,
}


class Firefox:
    """Drives a stock Firefox, which Playwright cannot. Its own protocol, Marionette, is JSON over TCP."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._receive()
        self._ask("WebDriver:NewSession", {})

    def open(self, path):
        self._ask("WebDriver:Navigate", {"url": Path(path).absolute().as_uri()})

    def run(self, function, argument=None):
        script = {"script": f"return ({function})(arguments[0])", "args": [argument]}
        return self._ask("WebDriver:ExecuteScript", script)["value"]

    def _ask(self, command, parameters):
        message = json.dumps([0, 1, command, parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def _receive(self):
        digits = b""
        while (byte := self._stream.read(1)) not in (b":", b""):
            digits += byte
        return json.loads(self._stream.read(int(digits)))


@contextmanager
def open_chromium():
    with open_page() as page:
        yield Chromium(page)


@contextmanager
def open_firefox():
    profile = Path("firefox-profile").absolute()
    profile.mkdir()
    settings = (f"user_pref({json.dumps(name)}, {json.dumps(on)});" for name, on in _FIREFOX_OFFLINE.items())
    (profile / "user.js").write_text("\n".join(settings))
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={"HOME": str(profile)}, **quiet) as process:
        try:
            port = profile / "MarionetteActivePort"
            eventually(lambda: port.exists() and port.read_text(), seconds=90)
            with socket.create_connection(("127.0.0.1", int(port.read_text())), timeout=90) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()
