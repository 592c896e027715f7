"""The page at `/`: its static files, and what it needs to know of the model."""

from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Request, Response

from auricle.api.recognisers import PHI4_LANGUAGES
from auricle.models.phi4.prompt import Phi4Prompts
from auricle.models.whisper.languages import language_name
from auricle.server.errors import Failure
from auricle.server.models import served_names
from auricle.server.state import service_of

router = APIRouter(include_in_schema=False)

# Not from `mimetypes`, whose answers depend on the machine: browsers run no module of another type.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    file.name: file
    for file in (files("auricle.server") / "static").iterdir()
    if PurePath(file.name).suffix in MEDIA_TYPES
}
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return static("index.html")


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
def static(name: str) -> Response:
    if name not in FILES:
        raise Failure(404, "The page has no such file.")
    return Response(FILES[name].read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[PurePath(name).suffix])


@router.get("/about")
async def about(request: Request) -> dict[str, Any]:
    service = service_of(request)
    prompts = service.prompts
    is_phi4 = isinstance(prompts, Phi4Prompts)
    codes = PHI4_LANGUAGES if isinstance(prompts, Phi4Prompts) else prompts.languages
    return {
        "model": served_names(request)[0],
        "runs_on": f"{service.plan.hardware.name}, {service.plan.precision}",
        "on_gpu": service.plan.hardware.is_cuda,
        "answers_questions": is_phi4,
        "times_words": not is_phi4,
        "languages": {code: language_name(code).title() for code in codes},
        "max_upload_bytes": service.limits.max_upload_bytes,
        "max_json_bytes": service.limits.max_json_bytes,
    }
