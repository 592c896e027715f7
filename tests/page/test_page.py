"""The page in a real browser, against real servers."""

import base64
import json
import re
from pathlib import Path

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from tests import recordings, servers
from tests.realtime.live import words
from tests.shared import SAMPLE, SAMPLE_TEXT

# None of this punctuation may stand in a WebSocket's subprotocol.
KEY = "se/cret=(1)"
HOSTILE = "<img src=x onerror=alert(1)>"
TWICE = recordings.encode(np.tile(np.pad(recordings.read(SAMPLE), (0, 32_000)), 2))


@pytest.fixture(scope="module")
def server():
    with servers.start(servers.WHISPER, "--root-path", "/tools/speech", "--api-key", KEY) as server:
        yield server


@pytest.fixture
def locked(visit, server):
    return visit(f"{server.url}/tools/speech/")


@pytest.fixture
def page(locked):
    locked.get_by_label("API key").fill(KEY)
    locked.keyboard.press("Enter")
    expect(locked.get_by_role("button", name="Choose a file")).to_be_focused()
    return locked


def choose(page, data, name="talk.wav"):
    page.locator("#file").set_input_files({"name": name, "mimeType": "audio/wav", "buffer": data})


def wait_until_done(page):
    expect(page.get_by_role("status")).to_contain_text("Done")


def download(page, label):
    with page.expect_download() as started:
        page.get_by_role("button", name=f"Download {label}").click()
    return started.value.suggested_filename, Path(started.value.path()).read_bytes().decode()


def played_from_s(page, action):
    page.evaluate(
        """() => {
            const player = document.querySelector("audio");
            const state = () => [player.currentTime, player.paused];
            window.seek = new Promise((resolve) => (player.onseeking = () => resolve(state())));
        }"""
    )
    action()
    position_s, is_paused = page.evaluate("() => window.seek")
    assert not is_paused
    return position_s


def transcribe(server, **fields):
    with server.http(KEY) as http:
        return http.post("/v1/audio/transcriptions", files={"file": TWICE}, data=fields)


def test_it_asks_for_the_key_until_it_is_right_and_then_remembers(locked):
    expect(locked.get_by_label("API key")).to_be_focused()
    expect(locked.get_by_role("alert")).to_be_hidden()
    locked.keyboard.type("wrong ✓\n")
    expect(locked.get_by_role("alert")).to_contain_text("does not accept that key")
    locked.keyboard.type(f"{KEY}\n")
    expect(locked.locator("#model")).to_contain_text(servers.WHISPER)
    locked.reload()
    expect(locked.get_by_role("button", name="Speak")).to_be_visible()


def test_a_dropped_file_plays_from_a_word_and_downloads_as_the_api_gives_it(page, server):
    page.evaluate(
        """(encoded) => {
            const dataTransfer = new DataTransfer();
            const bytes = Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt());
            dataTransfer.items.add(new File([bytes], "a.b.wav"));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        base64.b64encode(TWICE).decode(),
    )
    wait_until_done(page)
    timed = transcribe(server, response_format="verbose_json", **{"timestamp_granularities[]": "word"}).json()
    spans = page.locator("#transcript span")
    assert spans.all_text_contents() == [word["word"] for word in timed["words"]]
    assert played_from_s(page, spans.nth(20).click) == pytest.approx(timed["words"][20]["start"], abs=0.01)
    expect(page.locator("#transcript [aria-current]")).to_have_count(1)

    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    for label, suffix in (("text", "txt"), ("SRT", "srt"), ("VTT", "vtt")):
        assert download(page, label) == (
            f"a.b.{suffix}",
            transcribe(server, response_format=label.lower()).text,
        )
    assert not posts


def test_the_keyboard_reaches_every_word_through_one_tab_stop(page):
    with page.expect_file_chooser() as chooser:
        # Also gives the browser time to start watching for the chooser.
        expect(page.get_by_role("button", name="Choose a file")).to_be_focused()
        page.keyboard.press("Enter")
    chooser.value.set_files({"name": "talk.wav", "mimeType": "audio/wav", "buffer": TWICE})
    wait_until_done(page)
    spans = page.locator("#transcript span")
    page.get_by_role("button", name="Download VTT").focus()
    second_line = len(SAMPLE_TEXT.split())
    for key, index in (
        ("Tab", 0),
        ("ArrowRight", 1),
        ("End", -1),
        ("ArrowUp", 0),
        ("ArrowDown", second_line),
    ):
        page.keyboard.press(key)
        expect(spans.nth(index)).to_be_focused()
    assert played_from_s(page, lambda: page.keyboard.press("Enter")) > 6
    page.keyboard.press("Tab")
    expect(page.locator("audio")).to_be_focused()


def test_the_microphone_is_transcribed_as_it_goes_and_plays_back(page, server):
    page.context.grant_permissions(["microphone"])
    page.get_by_role("button", name="Speak").click()
    expect(page.locator("#transcript")).to_contain_text("bread")
    page.get_by_role("button", name="Stop").click()
    wait_until_done(page)
    # On a busy machine the fake microphone may drop a syllable.
    assert len(set(words(download(page, "text")[1])) & set(words(SAMPLE_TEXT))) >= 12
    name, srt = download(page, "SRT")
    assert name == "Microphone.srt" and re.match(r"1\n00:00:0\d,\d{3} --> ", srt)
    start_s = played_from_s(page, page.locator("#transcript span", has_text="bread").click)
    minutes, seconds, ms = map(int, re.findall(r"(\d\d):(\d\d),(\d+) -->", srt)[-1])
    last_cue_s = 60 * minutes + seconds + ms / 1000
    assert 0 < last_cue_s <= start_s + 0.01 < page.locator("audio").evaluate("(player) => player.duration")
    servers.wait_until(lambda: not server.metrics(KEY)["websocket_connections_active"])


def test_errors_are_in_words_and_the_page_goes_on(page):
    alert = page.get_by_role("alert")
    page.context.grant_permissions([])
    page.get_by_role("button", name="Speak").click()
    expect(alert).to_contain_text("microphone")
    choose(page, b"These are not sounds.")
    expect(alert).to_contain_text("audio")
    expect(page.get_by_role("button", name="Download text")).to_be_disabled()
    page.context.set_offline(True)
    choose(page, TWICE)
    expect(alert).to_have_text("The server cannot be reached.")
    page.context.set_offline(False)
    choose(page, recordings.silence(1))
    expect(page.get_by_role("status")).to_contain_text("No speech")
    expect(alert).to_be_hidden()


def test_what_comes_from_outside_stays_text_and_fits_a_phone(page):
    """No model can be made to say markup, so this one stream is written here."""
    events = [
        {"type": "transcript.text.delta", "delta": HOSTILE + "w" * 200, "start": 0, "end": 1},
        {"error": {"message": HOSTILE}},
    ]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/audio/transcriptions", lambda route: route.fulfill(body=body))
    page.set_viewport_size({"width": 320, "height": 640})
    choose(page, TWICE, HOSTILE + "n" * 200)
    for place in ("#error", "#title", "#transcript"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    expect(page.locator("main img")).to_have_count(0)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320


def test_the_bar_shows_the_plan(page, server):
    metrics = server.metrics(KEY)
    planned_gib = (metrics["planned_bytes:device"] + metrics["planned_bytes:host"]) / 2**30
    expect(page.locator("#memory")).to_contain_text(
        re.compile(rf"[1-9].* in use of {planned_gib:.2f} GiB planned")
    )
    expect(page.locator(".plan > *")).to_have_count(sum(name.startswith("planned_part") for name in metrics))
    expect(page.locator("#ask")).to_be_hidden()


def test_phi4_plays_by_segment_and_answers_questions(visit, phi4_server):
    page = visit(f"{phi4_server.url}/")
    expect(page.get_by_role("button", name="Speak")).to_be_visible()
    choose(page, recordings.encode(np.pad(recordings.read(SAMPLE)[:16_000], (16_000, 0))))
    wait_until_done(page)
    assert played_from_s(page, page.locator("#transcript span").click) == pytest.approx(1, abs=0.3)
    for question in (HOSTILE, "And then?"):
        with page.expect_request("**/v1/chat/completions") as asked:
            page.get_by_label("Ask about the recording").fill(question)
            page.keyboard.press("Enter")
        expect(page.locator(".user").first).to_have_text(question)
        expect(page.locator(".assistant").first).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()  # Random weights would go on to the context's end.
        expect(page.get_by_role("button", name="Ask")).to_be_visible()
    first, answer, second = asked.value.post_data_json["messages"]
    assert [part["type"] for part in first["content"] + second["content"]] == ["input_audio", "text", "text"]
    assert answer["content"] == page.locator(".assistant").last.text_content()


def test_only_the_static_files_are_public(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert http.get("/static/app.js").headers["content-type"].startswith("text/javascript")
        assert http.get("/static/absent.js").status_code == 404
        assert http.get("/about").status_code == 401


def test_subtitles_in_the_stream_need_a_stream_with_times(server):
    refusal = transcribe(server, stream="true", stream_subtitles="true")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "stream_subtitles")
