"""What needs no running Ray."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import httpx
import pytest
from pydantic import ValidationError
from ray.serve.schema import ServeDeploySchema

from auricle.bench.launch import free_port
from auricle.cluster import proxy, replica
from auricle.cluster.deployment import Arguments, build, cores_for
from auricle.cluster.link import WINDOW_BYTES, Link
from auricle.engine.planner import make_plan
from auricle.errors import SetupError
from auricle.hardware import Hardware
from auricle.models.checkpoint import Checkpoint
from auricle.models.registry import read_spec
from auricle.options import EngineOptions, Limits
from auricle.server.settings import Settings
from auricle.sizes import GiB
from tests import servers
from tests.server import wire


@pytest.mark.parametrize("body_bytes", [0, 1000, WINDOW_BYTES, 3 * WINDOW_BYTES])
def test_a_link_delivers_everything_in_order_and_queues_one_window(body_bytes):
    messages = [{"type": "http.request", "body": bytes(body_bytes), "index": index} for index in range(600)]

    async def carry():
        queue = asyncio.Queue()

        async def return_receipt(receipt):
            sender.accept(receipt)

        async def send_all():
            for message in messages:
                await sender.send(message)

        sender, receiver = Link(queue.put), Link(return_receipt)
        sending = asyncio.create_task(send_all())
        for message in messages:
            await asyncio.sleep(0)
            assert (queue.qsize() - 1) * max(body_bytes, 1024) < WINDOW_BYTES
            assert await queue.get() is message
            await receiver.acknowledge(message)
        await sending

    asyncio.run(carry())


@pytest.mark.parametrize(
    ("replicas", "node_cores", "share"),
    [(1, [8], 8), (3, [8], 2), (3, [2], 0.666), (2, [16, 2], 8), (5, [8, 8], 2), (4, [8, 8], 4)],
)
def test_replicas_get_the_largest_equal_share_of_cores(replicas, node_cores, share):
    assert cores_for(replicas, node_cores) == share


def test_a_replicas_plan_follows_its_share_of_the_host():
    host = Hardware("cpu", "CPU", 64 * GiB, 64 * GiB, 64 * GiB, 32, False, GiB)
    options = EngineOptions(host_share=1 / 8)
    spec = read_spec(Checkpoint.open(servers.WHISPER), options)
    plan = make_plan(spec, host, options, Limits())
    assert (plan.hardware.cores, plan.limit_bytes) == (4, int(0.9 * 8 * GiB))
    assert make_plan(spec, host, replace(options, max_memory_bytes=20 * GiB), Limits()).limit_bytes == 8 * GiB
    with pytest.raises(SetupError, match="a replica's share is 1"):
        make_plan(spec, host, replace(options, host_share=1 / 64), Limits())


def test_a_replica_refuses_what_comes_past_no_guard(monkeypatch):
    monkeypatch.setattr(replica, "share_of_node", lambda: 1.0)
    monkeypatch.setattr(replica, "log_requests", lambda: None)
    transport = httpx.ASGITransport(replica.Replica(Settings()).__serve_build_asgi_app__())
    response = asyncio.run(httpx.AsyncClient(transport=transport).get("http://localhost/health"))
    assert wire.error_of(response, 503)["code"] == "unguarded"


def test_the_ray_service_fits_rays_schema_and_guards_every_node(ray_service, serve_config):
    (app,) = ServeDeploySchema.model_validate(serve_config).applications
    arguments = Arguments.model_validate(app.args)
    cluster = ray_service["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        environment = {each["name"]: each.get("value") for each in container["env"]}
        assert environment.items() >= proxy.ENVIRONMENT.items() and arguments.api_key_variable in environment


def test_a_config_is_refused_without_the_guard_or_its_key(monkeypatch):
    arguments = Arguments(settings=Settings(), api_key_variable="NO_SUCH_KEY")
    with pytest.raises(SetupError, match="unguarded"):
        build(arguments)
    for name, value in proxy.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match="NO_SUCH_KEY"):
        build(arguments)


def test_a_misspelt_argument_is_refused():
    with pytest.raises(ValidationError, match="max_upload"):
        Arguments.model_validate({"settings": {"limits": {"max_upload": 1}}})


def test_a_missing_extra_is_one_sentence():
    program = "import sys; sys.modules['ray'] = None; from auricle.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", program, "serve", "--replicas", "2"], capture_output=True)
    assert ended.stderr == (
        b"Error: This needs ray, from Auricle's ray extra: in a checkout, pip install '.[ray]'.\n"
    )


def test_an_address_without_a_ray_is_one_sentence():
    with servers.start("--ray-address", f"127.0.0.1:{free_port()}", wait=False) as server:
        assert server.process.wait(120) == 1
        (line,) = server.log().splitlines()
    assert "No Ray answers" in line
