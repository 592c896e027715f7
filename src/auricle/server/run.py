"""The app as a process of its own: its socket, its start and its end."""

import asyncio
import logging
import os
import resource
import signal
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from types import FrameType

import uvicorn
from fastapi import FastAPI
from prometheus_client import disable_created_metrics

from auricle.api.service import Service
from auricle.child import kill_children
from auricle.errors import SetupError
from auricle.server.app import create_app
from auricle.server.connection import MAX_HEAD_BYTES, GuardedConnection
from auricle.server.realtime.transport import GuardedSocket
from auricle.server.settings import Listener, Settings

logger = logging.getLogger("auricle.server")

LAST_WORDS_S = 1.0


def serve(settings: Settings, listener: Listener) -> None:
    """Returns after SIGTERM, once the requests in hand are answered."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _quit_now)
    allow_open_files(listener.max_connections)
    disable_created_metrics()
    with bound_socket(listener) as bound:
        asyncio.run(_serve(settle(settings, listener, bound), listener, bound))


def settle(settings: Settings, listener: Listener, bound: socket.socket) -> Settings:
    """Checks the listener, and returns the settings as they follow from its address."""
    if listener.ssl_keyfile and not listener.ssl_certfile:
        raise SetupError("--ssl-keyfile needs --ssl-certfile.")
    if listener.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                listener.ssl_certfile, listener.ssl_keyfile
            )
        except OSError as error:
            raise SetupError(f"The TLS certificate or its key cannot be loaded: {error}.") from None
    local = not listener.uds and ip_address(bound.getsockname()[0]).is_loopback
    if not (local or listener.uds or settings.api_keys):
        logger.warning("There is no --api-key, so whoever can reach %s can use it.", listener.host)
    return replace(settings, loopback_only=local)


def log_requests() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("auricle").setLevel(logging.INFO)
    # Its warnings quote what clients sent.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, drain_s: float) -> None:
        super().__init__(config)
        self._service, self._drain_s = service, drain_s

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """When time is up, closing the engine gives each request an error that its client will retry."""
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._drain_s)
        if not draining.done():
            await self._service.engine.close()
            await asyncio.wait([draining], timeout=LAST_WORDS_S)
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        await draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT or self.should_exit:
            _quit_now(sig, frame)
        self.should_exit = True


async def _serve(settings: Settings, listener: Listener, bound: socket.socket) -> None:
    app = create_app(settings)
    config = _configure(app, settings, listener)
    async with app.router.lifespan_context(app):
        with _explained(listener):
            bound.listen()
        logger.info("Serving %s at %s", app.state.service.name, url_of(listener, bound))
        await _Server(config, app.state.service, listener.shutdown_timeout_s).serve([bound])


def _configure(app: FastAPI, settings: Settings, listener: Listener) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=partial(GuardedConnection, max_connections=listener.max_connections),  # type: ignore[arg-type]
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        timeout_keep_alive=settings.client_timeout_s,  # type: ignore[arg-type]
        ws=GuardedSocket,
        ws_per_message_deflate=False,
        # A client's pong would queue behind its audio. The idle limit finds those that have gone.
        ws_ping_interval=None,
        ssl_keyfile=listener.ssl_keyfile,
        ssl_certfile=listener.ssl_certfile,
        # The lifespan is entered by `_serve`, where a SetupError stays an exception and is no traceback.
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )


@contextmanager
def bound_socket(listener: Listener) -> Iterator[socket.socket]:
    """Bound before the model loads, to fail early; it refuses connections until the model is ready."""
    with _explained(listener):
        if listener.uds:
            _remove_if_stale(listener)
            bound = socket.socket(socket.AF_UNIX)
            bound.bind(str(listener.uds))
        else:
            family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
            # asyncio turns off Nagle's algorithm only where the protocol is named.
            bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind((listener.host, listener.port))
    with bound:
        yield bound


def _remove_if_stale(listener: Listener) -> None:
    if listener.uds and listener.uds.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(listener.uds))
            except ConnectionRefusedError:
                listener.uds.unlink()


@contextmanager
def _explained(listener: Listener) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = listener.uds or f"{listener.host}:{listener.port}"
        raise SetupError(f"Cannot listen on {place}: {error.strerror or error}.") from None


def url_of(listener: Listener, bound: socket.socket) -> str:
    if listener.uds:
        return f"unix:{listener.uds}"
    host, port = bound.getsockname()[:2]
    return f"{'https' if listener.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def allow_open_files(max_connections: int) -> None:
    """A request holds a socket and a file or two, and a shell's usual limit is 256 or 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * max_connections if hard == resource.RLIM_INFINITY else min(4 * max_connections, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _quit_now(number: int, frame: FrameType | None) -> None:
    """There is nothing to save, and unwinding could wait for a download or a thread."""
    kill_children()
    os._exit(128 + number)
