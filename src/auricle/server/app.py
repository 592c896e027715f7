"""The ASGI app. Its lifespan starts and closes the model, so any ASGI host can run it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial

import psutil
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

import auricle
from auricle.api.service import Service
from auricle.engine.host import trim_heap
from auricle.server import audio, chat, metrics, models, page
from auricle.server.door import Door
from auricle.server.errors import Failure, describe
from auricle.server.exchange import Exchanges
from auricle.server.openapi import document
from auricle.server.realtime import route as realtime
from auricle.server.settings import Settings
from auricle.server.state import service_of

TRIM_EVERY_S = 0.5


def create_app(settings: Settings) -> FastAPI:
    meters = metrics.Metrics()
    app = FastAPI(
        title="Auricle",
        version=auricle.__version__,
        lifespan=_lifespan,
        root_path=settings.root_path.rstrip("/"),
        middleware=middleware_for(settings, meters),
        exception_handlers={HTTPException: _routing_error},
        redirect_slashes=False,
        # Both pages load their scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
    )
    app.state.settings, app.state.metrics, app.state.created = settings, meters, int(time.time())
    app.state.num_sessions = 0
    app.openapi = cache(partial(document, app))  # type: ignore[method-assign]
    for router in (audio.router, chat.router, models.router, metrics.router, realtime.router, page.router):
        app.include_router(router)
    app.get("/health", response_class=Response)(health)
    app.head("/health", include_in_schema=False)(health)
    app.get("/version")(version)
    return app


def middleware_for(settings: Settings, meters: metrics.Metrics) -> list[Middleware]:
    """Outermost first. CORS is outside the door so that an allowed page can read why it was refused."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("x-request-id", "retry-after", audio.SKIPPED_HEADER),
    )
    inner = [Middleware(Exchanges, meters, settings.client_timeout_s), Middleware(Door, settings)]
    return [cors, *inner] if settings.allowed_origins else inner


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    settings: Settings = app.state.settings
    service = await Service.start(settings.model, settings.engine, settings.limits, serving=True)
    trimming = asyncio.create_task(_trim_when_idle(service))
    try:
        app.state.service = service
        app.state.metrics.watch(service)
        yield
    finally:
        trimming.cancel()
        await service.close()


async def _trim_when_idle(service: Service) -> None:
    process, trimmed_bytes = psutil.Process(), 0
    while True:
        await asyncio.sleep(TRIM_EVERY_S)
        if not service.memory.used_bytes and process.memory_info().rss != trimmed_bytes:
            trim_heap()
            trimmed_bytes = process.memory_info().rss


async def _routing_error(request: Request, error: Exception) -> Response:
    return describe(error).response()


async def health(request: Request) -> Response:
    if not service_of(request).engine.healthy:
        raise Failure(503, "The engine is restarting.", "engine_restarting")
    return Response()


async def version() -> dict[str, str]:
    return {"version": auricle.__version__}
