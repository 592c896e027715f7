"""What sessions may hold, and how they end."""

import base64
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from auricle.sizes import MiB
from tests import servers
from tests.realtime.live import (
    RATE,
    check_order,
    of_kind,
    pause,
    pcm,
    session,
    spans_ms,
    speech,
    transcripts,
    words,
)
from tests.servers import wait_until, wait_until_idle
from tests.shared import SAMPLE_TEXT

SAID = words(SAMPLE_TEXT)


@pytest.fixture(scope="module")
def server():
    limits = "--max-sessions 2 --session-idle-timeout 2 --max-session-buffer 8 --client-timeout 1"
    with servers.start(servers.WHISPER, *limits.split()) as server:
        yield server


def wait_until_empty(server):
    wait_until(lambda: not server.metrics(servers.KEY)["websocket_connections_active"])
    wait_until_idle(server)
    assert "Traceback" not in server.log()


def until_closed(live, earlier=()):
    events = list(earlier)
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            events.append(live.receive())
    check_order(events)
    return events, closed.value.rcvd.code


def bare_socket(server):
    """A client that can stop in the middle of a message, and that reads only its handshake."""
    bare = socket.create_connection(("127.0.0.1", server.port))
    key = base64.b64encode(os.urandom(16)).decode()
    bare.sendall(
        f"GET /v1/realtime HTTP/1.1\r\nhost: localhost\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
        f"sec-websocket-version: 13\r\nsec-websocket-key: {key}\r\n\r\n".encode()
    )
    assert bare.recv(12) == b"HTTP/1.1 101"
    return bare


def frame(event):
    return Frame(Opcode.TEXT, json.dumps(event).encode()).serialize(mask=True)


def test_sessions_are_counted_and_idle_ones_end_after_their_last_words(server):
    with session(server) as silent, session(server) as speaking:
        speaking.append(pcm(speech()))
        with pytest.raises(InvalidStatus, match="429"), session(server):
            pass
        assert server.metrics()["websocket_connections_active"] == 2
        for live, expected in ((silent, []), (speaking, [SAID])):
            events, code = until_closed(live)
            assert list(map(words, transcripts(events))) == expected
            assert (events[-1]["error"]["code"], code) == ("session_idle", 1000)
    wait_until_empty(server)


def test_fast_audio_waits_for_the_model_and_a_long_turn_loses_no_word(server):
    with session(server) as live:
        live.update(turn_detection=None)
        live.append(pcm(*[speech(), pause(0.6)] * 6))
        live.commit()
        events = live.settle()
    assert words(" ".join(transcripts(events))) == SAID * 6
    # Two turns pass the bound of 8 s, so none is cut until the last but one has its transcript.
    commits, ends = of_kind(events, "committed"), of_kind(events, "completed")
    assert len(commits) >= 5
    assert all(events.index(end) < events.index(later) for end, later in zip(ends, commits[2:], strict=False))


def test_memory_is_flat_over_a_long_session_and_its_clock_stays_true(server):
    front, resident = server.processes()[0], []
    with session(server) as live:
        live.update(format={"type": "audio/pcmu"})
        for _ in range(3):
            live.append(b"\xff" * 8000 * 300)
            assert not live.settle()
            resident.append(front.memory_info().rss)
        live.update(format={"type": "audio/pcm"})
        live.append(pcm(pause(1), speech(), pause(1)))
        ((start_ms, _),) = spans_ms(live.settle())
    assert start_ms == pytest.approx(900_700, abs=150)
    assert resident[2] - resident[0] < 4 * MiB  # Their samples alone would be 37 MiB.


def test_an_unfinished_message_is_paid_for_on_disk_and_freed_with_its_client(server):
    with bare_socket(server) as bare:
        bare.sendall(frame({"type": "input_audio_buffer.append", "audio": "A" * 16 * MiB})[: 12 * MiB])
        wait_until(lambda: server.metrics()["used_bytes:spool"] > 11 * MiB)
        assert 0 < server.metrics()["used_bytes:queue"] < 2 * MiB
    wait_until_empty(server)


def test_a_client_that_leaves_its_turns_behind_frees_them(server):
    audio = base64.b64encode(pcm(*[speech(), pause(1)] * 20)).decode()
    with bare_socket(server) as bare:
        bare.sendall(frame({"type": "input_audio_buffer.append", "audio": audio}))
        wait_until(lambda: server.metrics()["num_requests_running"])
    wait_until_empty(server)


def test_a_client_that_reads_nothing_is_dropped(server):
    echoed = {"audio": {"input": {"transcription": {"keywords": [" " * 4000] * 50}}}}
    with bare_socket(server) as bare, pytest.raises(ConnectionError):
        while True:
            bare.sendall(frame({"type": "session.update", "session": echoed}))
    wait_until_empty(server)


def test_sessions_side_by_side_each_get_their_own_words(whisper_server):
    def converse(seconds):
        with session(whisper_server) as live:
            live.append(pcm(speech()[: round(seconds * RATE)], pause(1)))
            return words(*transcripts(live.settle()))

    lengths_s = (1.6, 3, 10)
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(converse, lengths_s))
    assert together == list(map(converse, lengths_s))
    assert len(set(map(len, together))) == len(lengths_s)


def test_sigterm_finishes_the_turns_and_then_closes(server):
    """The last test of this module, since it ends the server."""
    with session(server) as live:
        live.append(pcm(speech(), pause(1), speech()))
        live.connection.session.update(session={"type": "transcription"})
        events = [live.receive()]
        while not of_kind(events, "updated"):
            events.append(live.receive())
        server.process.terminate()
        events, code = until_closed(live, events)
    assert list(map(words, transcripts(events))) == [SAID, SAID]
    assert (events[-1]["error"]["code"], code) == ("server_shutdown", 1012)
    assert server.process.wait(60) == 0
