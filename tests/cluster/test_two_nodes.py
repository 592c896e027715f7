"""A real cluster of two nodes on this host, each with one core. The tests run in order, and use it up."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import openai
import psutil
import pytest

from auricle.bench.cluster import REPLICA, actors
from auricle.bench.launch import free_port, process_tree
from auricle.cluster import proxy
from auricle.cluster.run import QUIET, local_node, new_token
from tests import servers
from tests.cluster.processes import is_alive, session_folder
from tests.realtime import live
from tests.server import wire
from tests.servers import KEY, WHISPER, client_for, wait_until
from tests.shared import ROOT, SAMPLE, SAMPLE_TEXT

CLIENTS = 3
CONNECTION_ERROR = "connection error"
ENVIRONMENT = {**QUIET, **new_token(), **proxy.ENVIRONMENT, "AURICLE_API_KEY": KEY}


@pytest.fixture(scope="module")
def head():
    with local_node(1, ENVIRONMENT) as head:
        yield head
        processes = process_tree(head.pid)
    wait_until(lambda: not any(map(is_alive, processes)), 10)


@pytest.fixture(scope="module")
def worker(head):
    with local_node(1, ENVIRONMENT, head.address) as worker:
        yield worker


@pytest.fixture(scope="module")
def server(head, worker):
    flags = ("--replicas", 2, "--ray-address", head.address, "--client-timeout", 300)
    with servers.start(WHISPER, *flags, env=ENVIRONMENT) as server:
        wait_until(lambda: "Serving" in server.log(), 180)
        yield server


def refusal(head, model):
    with servers.start(model, "--ray-address", head.address, env=ENVIRONMENT, wait=False) as server:
        assert server.process.wait(180) == 1
        return server.log()


def transcribe(client):
    assert live.words(client.audio.transcriptions.create(model=WHISPER, file=SAMPLE).text) == live.words(
        SAMPLE_TEXT
    )


@contextmanager
def under_load(server):
    """Clients with the SDK's default retries. Any error that gets past those fails the test."""
    done, answered = threading.Event(), []

    def work():
        with client_for(server).with_options(max_retries=openai.DEFAULT_MAX_RETRIES) as client:
            while not done.is_set():
                answered.append(transcribe(client))

    def wait_for_more():
        enough = len(answered) + 2 * CLIENTS
        wait_until(lambda: len(answered) >= enough or any(each.done() for each in clients), 180)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(work) for _ in range(CLIENTS)]
        try:
            wait_for_more()
            yield
            wait_for_more()
        finally:
            done.set()
    for client in clients:
        client.result()


def outcomes_of_killing(server, victims):
    """What becomes of uploads that are half sent: enough of them that each proxy and replica holds some."""
    rest = SAMPLE.read_bytes() + b"\r\n--b--\r\n"
    length = len(wire.FILE_PART + rest)
    uploads = [wire.begin(server, wire.TRANSCRIPTIONS, length, wire.FILE_PART) for _ in range(16)]

    def finish(upload):
        try:
            upload.sendall(rest)
            status, body = wire.read_json(upload)
        except ConnectionError:
            return CONNECTION_ERROR
        assert status == 200 or body["error"]["code"] == "replica_unavailable"
        return status

    with under_load(server):
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return set(map(finish, uploads))


def test_a_bad_model_is_one_sentence(head, tmp_path):
    (line,) = refusal(head, tmp_path).splitlines()
    assert line.startswith("Error: ") and str(tmp_path) in line


def test_a_cluster_that_already_serves_is_refused(head, server):
    assert "Ray Serve already runs on this cluster" in refusal(head, WHISPER)
    assert server.is_healthy()


def test_a_replica_is_killed_under_load_and_replaced(server, worker):
    (victim,) = actors(worker.pid, REPLICA)
    processes = process_tree(victim.pid)
    assert outcomes_of_killing(server, [victim]) == {200, 503}
    assert not any(map(is_alive, processes))

    def replacement_has_answered():
        server.is_healthy()
        return any(
            re.search(rf"pid={each.pid}\b.* 200 ", server.log()) for each in actors(worker.pid, REPLICA)
        )

    wait_until(replacement_has_answered, 180)


def test_a_node_is_killed_under_load(server, worker):
    processes = process_tree(worker.pid)
    folder = session_folder(processes).parent
    assert outcomes_of_killing(server, processes) - {200, 503} == {CONNECTION_ERROR}
    shutil.rmtree(folder)


def test_sigterm_takes_down_the_app_and_leaves_the_cluster(server, head):
    server.process.terminate()
    assert server.process.wait(120) == 0
    wait_until(lambda: not actors(head.pid, "ray::Serve"))
    assert not server.is_healthy()
    assert any(process.name() == "raylet" for process in process_tree(head.pid) if is_alive(process))


def test_the_serve_config_for_kuberay_deploys(head, serve_config):
    (app,) = serve_config["applications"]
    port = free_port()
    serve_config["http_options"] = {"host": "127.0.0.1", "port": port}
    app["args"]["replica_cores"], app["args"]["settings"]["model"] = 1, WHISPER
    app["deployments"][0]["autoscaling_config"]["min_replicas"] = 1
    deployed = subprocess.run(
        [sys.executable, "-m", "tests.cluster.deploy", head.address],
        input=json.dumps(serve_config),
        cwd=ROOT,
        env=os.environ | ENVIRONMENT,
        text=True,
        stdout=subprocess.PIPE,
        check=True,
    )
    details = json.loads(deployed.stdout.splitlines()[-1])
    assert details["status"] == "RUNNING", details["message"]
    config = details["deployments"]["Replica"]["deployment_config"]
    assert config["max_ongoing_requests"] == config["max_queued_requests"] == 4 * 16 + 64
    assert config["autoscaling_config"]["max_replicas"] == 64
    assert KEY not in deployed.stdout
    transcribe(openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY))
    wire.error_of(httpx.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False), 401)
