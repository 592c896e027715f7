"""The way in. It prepares for Ray, which reads its settings as it is imported, and starts the local node."""

import os
import secrets
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import FrameType

from auricle.child import PYTHON
from auricle.engine.host import usable_cores
from auricle.errors import SetupError
from auricle.extras import require_extra
from auricle.server.run import allow_open_files, bound_socket, settle, url_of
from auricle.server.settings import Listener, Scale, Settings

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, this makes the node's address loopback. Ray would find one by a route to a public host.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would upload the working directory.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}


@dataclass(frozen=True)
class LocalNode:
    pid: int
    address: str


def serve(settings: Settings, listener: Listener, scale: Scale) -> None:
    """Returns after SIGTERM, once the requests in hand are answered."""
    if listener.uds:
        raise SetupError("Ray Serve cannot listen on a Unix socket; leave out --uds or --replicas.")
    require_extra("ray", "ray")
    # Ray's proxies would share a port that is in use with whoever has it.
    with bound_socket(listener) as bound:
        settings, url = settle(settings, listener, bound), url_of(listener, bound)
        listener = replace(listener, port=bound.getsockname()[1])
    allow_open_files(listener.max_connections)
    os.environ.update(QUIET if scale.ray_address else QUIET | new_token())
    _unwind_on_signals()

    from auricle.cluster import driver

    with ExitStack() as stack:
        stack.enter_context(
            driver.connected(scale.ray_address or stack.enter_context(local_node(usable_cores(), {})).address)
        )
        _unwind_on_signals()  # Ray has put in a handler of its own.
        driver.drive(settings, listener, scale, url)


def new_token() -> dict[str, str]:
    """Ray's ports run the code of whoever reaches them, and other users of a host can reach loopback."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextmanager
def local_node(cores: int, environment: Mapping[str, str], *head: str) -> Iterator[LocalNode]:
    """The head of a new cluster, or a worker of the one at `head`."""
    with subprocess.Popen(
        [*PYTHON, "-m", "auricle.cluster.node", str(cores), *head],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **environment, **QUIET},
        text=True,
        process_group=0,  # Ctrl-C is for the parent to act on.
    ) as process:
        address = process.stdout.readline().strip()  # type: ignore[union-attr]
        if not address:
            raise SetupError("The local Ray did not start; its log, above, has the cause.")
        yield LocalNode(process.pid, address)


def _unwind_on_signals() -> None:
    def unwind(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, unwind)
