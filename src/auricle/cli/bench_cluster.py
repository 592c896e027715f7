"""`auricle bench cluster`: what does Ray cost, and does the memory promise hold through it?"""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from auricle.cli.bench_soak import SAMPLE
from auricle.errors import SetupError
from auricle.sizes import format_bytes, parse_bytes


def cluster(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")] = "openai/whisper-tiny",
    audio: Annotated[
        Path | None, typer.Option(help="Some seconds of speech; by default, the sample.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Requests of each kind to each server.")] = 50,
    max_upload_size: Annotated[str, typer.Option(help="The limit that the floods test.")] = "256MiB",
) -> None:
    """Compare a new server with one on a local Ray, and flood the latter with uploads."""
    from auricle.bench.cluster import audio_s_per_s, floods, median_latencies_s
    from auricle.bench.launch import launch

    audio = audio or SAMPLE
    if not audio.is_file():
        raise SetupError(f"There is no file {audio}; name a few seconds of speech with --audio.")
    key = secrets.token_hex()
    flags, env = (model, "--max-upload-size", max_upload_size), {"AURICLE_API_KEY": key}
    with launch(*flags, env=env) as alone, launch(*flags, "--replicas", 1, env=env) as on_ray:
        both = [alone, on_ray]
        _row("", "alone", "on Ray", "added")
        for kind, (alone_s, ray_s) in median_latencies_s(both, key, audio, rounds).items():
            _row(f"{kind}, median", *(f"{1000 * s:.1f} ms" for s in (alone_s, ray_s, ray_s - alone_s)))
        _row("seconds of audio a second", *(f"{audio_s_per_s(s, key, audio, 2 * rounds):.1f}" for s in both))
        _row("resident, all processes", *(format_bytes(server.resident_bytes()) for server in both))
        _row("Peak growth under uploads", "proxy", "replica", "time", "statuses")
        for name, flood in floods(on_ray, key, parse_bytes(max_upload_size)).items():
            growth = map(format_bytes, (flood.proxy_growth_bytes, flood.replica_growth_bytes))
            _row(name, *growth, f"{flood.seconds:.1f} s", str(dict(flood.statuses)))


def _row(title: str, *cells: str) -> None:
    print(f"{title:<42}", *(f"{cell:>11}" for cell in cells), flush=True)
