import socket
import time
from contextlib import ExitStack, suppress

import pytest

from auricle.server.body import READ_BYTES
from auricle.sizes import MiB
from tests import recordings
from tests.server import wire
from tests.server.wire import CHAT, FILE_PART, FORM, TRANSCRIPTIONS, error_of
from tests.servers import KEY, asking, audio_part, client_for, wait_until, wait_until_idle

SHORT = {"messages": asking(audio_part(recordings.silence(1))), "max_tokens": 1}


@pytest.fixture
def http(strict_server):
    with strict_server.http(KEY) as http:
        yield http
    wait_until_idle(strict_server)
    assert "Traceback" not in strict_server.log()


def test_the_model_cards_command_starts_a_correct_server(strict_server, http):
    client = client_for(strict_server)
    assert [model.id for model in client.models.list()] == ["phi4", "other", "speech"]
    assert client.chat.completions.create(model="speech", **SHORT).model == "speech"
    four_clips = {"messages": asking(*[audio_part(recordings.silence(1))] * 4)}
    assert "limit is 3" in error_of(http.post(CHAT, json=four_clips), 400)["message"]
    with strict_server.http() as keyless:
        assert [keyless.get(f"/proxied/{path}").status_code for path in ("health", "v1/models")] == [200, 401]


def test_audio_past_vllms_variable_is_refused_on_every_route(http):
    audio = recordings.silence(21)
    for response in (
        http.post(TRANSCRIPTIONS, files={"file": audio}),
        http.post(CHAT, json={"messages": asking(audio_part(audio))}),
    ):
        assert "20 s" in error_of(response, 400)["message"]


@pytest.mark.parametrize(("path", "limit"), [(CHAT, "4 MiB"), (TRANSCRIPTIONS, "6 MiB")])
def test_a_large_body_is_a_413_whether_declared_or_chunked(strict_server, http, path, limit):
    status, error = wire.read_error(wire.begin(strict_server, path, 2**40))
    assert status == 413
    assert limit in error["message"]
    chunks = iter([FILE_PART, *[bytes(MiB)] * 20])
    assert limit in error_of(http.post(path, content=chunks, headers={"content-type": FORM}), 413)["message"]


def test_json_that_is_all_structure_is_refused_unparsed(http):
    assert "brackets" in error_of(http.post(CHAT, content=b"[" + b"{}," * 10**6), 413)["message"]


def test_senders_that_declare_much_and_go_silent_hold_nobody_up(strict_server, http):
    silent = [wire.begin(strict_server, TRANSCRIPTIONS, 6 * MiB, FILE_PART) for _ in range(10)]
    assert http.post(CHAT, json=SHORT).status_code == 200
    assert [wire.read_error(connection)[0] for connection in silent] == [408] * 10


@pytest.mark.parametrize("path", [CHAT, TRANSCRIPTIONS])
def test_an_unfinished_body_holds_no_more_memory_than_one_read(strict_server, http, path):
    field = b'--b\r\ncontent-disposition: form-data; name="prompt"\r\n\r\n' + b"a" * 900_000
    with wire.begin(strict_server, path, 2 * MiB, field):
        metrics = wait_until(
            lambda: (now := strict_server.metrics(KEY))["used_bytes:spool"] > 800_000 and now
        )
    assert metrics["used_bytes:queue"] == READ_BYTES


def test_a_sender_that_trickles_is_timed_out(strict_server):
    connection = wire.begin(strict_server, CHAT, 1000)
    connection.setblocking(False)
    for _ in range(600):
        connection.send(b" ")
        time.sleep(0.1)
        with suppress(BlockingIOError):
            connection.recv(1, socket.MSG_PEEK)
            break
    connection.settimeout(1)
    assert wire.read_error(connection)[0] == 408


def test_bodies_that_do_not_fit_together_get_429_until_one_leaves(strict_server, http):
    with wire.begin(strict_server, TRANSCRIPTIONS, 6 * MiB, FILE_PART + bytes(11 * MiB // 2)):
        wait_until(lambda: strict_server.metrics(KEY)["used_bytes:spool"] > 5 * MiB)
        refused = http.post(CHAT, json=SHORT | {"padding": "x" * 3 * MiB})
    assert error_of(refused, 429)["code"] == "overloaded"
    assert int(refused.headers["retry-after"]) > 0
    wait_until_idle(strict_server)
    assert strict_server.metrics(KEY)["admission_rejections_total"] == 1
    assert http.post(CHAT, json=SHORT | {"padding": "x" * 3 * MiB}).status_code == 200


@pytest.mark.parametrize("extra", ["a: " + "b" * 20_000 + "\r\n", "a: b\r\n" * 200, "no colon\r\n"], ids=len)
def test_a_huge_or_broken_head_is_a_400(strict_server, http, extra):
    status, error = wire.read_error(wire.begin(strict_server, CHAT, 0, extra=extra))
    assert status == 400
    assert "head" in error["message"]


def test_a_connection_that_never_completes_a_head_is_closed(strict_server):
    connections = [wire.connect(strict_server) for _ in range(2)]
    connections[0].sendall(b"GET /health HTTP/1.1\r\nhost")
    assert all(map(wire.is_closed_by_server, connections))


def test_at_the_cap_idle_connections_give_way_and_work_in_hand_does_not(strict_server, http):
    with ExitStack() as stack:
        stack.enter_context(wire.begin_chat(strict_server, messages=asking("hi"), ignore_eos=True))
        wait_until(lambda: strict_server.metrics(KEY)["num_requests_running"])
        for _ in range(100):
            stack.enter_context(wire.connect(strict_server))
        assert http.post(CHAT, json=SHORT).status_code == 200
        assert len(strict_server.processes()[0].net_connections()) <= 1 + 32
        assert strict_server.metrics(KEY)["http_requests_in_progress"] == 1


def test_a_reader_that_stops_is_dropped_and_its_work_cancelled(strict_server, http):
    endless = {"messages": asking("hi"), "ignore_eos": True, "stream": True, "n": 16}
    with wire.begin_chat(strict_server, **endless, logprobs=True, top_logprobs=20) as connection:
        assert connection.recv(15) == b"HTTP/1.1 200 OK"
        assert http.post(CHAT, json=SHORT).status_code == 200
        wait_until_idle(strict_server)
        assert wire.is_closed_by_server(connection)
