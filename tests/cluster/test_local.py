"""`auricle serve --replicas` on the Ray that it starts. The tests share one server, and the last ends it."""

import re
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address

import numpy as np
import openai
import pytest

from auricle.bench.cluster import PROXY, REPLICA, actors, flood, floods
from auricle.sizes import MiB
from tests import recordings, servers
from tests.cluster.processes import is_alive, session_folder
from tests.realtime import live
from tests.server import wire
from tests.servers import ALLOWED_ORIGIN, KEY, WHISPER, client_for, wait_until, wait_until_idle
from tests.shared import SAMPLE, SAMPLE_TEXT

LIMIT_BYTES = 64 * MiB
# One sequence and two sessions, so Ray gives the replica 6 requests and queues as many.
MAX_REQUESTS = 6
REPLICA_CORES = 1


@pytest.fixture(scope="module")
def server():
    flags = ["--replicas", 1, "--replica-cores", REPLICA_CORES, "--max-num-seqs", 1, "--max-sessions", 2]
    flags += ["--api-key", KEY, "--allowed-origins", ALLOWED_ORIGIN, "--max-upload-size", LIMIT_BYTES]
    with servers.start(WHISPER, *flags) as server:
        wait_until(lambda: "Serving" in server.log())
        yield server


@contextmanager
def frozen(server):
    (replica,) = actors(server.process.pid, REPLICA)
    replica.suspend()
    try:
        yield
    finally:
        replica.resume()


def test_transcribes_whole_and_streamed(server):
    create = client_for(server).audio.transcriptions.create
    text = create(model=WHISPER, file=SAMPLE).text
    *deltas, done = create(model=WHISPER, file=SAMPLE, stream=True)
    assert live.words(text) == live.words(SAMPLE_TEXT)
    assert "".join(event.delta for event in deltas) == done.text == text


def test_a_realtime_session_takes_events_larger_than_the_window(server):
    with live.session(server) as session:
        session.append(live.pcm(live.speech(), live.pause(3)), chunk_bytes=MiB)
        assert live.words(" ".join(live.transcripts(session.settle()))) == live.words(SAMPLE_TEXT)


def test_more_events_than_a_window_pass_both_ways(server):
    with live.session(server) as session:
        for _ in range(600):
            session.connection.input_audio_buffer.clear()
        assert len(live.of_kind([session.receive() for _ in range(600)], "cleared")) == 600


def test_a_client_that_leaves_a_stream_cancels_its_work(server):
    repeats, tokens_before = 100, server.metrics(KEY)["generation_tokens_total"]
    long = recordings.encode(np.tile(recordings.read(SAMPLE), repeats))
    with client_for(server).audio.transcriptions.create(model=WHISPER, file=long, stream=True) as events:
        next(events)
    wait_until_idle(server)
    tokens = server.metrics(KEY)["generation_tokens_total"] - tokens_before
    assert tokens < repeats * len(SAMPLE_TEXT.split()) / 4


def test_the_page_is_public_and_has_one_request_id(server):
    with server.http() as http:
        page = http.get("/", headers={"x-request-id": "the-client's", "x-request-timeout-seconds": "1e-9"})
        assert page.status_code == 200 and "<html" in page.text
        assert re.fullmatch("[0-9a-f]{32}", page.headers["x-request-id"])
        assert http.get("/-/healthz").status_code == 200
        wire.error_of(http.get("/-/routes", headers={"authorization": f"Bearer {KEY}"}), 404)


def test_the_proxy_turns_strangers_away_without_a_replica(server):
    with frozen(server), server.http("sk-wrong") as http:
        refused = http.get("/v1/models", headers={"origin": ALLOWED_ORIGIN})
        assert wire.error_of(refused, 401)["code"] == "invalid_api_key"
        assert refused.headers["access-control-allow-origin"] == ALLOWED_ORIGIN
        preflight = {"origin": ALLOWED_ORIGIN, "access-control-request-method": "POST"}
        assert http.options(wire.TRANSCRIPTIONS, headers=preflight).status_code == 200
        wire.error_of(http.get("/health", headers={"x-filler": "x" * 20_000}), 400)
        with pytest.raises(Exception, match="401"), live.session(server, "sk-wrong"):
            pass


def test_an_upload_waits_for_its_replica_and_not_in_the_proxy(server):
    with frozen(server), wire.begin(server, wire.TRANSCRIPTIONS, LIMIT_BYTES, wire.FILE_PART) as connection:
        connection.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(LIMIT_BYTES // MiB // 2):  # Far more than the kernel's buffers.
                connection.sendall(bytes(MiB))
    wait_until_idle(server)


def test_floods_of_uploads_grow_neither_proxy_nor_replica(server):
    stranger, oversized, legal, crowd = results = floods(server, KEY, LIMIT_BYTES).values()
    assert (stranger.statuses, oversized.statuses, legal.statuses) == ({401: 1}, {413: 1}, {200: 1})
    assert 200 in crowd.statuses and crowd.statuses.keys() <= {200, 429}
    for result in results:
        assert max(result.proxy_growth_bytes, result.replica_growth_bytes) < 0.75 * LIMIT_BYTES


def test_a_huge_event_is_refused_without_being_held(server):
    def send():
        with live.session(server) as session:
            session.connection._connection.send("x" * LIMIT_BYTES)
            assert "send it in parts" in session.receive()["error"]["message"]
        return 101

    result = flood(server, send, 1)
    assert max(result.proxy_growth_bytes, result.replica_growth_bytes) < LIMIT_BYTES / 4


def test_overflow_is_an_error_that_the_sdk_retries(server):
    with ExitStack() as stack, client_for(server).with_options(timeout=0.1) as client:
        held = []

        def refusal():
            held.append(stack.enter_context(wire.begin(server, wire.TRANSCRIPTIONS, MiB, wire.FILE_PART)))
            try:
                client.models.list()
            except openai.APIError as error:
                return error if isinstance(error, openai.RateLimitError) else None

        error = wait_until(refusal)
    assert len(held) >= MAX_REQUESTS
    assert error.code == "overloaded" and error.response.headers["retry-after"]
    wait_until(server.is_healthy)
    wait_until_idle(server)


def test_a_replica_keeps_to_its_cores_and_its_plan(server):
    (replica,) = actors(server.process.pid, REPLICA)
    assert replica.memory_info().rss < server.metrics(KEY)["planned_part_bytes:front process:host"]
    assert server.engine().environ()["OMP_NUM_THREADS"] == str(REPLICA_CORES)


def test_ray_listens_on_loopback_only_and_runs_no_dashboard(server):
    processes = server.processes()
    hosts = [each.laddr.ip for p in processes for each in p.net_connections() if each.status == "LISTEN"]
    assert len(hosts) > 3
    assert [host for host in hosts if not ip_address(host.removeprefix("::ffff:")).is_loopback] == []
    assert not any(part.endswith("dashboard.py") for process in processes for part in process.cmdline())
    assert actors(server.process.pid, PROXY)[0].environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def test_no_log_has_the_key(server):
    logs = [path for path in session_folder(server.processes()).glob("logs/**/*") if path.is_file()]
    assert len(logs) > 5
    assert [path.name for path in logs if KEY.encode() in path.read_bytes()] == []
    assert "POST /v1/audio/transcriptions 200" in server.log() and KEY not in server.log()
    assert "Traceback" not in server.log()


def test_sigterm_answers_what_is_in_hand_and_leaves_nothing(server):
    processes, folder = server.processes(), session_folder(server.processes())
    audio, end = SAMPLE.read_bytes(), b"\r\n--b--\r\n"
    upload = wire.begin(server, wire.TRANSCRIPTIONS, len(wire.FILE_PART + audio + end), wire.FILE_PART)
    with live.session(server):
        wait_until(lambda: server.metrics(KEY)["http_requests_in_progress"])
        server.process.terminate()
        wait_until(lambda: not server.is_healthy())
        with server.http() as http:
            wire.error_of(http.get("/health"), 503)
        upload.sendall(audio + end)
        status, body = wire.read_json(upload)
        assert status == 200 and live.words(body["text"]) == live.words(SAMPLE_TEXT)
        assert server.process.wait(60) == 0
    wait_until(lambda: not any(map(is_alive, processes)))
    assert not folder.exists()
