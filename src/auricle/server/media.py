"""Audio that a chat names by URL. Nothing is fetched or opened unless the operator has allowed its place."""

import asyncio
import socket
import ssl
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any, BinaryIO

import httpx
from starlette.requests import Request

from auricle.errors import InvalidRequest, TooLarge
from auricle.server.body import Scratch
from auricle.server.state import service_of, settings_of
from auricle.sizes import format_bytes

MAX_REDIRECTS = 5
MAX_URL_CHARS = 8192
PARAM = "audio_url"


async def fetch_media(request: Request, messages: Sequence[Any]) -> None:
    """Turns each part with a URL other than `data:` into one with a file that the request holds open."""
    service, settings, held = service_of(request), settings_of(request), request.state.held
    parts = list(_remote_parts(messages))
    if len(parts) > service.limits.max_clips:
        raise InvalidRequest(
            f"A chat may hold {service.limits.max_clips} clips, not {len(parts)}.", "messages"
        )
    left_bytes = service.limits.max_upload_bytes
    deadline = asyncio.get_running_loop().time() + settings.client_timeout_s
    for part, text in parts:
        url = _parse(text)
        if url.scheme == "file":
            file = held.enter_context(open_local(url, settings.allowed_local_media_path))
        else:
            scratch = held.enter_context(Scratch(service.disk))
            try:
                async with asyncio.timeout_at(deadline):
                    await download(url, settings.allowed_media_domains, scratch, left_bytes)
            except TimeoutError:
                message = f"The audio was not downloaded within {settings.client_timeout_s:g} s."
                raise InvalidRequest(message, PARAM) from None
            left_bytes -= scratch.num_bytes
            file = scratch.rewound()
        part.clear()
        part.update(type="audio", audio=file)


def _remote_parts(messages: Sequence[Any]) -> Iterator[tuple[dict[str, Any], str]]:
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    for part in (part for content in contents if isinstance(content, list) for part in content):
        match part:
            case {"type": "audio"}:
                # The library reads such a part as a path on this machine.
                raise InvalidRequest("Send audio as an input_audio or audio_url part.", "messages")
            case {"type": "audio_url", "audio_url": {"url": str(url)} | str(url)} if (
                url[:5].lower() != "data:"
            ):
                yield part, url


def _parse(text: str) -> httpx.URL:
    """The one reading of a URL: what is checked is what is fetched."""
    if len(text) <= MAX_URL_CHARS:
        with suppress(httpx.InvalidURL, ValueError):
            return httpx.URL(text)
    raise InvalidRequest("The audio's URL is not valid.", PARAM)


def open_local(url: httpx.URL, folder: Path | None) -> BinaryIO:
    if folder is None:
        raise InvalidRequest("A file: URL needs the server's --allowed-local-media-path.", PARAM)
    # One message for every failure, so that it tells nothing about files elsewhere.
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(url.path).resolve()
        if url.raw_host in (b"", b"localhost") and path.is_relative_to(folder.resolve()) and path.is_file():
            return path.open("rb")
    raise InvalidRequest("The URL names no readable file under --allowed-local-media-path.", PARAM)


async def download(url: httpx.URL, allowed: Collection[str], scratch: Scratch, max_bytes: int) -> None:
    try:
        for _ in range(MAX_REDIRECTS + 1):
            location = await _get(url, await checked_addresses(url, allowed), scratch, max_bytes)
            if location is None:
                return
            url = url.join(location)
    except (httpx.HTTPError, httpx.InvalidURL, socket.gaierror, UnicodeError):
        raise InvalidRequest("The audio could not be downloaded from its URL.", PARAM) from None
    raise InvalidRequest(f"The audio's URL redirects more than {MAX_REDIRECTS} times.", PARAM)


async def checked_addresses(url: httpx.URL, allowed: Collection[str]) -> list[str]:
    """An allowed name may lead to public addresses, and to those that are themselves allowed."""
    if not allowed:
        raise InvalidRequest(
            "Only data: URLs are read, unless the server has --allowed-media-domains.", PARAM
        )
    host = url.raw_host.decode("ascii")
    if url.scheme not in ("http", "https") or host not in allowed or not 0 <= (url.port or 0) < 2**16:
        raise InvalidRequest("The URL is not http(s) on a host in --allowed-media-domains.", PARAM)
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [str(entry[4][0]) for entry in found]
    if host != "localhost" and not all(is_permitted(ip_address(each), allowed) for each in addresses):
        raise InvalidRequest(
            "The URL's host has a private address that --allowed-media-domains does not name.", PARAM
        )
    return addresses


def is_permitted(address: IPv4Address | IPv6Address, allowed: Collection[str]) -> bool:
    for entry in allowed:
        with suppress(ValueError):
            if address in ip_network(entry):
                return True
    # The reserved ranges include those of IPv6 that stand for an IPv4 address.
    tunnelled = isinstance(address, IPv6Address) and (address.ipv4_mapped or address.sixtofour)
    return address.is_global and not (address.is_multicast or address.is_reserved or tunnelled)


async def _get(url: httpx.URL, addresses: Sequence[str], scratch: Scratch, max_bytes: int) -> str | None:
    """Connects to the addresses that were checked, not to the name again. Returns where a redirect points."""
    async with httpx.AsyncHTTPTransport(verify=_tls_context(), trust_env=False) as transport:
        for address in addresses[:-1]:
            with suppress(httpx.ConnectError):
                response = await transport.handle_async_request(_pinned(url, address))
                break
        else:
            response = await transport.handle_async_request(_pinned(url, addresses[-1]))
        if response.has_redirect_location:
            return response.headers["location"]
        if not response.is_success:
            raise InvalidRequest(f"The audio's URL answered with status {response.status_code}.", PARAM)
        async for chunk in response.aiter_raw():
            if scratch.num_bytes + len(chunk) > max_bytes:
                raise TooLarge(f"The download is larger than the {format_bytes(max_bytes)} allowed.", PARAM)
            scratch.write(chunk)
    return None


def _pinned(url: httpx.URL, address: str) -> httpx.Request:
    return httpx.Request(
        "GET",
        url.copy_with(host=address),
        headers={"host": url.netloc.decode("ascii"), "accept-encoding": "identity", "user-agent": "auricle"},
        extensions={"sni_hostname": url.raw_host.decode("ascii")},
    )


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
