import json
import signal
import socket
import subprocess
import sys
import tempfile

import httpx
import openai
import psutil
import pytest

from tests.server import wire
from tests.server.wire import error_of
from tests.servers import KEY, asking, client_for, start, wait_until, wait_until_idle


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_engine_fails_a_stream_clearly_and_comes_back(strict_server):
    create = client_for(strict_server).chat.completions.create
    restarts = strict_server.metrics(KEY)["engine_restarts_total"]
    stream = create(model="phi4", messages=asking("hi"), stream=True, extra_body={"ignore_eos": True})
    next(stream)
    strict_server.engine().kill()
    with pytest.raises(openai.APIError, match="engine stopped"):
        list(stream)
    with strict_server.http() as keyless:
        assert error_of(keyless.get("/health"), 503)["code"] == "engine_restarting"
    assert create(model="phi4", messages=asking("hi"), max_tokens=1).usage.completion_tokens == 1
    assert strict_server.is_healthy()
    assert strict_server.metrics(KEY)["engine_restarts_total"] == restarts + 1
    wait_until_idle(strict_server)


def test_a_hung_engine_is_replaced_and_the_waiting_request_answered(strict_server):
    hung = strict_server.engine()
    hung.suspend()
    reply = client_for(strict_server).chat.completions.create(
        model="phi4", messages=asking("hi"), max_tokens=1
    )
    assert reply.usage.completion_tokens == 1
    assert is_gone(hung)


def test_sigterm_answers_what_is_in_hand_fails_what_outlasts_the_timeout_and_exits(phi4_folder):
    body = json.dumps({"messages": asking("hi"), "max_tokens": 3, "ignore_eos": True}).encode()
    with start(phi4_folder, "--shutdown-timeout", 3) as server:
        short, stalled = (wire.begin(server, wire.CHAT, len(body), body[:10]) for _ in range(2))
        endless = wire.begin_chat(server, messages=asking("hi"), ignore_eos=True)
        wait_until(lambda: server.metrics()["http_requests_in_progress"] == 3)
        processes = server.processes()
        server.process.terminate()
        wait_until(lambda: not server.is_healthy())
        short.sendall(body[10:])
        assert wire.read_json(short)[1]["usage"]["completion_tokens"] == 3
        assert wire.read_error(endless)[1]["code"] == "engine_error"
        assert wire.is_closed_by_server(stalled)
        assert server.process.wait(60) == 0
        assert all(map(is_gone, processes))
        assert "Traceback" not in server.log()


def test_a_unix_socket_is_served_even_where_a_stale_one_lay(phi4_folder):
    # A socket's path is too short for pytest's folders on macOS.
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/socket"
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(path)
        with start(phi4_folder, "--uds", path, wait=False) as server:
            wait_until(lambda: "Serving" in server.log())
            with httpx.Client(transport=httpx.HTTPTransport(uds=path)) as http:
                assert http.get("http://auricle/v1/models").status_code == 200


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.parametrize("ready", [False, True])
def test_nothing_outlives_ctrl_c_or_sigkill(phi4_folder, tmp_path, number, status, ready):
    with start(phi4_folder, env={"TMPDIR": str(tmp_path)}, wait=ready) as server:
        wait_until(server.engine)
        if ready:
            connection = wire.begin_chat(server, messages=asking("hi"), ignore_eos=True, stream=True)
            assert connection.recv(15) == b"HTTP/1.1 200 OK"
        processes = server.processes()
        server.process.send_signal(number)
        assert server.process.wait(60) == status
        wait_until(lambda: all(map(is_gone, processes)))
        assert "Traceback" not in server.log()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("./nowhere --port 0", "is not a folder"),
        ("./nowhere --port {busy}", "Address already in use"),
        ("./nowhere --port 0 --ssl-certfile missing.pem", "certificate"),
        ("./nowhere --port 0 --api-key=", "must not be empty"),
        ("./nowhere --port 0 --allowed-origins example.com", "https://"),
    ],
)
def test_a_failed_start_is_one_sentence(arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = arguments.format(busy=busy.getsockname()[1]).split()
        result = subprocess.run(
            [sys.executable, "-m", "auricle", "serve", *arguments], capture_output=True, text=True
        )
    assert result.returncode == 1
    assert words in result.stderr
    assert result.stderr.count("\n") == 1
