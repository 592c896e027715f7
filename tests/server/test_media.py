import asyncio
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import httpx
import pytest

from auricle.budget import Budget
from auricle.errors import InvalidRequest
from auricle.server.body import Scratch
from auricle.server.media import download, is_permitted
from tests import recordings
from tests.server.wire import CHAT, error_of
from tests.servers import KEY, asking, wait_until_idle

CLIP = recordings.silence(2)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["host"], self.path))
        redirects = {
            "/moved": "/clip",
            "/loop": "/loop",
            "/away": f"http://localhost:{self.server.server_port}/clip",
            "/to-file": "file:///clip.wav",
        }
        self.send_response(302 if self.path in redirects else 404 if self.path == "/missing" else 200)
        self.send_header("location", redirects.get(self.path, ""))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(CLIP)
            while self.path == "/endless":
                self.wfile.write(CLIP)
            if self.path == "/stalled":
                self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.asked, site.url = [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        yield site
        site.shutdown()


def ask(server, *urls):
    parts = [{"type": "audio_url", "audio_url": {"url": url}} for url in urls]
    with server.http(KEY) as http:
        response = http.post(CHAT, json={"messages": asking(*parts), "max_tokens": 1})
    wait_until_idle(server)
    return response


def audio_tokens(response):
    return response.raise_for_status().json()["usage"]["prompt_tokens_details"]["audio_tokens"]


def test_urls_are_off_by_default(phi4_server, site, tmp_path):
    (tmp_path / "a.wav").write_bytes(CLIP)
    assert "--allowed-media-domains" in error_of(ask(phi4_server, f"{site.url}/clip"), 400)["message"]
    assert "--allowed-local" in error_of(ask(phi4_server, (tmp_path / "a.wav").as_uri()), 400)["message"]
    assert not site.asked


def test_an_allowed_host_is_fetched_through_its_redirects(strict_server, site):
    assert audio_tokens(ask(strict_server, f"{site.url}/clip", f"{site.url}/moved")) == 50


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/away", 400, "--allowed-media-domains"),
        ("/to-file", 400, "--allowed-media-domains"),
        ("/loop", 400, "redirects"),
        ("/missing", 400, "404"),
        ("/endless", 413, "6 MiB"),
        ("/stalled", 400, "2 s"),
    ],
)
def test_redirects_bytes_and_time_are_bounded(strict_server, site, path, status, words):
    assert words in error_of(ask(strict_server, site.url + path), status)["message"]
    assert {asked for _, asked in site.asked} == {path}


@pytest.mark.parametrize(
    "url",
    [
        "http://localhost:{port}/clip",
        "http://127.0.0.1@localhost:{port}/clip",
        "http://localhost:{port}/#@127.0.0.1/",
        "ftp://127.0.0.1:{port}/clip",
        "http://[bad",
        "",
    ],
)
def test_other_urls_are_refused_without_connecting(strict_server, site, url):
    assert error_of(ask(strict_server, url.format(port=site.server_port)), 400)["param"] == "audio_url"
    assert not site.asked


def test_a_name_is_resolved_once_and_its_address_must_be_allowed_too(site):
    resolved = []

    async def fetch(*allowed):
        async def resolve(host, *_, **__):
            resolved.append(host)
            return [(0, 0, 0, "", ("127.0.0.1", 0))]

        asyncio.get_running_loop().getaddrinfo = resolve
        with Scratch(Budget("disk", 2**20)) as scratch:
            await download(httpx.URL(f"http://media.test:{site.server_port}/clip"), allowed, scratch, 2**20)
            return scratch.rewound().read()

    with pytest.raises(InvalidRequest, match="private address"):
        asyncio.run(fetch("media.test"))
    assert not site.asked
    assert asyncio.run(fetch("media.test", "127.0.0.0/8")) == CLIP
    assert site.asked == [(f"media.test:{site.server_port}", "/clip")]
    assert resolved == ["media.test"] * 2


@pytest.mark.parametrize(
    "address",
    [
        "10.0.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
    ],
)
def test_only_public_addresses_are_permitted_unnamed(address):
    assert not is_permitted(ip_address(address), ["media.test"])
    assert is_permitted(ip_address(address), [address])


def test_local_files_are_read_only_from_within_the_folder(strict_server, media_folder, tmp_path):
    for path in (media_folder / "a b.wav", tmp_path / "outside.wav"):
        path.write_bytes(CLIP)
    (media_folder / "link.wav").symlink_to(tmp_path / "outside.wav")
    os.mkfifo(media_folder / "pipe.wav")
    assert audio_tokens(ask(strict_server, (media_folder / "a b.wav").as_uri())) == 25
    names = ("link.wav", "pipe.wav", "missing.wav", "", "a%00", f"%2E%2E/{tmp_path.name}/outside.wav")
    messages = {
        error_of(ask(strict_server, f"{media_folder.as_uri()}/{name}"), 400)["message"] for name in names
    }
    assert messages == {"The URL names no readable file under --allowed-local-media-path."}
