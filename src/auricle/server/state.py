"""What every route shares, reached from a request or a WebSocket."""

from starlette.requests import HTTPConnection

from auricle.api.service import Service
from auricle.server.settings import Settings


def service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service


def settings_of(connection: HTTPConnection) -> Settings:
    return connection.app.state.settings
