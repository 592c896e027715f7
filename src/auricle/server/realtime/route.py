"""The handshake: who gets a session."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter
from starlette.websockets import WebSocket, WebSocketDisconnect

from auricle.budget import Reservation
from auricle.errors import Overloaded
from auricle.server.models import resolve_model
from auricle.server.realtime.session import SESSION_BYTES, Session
from auricle.server.state import service_of, settings_of

router = APIRouter()

SUBPROTOCOL, BETA_SUBPROTOCOL = "realtime", "openai-beta.realtime-v1"
# Clients of OpenAI connect to one of these, and then ask for a transcription session.
CONVERSATION_MODELS = re.compile(r"gpt(-4o)?(-mini)?-realtime(?!-whisper).*")


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    name = socket.query_params.get("model", "")
    model = resolve_model(socket, None if CONVERSATION_MODELS.fullmatch(name) else name, transcribing=True)
    offered = socket.scope.get("subprotocols", [])
    beta = BETA_SUBPROTOCOL in offered or socket.headers.get("openai-beta") == "realtime=v1"
    with _seat(socket) as room:
        try:
            # A browser gives up unless one of its offers is taken.
            await socket.accept(SUBPROTOCOL if SUBPROTOCOL in offered else next(iter(offered), None))
        except OSError:  # The client has left already.
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                await Session(socket, model, room, tasks).run(beta=beta)
        except* WebSocketDisconnect:
            pass


@contextmanager
def _seat(socket: WebSocket) -> Iterator[Reservation]:
    """Sessions last, so they may take only half of the memory: their turns need the rest."""
    memory, state = service_of(socket).memory, socket.app.state
    most = min(settings_of(socket).max_sessions, memory.total_bytes // 2 // SESSION_BYTES)
    if state.num_sessions >= most:
        raise Overloaded(f"All {most} realtime sessions are in use; try again shortly.")
    state.num_sessions += 1
    try:
        with memory.reserve(SESSION_BYTES) as room:
            yield room
    finally:
        state.num_sessions -= 1
