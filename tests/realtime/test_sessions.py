import asyncio
import base64
import json

import numpy as np
import pytest
from openai.types.beta.realtime import TranscriptionSessionUpdatedEvent
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from auricle.bench.realtime import follow_memory, time_turns
from auricle.bench.speech import read_pcm
from auricle.server.realtime.config import LOGPROBS, SUBTITLES, TIMESTAMPS
from tests import recordings
from tests.realtime.live import RATE, of_kind, pause, pcm, session, spans_ms, speech, transcripts, words
from tests.servers import ALLOWED_ORIGIN, KEY, client_for, wait_until_idle
from tests.shared import SAMPLE, SAMPLE_TEXT, SHARED, needs_shared

TWO_TURNS = (pause(1), speech(), pause(2), speech(), pause(1))
SAID = words(SAMPLE_TEXT)


@pytest.fixture
def live(whisper_server):
    with session(whisper_server, model="gpt-4o-transcribe") as live:
        yield live
    wait_until_idle(whisper_server)


def test_detected_turns_have_their_events_in_order_however_the_audio_is_chunked(whisper_server):
    results = []
    for chunk_bytes in (4801, 2**21):
        with session(whisper_server) as live:
            live.append(pcm(*TWO_TURNS), chunk_bytes)
            events = live.settle()
        results.append((spans_ms(events), transcripts(events)))
    assert results[0] == results[1]
    assert list(map(words, transcripts(events))) == [SAID, SAID]
    speech_ms = 1000 * len(speech()) / RATE
    for span, begins_ms in zip(spans_ms(events), (1000, 3000 + speech_ms), strict=True):
        assert span == pytest.approx((begins_ms - 300, begins_ms + speech_ms + 500), abs=300)
    first = [event for event in events if event["item_id"] == events[0]["item_id"]]
    kinds = [event["type"].rpartition(".")[2] for event in first]
    assert kinds == ["speech_started", "speech_stopped", "committed", "delta", "completed"]
    assert first[2]["previous_item_id"] is None


@pytest.mark.parametrize(("name", "codec"), [("pcmu", "mulaw"), ("pcma", "alaw")])
def test_a_committed_telephone_turn(live, name, codec):
    live.update(format={"type": f"audio/{name}"}, turn_detection=None)
    live.append(recordings.encode(speech(8000), codec, f"pcm_{codec}", 8000))
    live.commit()
    events = live.settle()
    assert list(map(words, transcripts(events))) == [SAID]
    assert not spans_ms(events)


def test_quiet_speech_makes_a_turn(live):
    live.append(pcm(pause(1), speech() / 200, pause(1)))
    assert list(map(words, transcripts(live.settle()))) == [SAID]


def test_a_commit_during_speech_ends_the_announced_item_and_a_clear_drops_one(live):
    live.append(pcm(speech()[:RATE]) + b"\1")
    (dropped,) = live.settle()
    live.append(pcm(speech()))
    live.commit()
    started, committed, *rest = live.settle()
    assert started["audio_start_ms"] == 1000
    assert dropped["item_id"] != started["item_id"] == committed["item_id"]
    assert committed["previous_item_id"] is None
    assert list(map(words, transcripts(rest))) == [SAID]


def test_committed_silence_has_an_empty_transcript(live):
    live.append(pcm(pause(0.1)))
    live.commit()
    assert transcripts(live.settle()) == [""]


@pytest.mark.parametrize("name", ["whisper_server", "phi4_server"])
def test_a_turn_has_the_words_of_the_same_audio_in_a_file(name, request):
    server, data = request.getfixturevalue(name), pcm(speech()[: 2 * RATE])
    with session(server) as live:
        live.connection.session.update(session={"type": "transcription", "include": [LOGPROBS]})
        live.append(data)
        live.commit()
        (completed,) = of_kind(live.settle(), "completed")
    file = recordings.encode(np.frombuffer(data, "<i2") / 32768, rate=RATE)
    whole = client_for(server).audio.transcriptions.create(model="whisper-1", file=file, include=["logprobs"])
    assert completed["transcript"] == whole.text != ""
    assert [entry["bytes"] for entry in completed["logprobs"]] == [entry.bytes for entry in whole.logprobs]
    assert completed["usage"]["output_tokens"] >= len(whole.logprobs)


def test_times_and_subtitles_are_on_the_sessions_timeline(live):
    live.connection.session.update(session={"type": "transcription", "include": [TIMESTAMPS, SUBTITLES]})
    live.receive(validate=False)  # It echoes two names that are ours alone.
    live.append(pcm(*TWO_TURNS))
    events = live.settle()
    for delta, (start_ms, end_ms) in zip(of_kind(events, "delta"), spans_ms(events), strict=True):
        assert [word["word"] for word in delta["words"]] == delta["delta"].split()
        assert start_ms <= 1000 * delta["words"][0]["start"] < 1000 * delta["words"][-1]["end"] <= end_ms
    srt, vtt = (
        "".join(each["subtitles"][kind] for each in events if "subtitles" in each) for kind in ("srt", "vtt")
    )
    cues = [cue.split("\n", 2) for cue in srt.strip().split("\n\n")]
    assert [int(number) for number, _, _ in cues] == list(range(1, len(cues) + 1))
    assert words(" ".join(text for _, _, text in cues).replace("\n", " ")) == SAID * 2
    assert vtt.startswith("WEBVTT\n\n00:00:0") and vtt.count("WEBVTT") == 1


@needs_shared
def test_a_short_turn_keeps_the_language_and_a_long_one_changes_it(live):
    live.update(turn_detection=None)
    for samples in (recordings.read(SHARED / "speech/fleurs-de-000.ogg", RATE), speech()[:RATE], speech()):
        live.append(pcm(samples))
        live.commit()
    codes = [event["languages"][0]["code"] for event in of_kind(live.settle(), "completed")]
    assert codes == ["de", "de", "en"]


def test_updates_merge(live):
    assert live.created["session"]["audio"]["input"]["transcription"]["model"] == "gpt-4o-transcribe"
    live.update(
        transcription={"language": "de", "prompt": "Brot"},
        turn_detection={"type": "server_vad", "threshold": 0.7},
    )
    live.update(format={"type": "audio/pcmu"}, transcription={"languages": ["en", "fr"]})
    echoed = live.update(turn_detection={"type": "server_vad", "silence_duration_ms": 900})["session"]
    inputs = echoed["audio"]["input"]
    assert inputs["format"]["type"] == "audio/pcmu"
    assert inputs["turn_detection"] == {
        "type": "server_vad",
        "threshold": 0.7,
        "prefix_padding_ms": 300,
        "silence_duration_ms": 900,
    }
    asked = inputs["transcription"]
    assert (asked["language"], asked["languages"], asked["prompt"]) == (None, ["en", "fr"], "Brot")
    live.connection.send_raw(json.dumps({"type": "session.update", "session": echoed}))
    assert live.receive()["session"] == echoed
    manual = live.update(transcription={"model": "gpt-live-transcribe"})
    assert manual["session"]["audio"]["input"]["turn_detection"] is None


def test_the_beta_apis_update(whisper_server):
    client = client_for(whisper_server).copy(websocket_base_url=f"ws://127.0.0.1:{whisper_server.port}/v1")
    with client.beta.realtime.connect(model="gpt-4o-realtime-preview") as connection:
        assert connection.recv().type == "transcription_session.created"
        asked = {
            "input_audio_format": "g711_alaw",
            "input_audio_transcription": {"model": "whisper-1", "language": "en"},
        }
        connection.transcription_session.update(
            session=asked | {"turn_detection": None, "modalities": ["text"]}
        )
        event = json.loads(connection.recv_bytes())
    # The type asks for a secret, which its own description says a WebSocket's event lacks.
    event["session"]["client_secret"] = {"expires_at": 0, "value": ""}
    updated = TranscriptionSessionUpdatedEvent.model_validate(event).session
    assert (updated.input_audio_format, updated.turn_detection) == ("g711_alaw", None)
    assert updated.input_audio_transcription.language == "en"


def updating(**inputs):
    return {
        "type": "session.update",
        "session": {"audio": {"input": {"format": {"type": "audio/pcma"}} | inputs}},
    }


INPUT = "session.audio.input"
BAD_EVENTS = [
    ({"type": "input_audio_buffer.commit"}, None, "0 ms"),
    ({"type": "response.create"}, "type", "response.create"),
    ({"type": ["session.update"]}, "type", "type"),
    *(
        ({"type": "input_audio_buffer.append", "audio": bad}, "audio", "base64")
        for bad in ("a b", "é", 5, None)
    ),
    ({"type": "session.update"}, "session", "object"),
    ({"type": "session.update", "session": {"type": "realtime"}}, "session.type", "Only transcription"),
    ({"type": "session.update", "session": {"tools": []}}, "session.tools", "no such field"),
    ({"type": "session.update", "session": {"audio": 3}}, "session.audio", "object"),
    ({"type": "session.update", "session": {"include": ["x"]}}, "session.include.0", "logprobs"),
    ({"type": "session.update", "session": {"input_audio_format": "mp3"}}, f"{INPUT}.format.type", "pcmu"),
    (updating(format={"type": "audio/pcm", "rate": 16_000}), f"{INPUT}.format", "24000"),
    (updating(noise_reduction={"type": "far_field"}), f"{INPUT}.noise_reduction", "not supported"),
    (updating(turn_detection={"type": "semantic_vad"}), f"{INPUT}.turn_detection.type", "server_vad"),
    (updating(turn_detection={"threshold": 2}), f"{INPUT}.turn_detection.threshold", "1"),
    (
        updating(turn_detection={"create_response": True}),
        f"{INPUT}.turn_detection.create_response",
        "no resp",
    ),
    (updating(transcription={"language": "Elvish"}), f"{INPUT}.transcription.language", "Elvish"),
    (
        updating(transcription={"language": "en", "languages": ["de"]}),
        f"{INPUT}.transcription.languages",
        "both",
    ),
    (updating(transcription={"model": "other"}), f"{INPUT}.transcription.model", "not served"),
    (updating(transcription={"prompt": "a" * 40_000}), f"{INPUT}.transcription.prompt", "at most"),
    (updating(transcription={"prompt": "a" * 300_000}), None, "256"),
]


def test_a_bad_event_gets_an_error_changes_nothing_and_the_session_goes_on(live):
    for number, (event, param, hint) in enumerate(BAD_EVENTS):
        live.connection.send_raw(json.dumps(event | {"event_id": str(number)}))
        error = live.receive()["error"]
        assert (error["type"], error["param"], error["event_id"]) == (
            "invalid_request_error",
            param,
            str(number),
        )
        assert hint in error["message"]
    for message in ("", "{", "[]", '{"type": NaN}', '"\\ud800"', "[" * 5000, b"\xff\0", '{"event_id": 1}'):
        live.connection.send_raw(message)
        assert live.receive()["error"]["type"] == "invalid_request_error"
    assert live.update()["session"] == live.created["session"]
    live.append(pcm(speech(), pause(1)))
    assert list(map(words, transcripts(live.settle()))) == [SAID]


def test_the_largest_message_is_taken_and_a_larger_one_is_refused(live):
    live.update(turn_detection=None)
    most = pcm(speech()).rjust(15 * 2**20, b"\0")
    live.connection.input_audio_buffer.append(audio=base64.b64encode(most + bytes(2**13)).decode())
    assert live.receive()["error"]["code"] == "request_too_large"
    live.append(most, len(most))
    live.commit()
    assert list(map(words, transcripts(live.settle()))) == [SAID]


def test_the_key_the_origin_and_the_model_are_checked_at_the_handshake(whisper_server):
    url = f"ws://127.0.0.1:{whisper_server.port}/v1/realtime?intent=transcription"
    offers = [f"openai-insecure-api-key.{KEY}", "realtime"]
    for origin in (None, whisper_server.url, ALLOWED_ORIGIN):
        with connect(url, subprotocols=offers, origin=origin, proxy=None) as socket:
            assert socket.subprotocol == "realtime"
            assert json.loads(socket.recv())["type"] == "session.created"
    for status, query, options in (
        (401, "", {}),
        (401, "", {"subprotocols": ["realtime", "openai-insecure-api-key.wrong"]}),
        (401, "", {"additional_headers": {"authorization": "Bearer wrong"}}),
        (403, "", {"subprotocols": offers, "origin": "https://elsewhere.example.com"}),
        (404, "&model=other", {"subprotocols": offers}),
    ):
        with pytest.raises(InvalidStatus) as caught, connect(url + query, proxy=None, **options):
            pass
        assert caught.value.response.status_code == status
        assert json.loads(caught.value.response.body)["error"]["message"]
    assert KEY not in whisper_server.log()


def test_the_benchmark_finds_each_turn(phi4_server):
    speech = read_pcm(SAMPLE, 24_000, 0.5).tobytes()
    (turn,) = asyncio.run(time_turns(phi4_server, speech, repeats=1))
    assert turn.length_s == pytest.approx(1, abs=0.2)
    assert turn.transcript
    stages = asyncio.run(follow_memory(phi4_server, speech, hours=0.01))
    assert [(stage.audio_s, stage.num_turns) for stage in stages] == [(30, 1)] * 4
