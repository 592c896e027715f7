"""What an operator chooses for a server. Plain data, so that it can be sent to another process."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from auricle.errors import SetupError
from auricle.options import EngineOptions, Limits


@dataclass(frozen=True)
class Settings:
    """The app's side: the same wherever it is hosted."""

    model: str | None = None
    engine: EngineOptions = field(default_factory=EngineOptions)
    limits: Limits = field(default_factory=Limits)
    served_names: tuple[str, ...] = ()
    """In place of the model's own name."""
    aliases: tuple[str, ...] = ()
    """In addition to those."""
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    loopback_only: bool = False
    """The server listens on a loopback address, so without a key it answers to local host names only."""
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: Path | None = None
    root_path: str = ""
    client_timeout_s: float = 30.0
    """How long a client may keep the server waiting, to send or to read."""
    max_sessions: int = 64
    session_idle_s: float = 300.0
    max_buffer_s: float = 600.0
    """A realtime session's longest turn, and the most of its audio that waits for the model."""

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_keys):
            raise SetupError("An API key must not be empty.")
        for origin in self.allowed_origins:
            parts = urlsplit(origin)
            if origin != "*" and not (parts.netloc and origin == f"{parts.scheme}://{parts.netloc}"):
                raise SetupError(f"An allowed origin is * or like https://app.example.com, not {origin!r}.")
        if self.allowed_local_media_path and not self.allowed_local_media_path.is_dir():
            raise SetupError(f"The allowed local media path {self.allowed_local_media_path} is not a folder.")
        for name, seconds in (
            ("client timeout", self.client_timeout_s),
            ("session idle timeout", self.session_idle_s),
            ("session buffer", self.max_buffer_s),
        ):
            if not 0 < seconds < float("inf"):
                raise SetupError(f"The {name} must be a positive number of seconds.")


@dataclass(frozen=True)
class Listener:
    """The socket's side."""

    host: str = "127.0.0.1"
    port: int = 8000
    uds: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_certfile: Path | None = None
    max_connections: int = 2048
    shutdown_timeout_s: int = 300


@dataclass(frozen=True)
class Scale:
    """Ray Serve's side."""

    replicas: int = 1
    ray_address: str | None = None
    """By default, a local Ray is started."""
    replica_cores: float | None = None
