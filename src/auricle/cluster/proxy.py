"""The guard in each of Ray Serve's proxies: the server's door and socket limits, ahead of Ray's queues."""

import asyncio
import pickle
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn.config
from ray.exceptions import RayError
from ray.experimental import internal_kv
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from wsproto import events

from auricle.budget import Budget
from auricle.cluster.link import HEADERS, MORE, RECEIPT, Link, hide_headers, reveal_headers
from auricle.errors import Overloaded
from auricle.server.app import middleware_for
from auricle.server.connection import MAX_HEAD_BYTES, GuardedConnection
from auricle.server.door import Door
from auricle.server.errors import Failure, describe
from auricle.server.metrics import Metrics
from auricle.server.realtime.transport import GuardedSocket
from auricle.server.responses import EVENT_STREAM, encode_event
from auricle.server.settings import Listener, Settings

# What Ray's controller and proxies must start with. Our socket limits are written for asyncio's own loop.
ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.install", "RAY_USE_UVLOOP": "0"}
SETTINGS_KEY = b"auricle.settings"
REFRESH_S = 2.0
RAY_HEALTH_PATH, RAY_ROUTES_PATH = "/-/healthz", "/-/routes"
TRY_AGAIN_LATER = 1013  # A WebSocket's close code.


def publish(settings: Settings, max_connections: int) -> None:
    """Through Ray's store, since an environment variable would put the keys into its logs."""
    internal_kv._internal_kv_put(SETTINGS_KEY, pickle.dumps((settings, max_connections)))


def withdraw() -> None:
    internal_kv._internal_kv_del(SETTINGS_KEY)


def install() -> list[Middleware]:
    """Ray calls this in each proxy, before it starts a uvicorn that it offers no way to configure."""
    published = _Published()
    protocols: dict[Any, Any] = uvicorn.config.HTTP_PROTOCOLS
    protocols["auto"] = partial(_connection, published)
    return [Middleware(Guard, published)]


class _Published:
    """The latest settings. A proxy can start before the app is built, and outlasts its updates."""

    def __init__(self) -> None:
        self.settings: Settings | None = None
        self.max_connections = Listener.max_connections
        self._refresh()
        threading.Thread(target=self._follow, daemon=True).start()

    def _refresh(self) -> None:
        if stored := internal_kv._internal_kv_get(SETTINGS_KEY):
            self.settings, self.max_connections = pickle.loads(stored)

    def _follow(self) -> None:
        while True:
            time.sleep(REFRESH_S)
            with suppress(RayError):
                self._refresh()


def _connection(published: _Published, config: uvicorn.Config, **kwargs: Any) -> GuardedConnection:
    config.timeout_keep_alive = (published.settings or Settings).client_timeout_s  # type: ignore[assignment]
    config.h11_max_incomplete_event_size = MAX_HEAD_BYTES
    config.ws_protocol_class = _FragmentSocket
    config.ws_per_message_deflate, config.ws_ping_interval = False, None
    return GuardedConnection(config=config, max_connections=published.max_connections, **kwargs)


class _FragmentSocket(GuardedSocket):
    """Hands a message on as it arrives. The replica joins the fragments, within its plan."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, disk=Budget("spool space", 0), **kwargs)

    def take(self, event: events.Message[Any]) -> bool:
        data = event.data.encode() if isinstance(event.data, str) else bytes(event.data)
        self.hand_over({"bytes": data, MORE: not event.message_finished})
        return True


class Guard:
    def __init__(self, app: ASGIApp, published: _Published) -> None:
        self._ray, self._published, self._metrics = app, published, Metrics()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == RAY_HEALTH_PATH:
            return await self._ray(hide_headers(scope), receive, send)
        settings, passage = self._published.settings, _Passage(self._ray, scope, receive, send)
        try:
            if settings is None:
                raise _unavailable()
            mounted = {**scope, "root_path": settings.root_path.rstrip("/")}
            await Door(passage.run, settings)(mounted, receive, send)
        except Failure as failure:
            await self._refusal(failure, settings or Settings())(scope, passage.leftovers, send)

    def _refusal(self, failure: Failure, settings: Settings) -> ASGIApp:
        """Behind the app's own middleware, so that it is answered as a replica would answer it."""

        async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
            raise failure

        app: ASGIApp = refuse
        for kind, args, kwargs in reversed(middleware_for(settings, self._metrics)):
            app = kind(app, *args, **kwargs)
        return app


class _Passage:
    """One request's way from its client, through Ray, to a replica and back."""

    def __init__(self, ray: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._ray, self._scope, self._client_receive, self._client_send = ray, scope, receive, send
        self._to_replica: asyncio.Queue[Message] = asyncio.Queue()  # The link bounds it.
        self._link = Link(self._to_replica.put)
        self._failure = _unavailable()
        self._start: Message | None = None
        self._body_read = self._ended = False

    async def run(self, *_: object) -> None:
        if self._scope["path"] == RAY_ROUTES_PATH:
            raise Failure(404, "Not Found.")
        reading = asyncio.create_task(self._read_client())
        try:
            await self._ray(hide_headers(self._scope), self._to_replica.get, self._write_client)
        finally:
            reading.cancel()
        if not self._ended:
            await self._break_off()

    async def leftovers(self) -> Message:
        """What a refusal has yet to read of the request."""
        return {"type": "http.request"} if self._body_read else await self._client_receive()

    async def _read_client(self) -> None:
        while not (message := await self._client_receive())["type"].endswith(".disconnect"):
            self._body_read = message["type"] == "http.request" and not message.get("more_body")
            # Once a replica has answered, the rest of an upload is dropped here.
            if not (self._start and message.get("more_body")):
                await self._link.send(message)
        self._ended = True
        self._to_replica.put_nowait(message)

    async def _write_client(self, message: Message) -> None:
        kind = message["type"]
        if kind == RECEIPT:
            return self._link.accept(message)
        if HEADERS in message:
            message = self._start = reveal_headers(message)
        elif not self._start:
            if message.get("status") == 429:
                self._failure = describe(Overloaded("Every replica is busy; try again shortly."))
            return  # Ray's own errors are plain text, and some are not ones that a client retries.
        self._ended |= kind == "websocket.close" or (kind.endswith(".body") and not message.get("more_body"))
        # The socket may be closed already. Ray hears of that from `_read_client`.
        with suppress(OSError, RuntimeError):
            await self._client_send(message)
        await self._link.acknowledge(message)

    async def _break_off(self) -> None:
        """An answer that can carry no error is left unfinished, which closes its connection."""
        if not self._start:
            raise self._failure
        if self._start["type"] == "websocket.accept":
            await self._write_client({"type": "websocket.close", "code": TRY_AGAIN_LATER})
        elif Headers(raw=self._start["headers"]).get("content-type", "").startswith(EVENT_STREAM):
            await self._write_client(
                {"type": "http.response.body", "body": encode_event(self._failure.body())}
            )


def _unavailable() -> Failure:
    return Failure(503, "No replica could answer; try again shortly.", "replica_unavailable")
