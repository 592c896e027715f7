"""The GPU benchmark: each row for Auricle and for its peers, on seeded random weights, beside its limit."""

import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from auricle.audio import SAMPLE_RATE
from auricle.bench.full_size import phi4_spec, whisper_spec, write_model
from auricle.bench.gpu_encoder import Encoders
from auricle.bench.gpu_engine import TEXT_TOKENS, Clients, EngineClients, http_clients
from auricle.bench.gpu_limits import Ceilings
from auricle.bench.gpu_setup import OURS, Result, Setup, Workload
from auricle.engine.device import detect_hardware
from auricle.engine.planner import DEFAULT_SHARE
from auricle.errors import AuricleError, SetupError
from auricle.extras import require_extra
from auricle.ops.precision import choose_precision
from auricle.options import EngineOptions


@dataclass(frozen=True)
class Report:
    device: str
    dtype: str
    versions: dict[str, str]
    ceilings: Ceilings
    results: list[Result]


def run(
    rows: Sequence[str], *, tiny: bool, vllm_source: Path | None, on_result: Callable[[Result], None]
) -> Report:
    if unknown := [row for row in rows if row not in ROWS]:
        raise SetupError(f"There is no row {unknown[0]!r}; the rows are {', '.join(ROWS)}.")
    if not tiny and not torch.cuda.is_available():
        raise SetupError("PyTorch finds no GPU. With --tiny the benchmark runs on a CPU, at a toy size.")
    require_extra("bench", "transformers")
    hardware, work = detect_hardware("cpu" if tiny else "cuda"), Workload.tiny() if tiny else Workload()
    precision = choose_precision("float32" if tiny else "auto", hardware, int8_by_default=False)
    torch.manual_seed(0)
    ceilings = Ceilings.measure(hardware.device, getattr(torch, precision.activations), work.ceiling_side)
    setup, results = Setup(work, precision, ceilings, vllm_source), []
    with torch.no_grad():  # As `generate` does. Under `inference_mode`, transformers can be far slower.
        for stage, its_rows in _STAGES:
            if chosen := [row for row in its_rows if row in (rows or ROWS)]:
                gc.collect()
                torch.cuda.empty_cache()  # An engine plans for the memory that is free as it starts.
                for result in stage(setup, chosen):
                    results.append(result)
                    on_result(result)
    versions = {
        name: version(name) for name in ("auricle", "torch", "triton", "transformers") if find_spec(name)
    }
    return Report(
        hardware.name, str(precision), versions, ceilings, sorted(results, key=lambda r: ROWS.index(r.row))
    )


def _encoders(setup: Setup, rows: list[str]) -> Iterator[Result]:
    encoders = Encoders(setup)
    for row in rows:
        yield from encoders.run(row)


def _ours(start: Callable[..., Clients], setup: Setup, rows: list[str]) -> Iterator[Result]:
    """With the defaults of `auricle serve`."""
    dtype, device = setup.precision.activations, setup.precision.device
    options = EngineOptions(device, dtype, gpu_memory_utilization=DEFAULT_SHARE, load_format="dummy")
    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="auricle-")))
        write_model(folder, setup.work.whisper if rows == ["whisper"] else setup.work.phi4)
        clients = start(setup.work, folder, options, resources)
        yield from _each(setup, rows, OURS, clients)


def _transformers(setup: Setup, rows: list[str]) -> Iterator[Result]:
    from auricle.bench.gpu_peers import Peer

    yield from _each(setup, rows, "transformers", Peer(setup, whisper=rows == ["whisper"]))


def _each(setup: Setup, rows: list[str], runner: str, timer: Any) -> Iterator[Result]:
    """`timer` is `Clients` or a `Peer`. A row that a small card cannot hold does not cost the others."""
    for row in rows:
        try:
            yield _measure(setup, row, runner, timer)
        except (AuricleError, torch.OutOfMemoryError) as error:
            yield Result(row, runner, None, note=" ".join(str(error).split())[:200])


def _measure(setup: Setup, row: str, runner: str, timer: Any) -> Result:
    work, ceilings, scale = setup.work, setup.ceilings, setup.work.time_scale
    phi4, result = phi4_spec(work.phi4), partial(Result, row, runner)

    def chat_s(seconds: float, tokens: int) -> float:
        return ceilings.chat_s(phi4, phi4.rows_for(round(seconds * SAMPLE_RATE)), TEXT_TOKENS, tokens)

    if row == "token":
        tokens = work.tokens(256)
        total_s = timer.latency_s(5 * scale, 1 + tokens) - timer.latency_s(5 * scale, 1)
        return result(1000 * total_s / tokens, limit=1000 * ceilings.token_s(phi4))
    if row == "gap":
        return result(1000 * timer.longest_gap_s(5 * scale, 1800 * scale))
    if row.startswith("first-token"):
        return result(1000 * timer.latency_s(600 * scale, 1), limit=1000 * chat_s(600 * scale, 1))
    if row == "whisper":
        whisper, tokens = whisper_spec(work.whisper), work.tokens(100)
        seconds, least_s = whisper.geometry.window_samples / SAMPLE_RATE, ceilings.piece_s(whisper, tokens)
    else:
        seconds, tokens = 10 * scale, work.tokens(40)
        least_s = chat_s(seconds, tokens)
    each_s, load = timer.busy_s(seconds, tokens)
    return result(seconds / each_s, "s of audio a second", seconds / least_s, note=load)


_STAGES: list[tuple[Callable[[Setup, list[str]], Iterator[Result]], tuple[str, ...]]] = [
    (_encoders, ("encoder-600s", "encoder-5s", "encoder-batch", "sweep")),
    (partial(_ours, EngineClients), ("token", "first-token", "throughput", "gap")),
    (_transformers, ("token", "first-token", "throughput")),
    (partial(_ours, http_clients), ("first-token-http", "throughput-http")),
    (partial(_ours, EngineClients), ("whisper",)),
    (_transformers, ("whisper",)),
]
ROWS = list(dict.fromkeys(row for _, rows in _STAGES for row in rows))
