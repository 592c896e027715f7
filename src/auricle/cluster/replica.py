"""One replica: the server's app with its engine, at the far end of a proxy's link."""

import asyncio
from dataclasses import replace

import ray
from prometheus_client import disable_created_metrics
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as ray_replica
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from auricle.budget import Budget
from auricle.cluster.link import HEADERS, MORE, RECEIPT, Link, hide_headers, reveal_headers
from auricle.server.app import create_app
from auricle.server.errors import Failure
from auricle.server.realtime.inbox import PARCEL, SHUTDOWN, Parcel
from auricle.server.run import log_requests
from auricle.server.settings import Settings

ANSWER_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")


def share_of_node() -> float:
    """What Ray has granted this process of its node's GPUs or, without one, of its cores."""
    context = ray.get_runtime_context()
    granted = context.get_assigned_resources()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    resource = "GPU" if granted.get("GPU") else "CPU"
    return granted[resource] / node["Resources"][resource]


def _listen_on_this_node(server: object, every_interface: str) -> int:
    return add_port_to_grpc_server(server, build_address(ray.util.get_node_ip_address(), 0))


class Replica:
    def __init__(self, settings: Settings) -> None:
        log_requests()
        disable_created_metrics()
        # Ray is about to open a port of its own here, on every interface even where the node is on loopback.
        ray_replica.add_port_to_grpc_server = _listen_on_this_node
        self._app = create_app(replace(settings, engine=replace(settings.engine, host_share=share_of_node())))
        self._sessions: set[_Visit] = set()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await self._serve(scope, receive, send)

        return app  # uvicorn would take a bound method for an app of ASGI 2.

    async def end_sessions(self) -> None:
        """Ray waits for a WebSocket as for any request, and does not tell it that the replica is stopping."""
        for visit in self._sessions:
            visit.inbox.put_nowait({"type": "websocket.receive", SHUTDOWN: True})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if HEADERS not in scope:
            refusal = Failure(
                503, "This proxy runs without Auricle's guard, so it may not serve.", "unguarded"
            )
            return await refusal.response()(scope, receive, send)
        visit = _Visit(send, self._app.state.service.disk)
        if scope["type"] == "websocket":
            self._sessions.add(visit)
        listening = asyncio.create_task(visit.listen(receive, f"{scope['type']}.disconnect"))
        try:
            await self._app(reveal_headers(scope), visit.receive, visit.send)
        finally:
            listening.cancel()
            visit.arriving.close()
            self._sessions.discard(visit)


class _Visit:
    """One request, shown to the app as the server's own transport would show it."""

    def __init__(self, send: Send, disk: Budget) -> None:
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()  # The link bounds it.
        self.arriving = Parcel(disk)
        self._link, self._disk = Link(send), disk

    async def listen(self, receive: Receive, disconnect: str) -> None:
        """Ends with a disconnect, which a proxy that has died cannot send."""
        try:
            while (message := await receive())["type"] != disconnect:
                (self._link.accept if message["type"] == RECEIPT else self.inbox.put_nowait)(message)
        except ray.exceptions.RayError:
            message = {"type": disconnect, "code": 1006}
        self._link.close()
        self.inbox.put_nowait(message)

    async def receive(self) -> Message:
        while True:
            message = await self.inbox.get()
            if message["type"].endswith(".disconnect"):
                self.inbox.put_nowait(message)  # For whoever asks next.
                return message
            await self._link.acknowledge(message)
            if MORE not in message:
                return message
            self.arriving.write(message["bytes"])
            if not message[MORE]:
                parcel, self.arriving = self.arriving, Parcel(self._disk)
                return {"type": "websocket.receive", PARCEL: parcel}

    async def send(self, message: Message) -> None:
        await self._link.send(hide_headers(message) if message["type"] in ANSWER_STARTS else message)
