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
    from auricle.bench.cluster import floods, median_latencies_s
    from auricle.bench.launch import launch

    audio = audio or SAMPLE
    if not audio.is_file():
        raise SetupError(f"There is no file {audio}; name a few seconds of speech with --audio.")
    key = secrets.token_hex()
    flags, env = (model, "--max-upload-size", max_upload_size), {"AURICLE_API_KEY": key}
    with launch(*flags, env=env) as alone, launch(*flags, "--replicas", 1, env=env) as on_ray:
        print(f"{'Median latency':<42}{'alone':>12}{'on Ray':>12}{'added':>12}")
        for kind, (alone_s, ray_s) in median_latencies_s([alone, on_ray], key, audio, rounds).items():
            print(f"{kind:<42}" + "".join(f"{1000 * s:>9.1f} ms" for s in (alone_s, ray_s, ray_s - alone_s)))
        print(
            f"{'Resident memory':<42}"
            + "".join(f"{format_bytes(s.resident_bytes()):>12}" for s in (alone, on_ray))
        )
        print(f"\n{'Peak growth under uploads':<42}{'proxy':>12}{'replica':>12}{'time':>12}  statuses")
        for name, flood in floods(on_ray, key, parse_bytes(max_upload_size)).items():
            proxy, replica = map(format_bytes, (flood.proxy_growth_bytes, flood.replica_growth_bytes))
            print(f"{name:<42}{proxy:>12}{replica:>12}{flood.seconds:>10.1f} s  {dict(flood.statuses)}")
