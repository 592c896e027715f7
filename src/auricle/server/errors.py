"""Failures in OpenAI's shape."""

import logging
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from auricle.errors import AuricleError, EngineError, InvalidRequest, Overloaded, TooLarge

logger = logging.getLogger("auricle.server")

RETRY_AFTER_S = 2
# A message may quote a request, and a request may be huge.
MAX_MESSAGE_CHARS = 500


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


@dataclass(eq=False)
class Failure(AuricleError):
    """An error as HTTP sees it. Raised where the cause exists only in HTTP."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        detail = ErrorDetail(
            message=self.message[:MAX_MESSAGE_CHARS],
            type="server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error"),
            param=self.param and self.param[:MAX_MESSAGE_CHARS],
            code=self.code,
        )
        return ErrorBody(error=detail).model_dump()

    def response(self) -> JSONResponse:
        retry = {"retry-after": str(RETRY_AFTER_S)} if self.status in (429, 503) else {}
        return JSONResponse(self.body(), self.status, self.headers | retry)


def describe(error: BaseException) -> Failure:
    """What the client is told. An error that nobody raised on purpose goes to the log instead."""
    match error:
        case Failure():
            return error
        case BaseExceptionGroup():
            return describe(error.exceptions[0])
        case TooLarge():
            return Failure(413, str(error), "request_too_large", error.param)
        case InvalidRequest():
            return Failure(400, str(error), param=error.param)
        case Overloaded():
            return Failure(429, str(error), "overloaded")
        case EngineError():
            return Failure(500, str(error), "engine_error")
        case HTTPException():
            return Failure(error.status_code, f"{error.detail}.", headers=dict(error.headers or {}))
    logger.error("A request failed unexpectedly.", exc_info=error)
    return Failure(500, "The server failed on this request; its log has the details.", "internal_error")
