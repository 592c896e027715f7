"""The OpenAPI document. Routes read their own bodies, under the plan, so FastAPI cannot work those out."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from auricle.server.errors import ErrorBody
from auricle.server.schemas import AudioRequest, ChatRequest

REFERENCE = "#/components/schemas/{model}"


def _content(media_type: str, model: type) -> dict[str, Any]:
    return {"content": {media_type: {"schema": {"$ref": REFERENCE.format(model=model.__name__)}}}}


CHAT_BODY = {"requestBody": {"required": True, **_content("application/json", ChatRequest)}}
AUDIO_BODY = {"requestBody": {"required": True, **_content("multipart/form-data", AudioRequest)}}


def document(app: FastAPI) -> dict[str, Any]:
    result = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, definitions = models_json_schema(
        [(model, "validation") for model in (ChatRequest, AudioRequest, ErrorBody)], ref_template=REFERENCE
    )
    schemas = definitions["$defs"]
    schemas["AudioRequest"]["properties"]["file"] = {"type": "string", "format": "binary"}
    schemas["AudioRequest"]["required"] = ["file"]
    result["components"] = {
        "schemas": schemas,
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    result["security"] = [{"key": []}, {}]
    for operations in result["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {
                "description": "An error",
                **_content("application/json", ErrorBody),
            }
    return result
