"""`auricle serve`: OpenAI's API over HTTP."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from auricle.cli import vllm_flags
from auricle.cli.options import with_model_options
from auricle.errors import SetupError
from auricle.options import EngineOptions, Limits
from auricle.server.settings import Listener, Scale, Settings

KEY_VARIABLES = ("AURICLE_API_KEY", "VLLM_API_KEY")


def _network(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Network", **settings)


def _access(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Access")


def _realtime(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Realtime sessions", **settings)


def _cluster(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="On Ray Serve", **settings)


def _vllm(description: str, *names: str) -> Any:
    return typer.Option(*names, help=description, rich_help_panel="As in vLLM")


@with_model_options
def serve(
    model: Annotated[
        str | None, typer.Argument(help="A hub name or a folder. By default, a Whisper.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="Names that clients call it by.")
    ] = None,
    host: Annotated[str, _network("The address to listen on.")] = Listener.host,
    port: Annotated[int, _network("The port to listen on.", min=0, max=65535)] = Listener.port,
    uds: Annotated[Path | None, _network("Listen on this Unix socket instead.")] = None,
    ssl_certfile: Annotated[Path | None, _network("Serve HTTPS with this certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, _network("Its private key.")] = None,
    root_path: Annotated[str, _network("The path under which a proxy shows the server.")] = "",
    max_connections: Annotated[int, _network("The most open at once.", min=1)] = Listener.max_connections,
    client_timeout: Annotated[
        float, _network("Seconds that a client may stall.")
    ] = Settings.client_timeout_s,
    shutdown_timeout: Annotated[
        int, _network("Seconds to drain after SIGTERM.", min=0)
    ] = Listener.shutdown_timeout_s,
    api_key: Annotated[list[str] | None, _access(f"Keys to accept, or set {KEY_VARIABLES[0]}.")] = None,
    allowed_origins: Annotated[list[str] | None, _access("Other origins whose pages may call us.")] = None,
    allowed_media_domains: Annotated[list[str] | None, _access("Hosts that an audio_url may name.")] = None,
    allowed_local_media_path: Annotated[Path | None, _access("A folder that file: URLs may read.")] = None,
    max_sessions: Annotated[int, _realtime("The most open at once.", min=0)] = Settings.max_sessions,
    session_idle_timeout: Annotated[
        float, _realtime("Seconds without an event that end one.")
    ] = Settings.session_idle_s,
    max_session_buffer: Annotated[
        float, _realtime("Seconds of audio that one may buffer.", min=1)
    ] = Settings.max_buffer_s,
    replicas: Annotated[int | None, _cluster("Engines to run, each on a GPU or some cores.", min=1)] = None,
    ray_address: Annotated[str | None, _cluster("A cluster's HOST:PORT, in place of a local Ray.")] = None,
    replica_cores: Annotated[float | None, _cluster("By default, an equal share.", min=0.01)] = None,
    model_flag: Annotated[str | None, _vllm("The same as MODEL.", "--model")] = None,
    lora_modules: Annotated[list[str] | None, _vllm("speech=DIR: Phi-4's adapter, and an alias.")] = None,
    default_mm_loras: Annotated[str | None, _vllm('{"audio": "DIR"}: the same adapter.')] = None,
    limit_mm_per_prompt: Annotated[str | None, _vllm("audio=3: the same as --max-clips.")] = None,
    *,
    engine: EngineOptions,
    limits: Limits,
) -> None:
    """Serve a model through OpenAI's API."""
    from auricle.cluster import run as cluster
    from auricle.engine.planner import DEFAULT_SHARE
    from auricle.server import run

    if model and model_flag and model != model_flag:
        raise SetupError(f"Two models are named, {model!r} and {model_flag!r}; a server runs one.")
    adapter = vllm_flags.speech_adapter(lora_modules or (), default_mm_loras)
    max_clips = vllm_flags.audio_limit(limit_mm_per_prompt or "{}")
    share = engine.gpu_memory_utilization or DEFAULT_SHARE
    settings = Settings(
        model=model or model_flag,
        engine=replace(engine, gpu_memory_utilization=share, speech_adapter=adapter),
        limits=limits if max_clips is None else replace(limits, max_clips=max_clips),
        served_names=tuple(served_model_name or ()),
        aliases=("speech",) if adapter else (),
        api_keys=tuple(api_key or filter(None, map(os.environ.get, KEY_VARIABLES))),
        allowed_origins=vllm_flags.origins(allowed_origins or ()),
        allowed_media_domains=tuple(domain.lower() for domain in allowed_media_domains or ()),
        allowed_local_media_path=allowed_local_media_path,
        root_path=root_path,
        client_timeout_s=client_timeout,
        max_sessions=max_sessions,
        session_idle_s=session_idle_timeout,
        max_buffer_s=max_session_buffer,
    )
    listener = Listener(host, port, uds, ssl_keyfile, ssl_certfile, max_connections, shutdown_timeout)
    run.log_requests()
    if replicas or ray_address or replica_cores:
        cluster.serve(settings, listener, Scale(replicas or 1, ray_address, replica_cores))
    else:
        run.serve(settings, listener)
