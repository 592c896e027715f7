"""The names that the one served model goes by."""

import re
from typing import Any

from fastapi import APIRouter, Request
from starlette.requests import HTTPConnection

from auricle.server.errors import Failure
from auricle.server.state import service_of, settings_of

router = APIRouter()

OPENAI_TRANSCRIBERS = re.compile(
    r"whisper-1|gpt-realtime-whisper|gpt(-4o|-live)?(-mini)?-transcribe(-diarize)?(-\d{4}-\d\d-\d\d)?"
)


def served_names(connection: HTTPConnection) -> list[str]:
    settings = settings_of(connection)
    return list(dict.fromkeys([*(settings.served_names or [service_of(connection).name]), *settings.aliases]))


def resolve_model(connection: HTTPConnection, name: str | None, *, transcribing: bool = False) -> str:
    """The name to report for the one that a client asked for, or a 404."""
    names = served_names(connection)
    if not name:
        return names[0]
    if name in names or (transcribing and OPENAI_TRANSCRIBERS.fullmatch(name)):
        return name
    message = f"The model {name[:100]!r} is not served here; this server has {', '.join(map(repr, names))}."
    raise Failure(404, message, "model_not_found", "model")


def _card(request: Request, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "auricle",
        "max_model_len": service_of(request).plan.context_tokens,
    }


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_card(request, name) for name in served_names(request)]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
    return _card(request, resolve_model(request, name, transcribing=True))
