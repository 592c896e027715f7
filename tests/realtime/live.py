"""A realtime session through the official client, with every event held to the SDK's own types."""

import base64
import json
from contextlib import contextmanager
from functools import cache

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests import recordings
from tests.servers import KEY, client_for
from tests.shared import SAMPLE

RATE = 24_000
TRANSCRIPTION = "conversation.item.input_audio_transcription."
SERVER_EVENT = TypeAdapter(RealtimeServerEvent)


@cache
def speech(rate=RATE):
    return recordings.read(SAMPLE, rate)


def pause(seconds, rate=RATE):
    return np.zeros(round(seconds * rate), np.float32)


def pcm(*parts):
    return (np.concatenate(parts) * 32767).astype("<i2").tobytes()


def words(text):
    return "".join(letter for letter in text.lower() if letter.isalnum() or letter == " ").split()


def of_kind(events, kind):
    return [event for event in events if event["type"].endswith(f".{kind}")]


def transcripts(events):
    return [event["transcript"] for event in of_kind(events, "completed")]


def spans_ms(events):
    edges = zip(of_kind(events, "speech_started"), of_kind(events, "speech_stopped"), strict=True)
    return [(started["audio_start_ms"], stopped["audio_end_ms"]) for started, stopped in edges]


class Live:
    def __init__(self, connection):
        self.connection = connection
        self.created = self.receive()

    def receive(self, validate=True):
        text = self.connection.recv_bytes()
        if validate:
            SERVER_EVENT.validate_json(text)
        return json.loads(text)

    def update(self, **inputs):
        self.connection.session.update(session={"type": "transcription", "audio": {"input": inputs}})
        return self.receive()

    def append(self, data, chunk_bytes=2**16):
        for start in range(0, len(data), chunk_bytes):
            chunk = data[start : start + chunk_bytes]
            self.connection.input_audio_buffer.append(audio=base64.b64encode(chunk).decode())

    def commit(self):
        self.connection.input_audio_buffer.commit()

    def settle(self):
        """The events that all sent so far leads to. It clears the buffer."""
        self.connection.input_audio_buffer.clear()
        events = []
        while not of_kind(events, "cleared") or len(of_kind(events, "committed")) > len(
            of_kind(events, "completed") + of_kind(events, "failed")
        ):
            events.append(self.receive())
        check_order(events)
        return [event for event in events if not event["type"].endswith(".cleared")]


def check_order(events):
    """Items form a chain, and each has its deltas and its end before the next has any."""
    assert len({event["event_id"] for event in events}) == len(events)
    committed = of_kind(events, "committed")
    items = [event["item_id"] for event in committed]
    assert len(set(items)) == len(items)
    assert [event["previous_item_id"] for event in committed[1:]] == items[:-1]
    told = [event for event in events if event["type"].startswith(TRANSCRIPTION)]
    assert [event["item_id"] for event in told] == sorted((each["item_id"] for each in told), key=items.index)
    for item in committed:
        *deltas, end = [event for event in told if event["item_id"] == item["item_id"]]
        assert events.index(item) < events.index([*deltas, end][0])
        if end["type"].endswith(".completed"):
            assert "".join(event["delta"] for event in deltas) == end["transcript"]


@contextmanager
def session(server, key=KEY, **connect):
    with client_for(server, key) as client, client.realtime.connect(**connect) as connection:
        yield Live(connection)
