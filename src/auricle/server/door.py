"""Who may come in. Decided from the head of a request, before any of its body is read."""

import hashlib
import hmac
from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from auricle.server.errors import Failure
from auricle.server.settings import Settings

# Browsers cannot set a header on a WebSocket, so OpenAI's clients offer the key as a subprotocol.
KEY_SUBPROTOCOL = "openai-insecure-api-key."


class Door:
    """Closed to every path, known or not, but the few that `_is_public` names."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key_digests = [_digest(key.strip().encode()) for key in settings.api_keys]
        self._origins = settings.allowed_origins
        self._checks_host = settings.loopback_only and not settings.api_keys and "*" not in self._origins
        self._origin_hosts = {urlsplit(origin).hostname for origin in self._origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and not _is_public(scope):
            headers = Headers(scope=scope)
            self._check_host(headers)
            self._check_origin(headers)
            self._check_key(_offered_key(headers, scope.get("subprotocols", ())))
        await self._app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """A page can point its own name at 127.0.0.1 and so become our origin. Its Host gives it away."""
        if not self._checks_host:
            return
        host = _host_name(headers.get("host", "localhost"))
        if not (_cannot_be_rebound(host) or host in self._origin_hosts):
            raise Failure(
                403,
                "Without --api-key, a server on a loopback address answers only to localhost, "
                "to IP addresses and to the hosts of --allowed-origins.",
                "host_not_allowed",
            )

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return
        # Behind a proxy that rewrites Host, only the browser's own word tells that the page is ours.
        if (
            origin.partition("://")[2] == headers.get("host")
            or headers.get("sec-fetch-site") == "same-origin"
        ):
            return
        raise Failure(
            403, "A page from another origin needs to be named in --allowed-origins.", "origin_not_allowed"
        )

    def _check_key(self, key: str) -> None:
        if not self._key_digests:
            return
        offered = _digest(key.encode("latin-1"))
        if not sum(hmac.compare_digest(offered, digest) for digest in self._key_digests):
            raise Failure(
                401,
                "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'.",
                "invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )


def _is_public(scope: Scope) -> bool:
    if scope["type"] != "http" or scope["method"] not in ("GET", "HEAD"):
        return False
    # The path that the router matches, never one rebuilt from headers.
    path, root = scope["path"], scope.get("root_path", "")
    if path.startswith(f"{root}/"):
        path = path.removeprefix(root)
    return path in ("/", "/health") or path.startswith("/static/")


def _offered_key(headers: Headers, subprotocols: Sequence[str]) -> str:
    for offer in subprotocols:
        if offer.startswith(KEY_SUBPROTOCOL):
            # A subprotocol cannot hold such characters as = and /, so they come percent-encoded.
            return unquote(offer.removeprefix(KEY_SUBPROTOCOL), "latin-1")
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip(" ") if scheme.lower() == "bearer" else ""


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not reveal the key's."""
    return hashlib.sha256(key).digest()


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _cannot_be_rebound(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return True
