import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import recordings
from tests.shared import SAMPLE

OFF_THE_NETWORK = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server"
)
PATIENCE_MS = 60_000


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    """Its microphone says the sample once. Playwright runs an event loop until this package is done."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    voice = tmp_path_factory.mktemp("microphone") / "voice.wav"
    voice.write_bytes(recordings.encode(np.pad(recordings.read(SAMPLE), (8000, 0))))
    microphone = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={voice}%noloop"]
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFF_THE_NETWORK.split() + microphone)


@pytest.fixture
def visit(browser):
    """Opens a page, which must break no policy, throw nothing and fetch only from under its address."""
    faults = []

    def note(line):
        if line.type == "error" and not line.text.startswith("Failed to load resource"):
            faults.append(line.text)

    def visit(url):
        def check(address):
            if not address.startswith((url, url.replace("http", "ws"), "blob:", "data:")):
                faults.append(address)

        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", note)
        page.on("request", lambda request: check(request.url))
        page.on("websocket", lambda socket: check(socket.url))
        page.goto(url)
        return page

    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield visit
    assert not faults
