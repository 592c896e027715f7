"""GHSA-8397-8qf6-f2gm: one silent 600 s WAV exhausted vLLM's memory and ended the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from auricle.sizes import GiB, MiB
from tests import recordings
from tests.server.wire import CHAT, error_of
from tests.servers import asking, audio_part, wait_until, wait_until_idle


def body_for(audio, question="Describe this."):
    return json.dumps({"messages": asking(audio_part(audio), question), "max_tokens": 4}).encode()


@pytest.fixture(scope="module")
def ten_minutes():
    return body_for(recordings.silence(600))


def audio_tokens(server, body):
    with server.http() as http:
        usage = http.post(CHAT, content=body).raise_for_status().json()["usage"]
        assert http.get("/health").status_code == 200
    return usage["prompt_tokens_details"]["audio_tokens"]


def test_the_advisorys_requests_are_answered_and_memory_comes_back(phi4_server, ten_minutes):
    assert audio_tokens(phi4_server, body_for(recordings.silence(5))) == 63
    idle_bytes = phi4_server.resident_bytes()
    with phi4_server.watch_memory() as peak:
        for _ in range(3):
            assert audio_tokens(phi4_server, ten_minutes) == 7500
    assert peak.resident_bytes - idle_bytes <= 300 * MiB
    wait_until_idle(phi4_server)
    wait_until(lambda: phi4_server.resident_bytes() - idle_bytes < 32 * MiB, 10)
    assert phi4_server.metrics()["engine_restarts_total"] == 0


def test_eight_at_once_all_succeed_within_three_gib(phi4_server, ten_minutes):
    with phi4_server.watch_memory() as peak, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(audio_tokens, [phi4_server] * 8, [ten_minutes] * 8)) == [7500] * 8
    assert peak.resident_bytes <= 3 * GiB


def test_a_large_body_that_is_refused_is_freed_at_once(phi4_server):
    front, body = phi4_server.processes()[0], body_for(b"text" * 8 * MiB)
    idle_bytes = front.memory_info().rss
    with phi4_server.http() as http:
        for _ in range(3):
            error_of(http.post(CHAT, content=body), 400)
    # What was freed inside the heap stays resident until the next trim, which collects no cycles.
    wait_until(lambda: front.memory_info().rss - idle_bytes < len(body) / 2, 5)
