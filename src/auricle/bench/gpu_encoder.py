"""Times Phi-4's audio encoder, from features on the device to projected rows, beside its peers."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from auricle.audio import SAMPLE_RATE
from auricle.audit.tracer import measure, tensors_in
from auricle.bench.full_size import phi4_spec
from auricle.bench.gpu_limits import median_s
from auricle.bench.gpu_setup import ACCELERATED, OURS, Result, Setup
from auricle.bench.vllm_tower import build_tower
from auricle.engine.graphs import record_encoder
from auricle.errors import SetupError
from auricle.integrations.accelerate import accelerate
from auricle.integrations.tower import feature_windows
from auricle.models.phi4.network import Phi4
from auricle.models.phi4.windows import frames_in, frames_of
from auricle.models.weights import DummyWeights
from auricle.ops.graphs import make_recorder

Encode = Callable[[list[Tensor]], object]
SWEEP_S = (5, 30, 120, 600, 1800, 3600)
VLLM = "vLLM's tower"


class Encoders:
    def __init__(self, setup: Setup) -> None:
        from transformers.models.phi4_multimodal.modeling_phi4_multimodal import Phi4MultimodalAudioEmbedding

        from auricle.bench.native_phi4 import native_config

        self._setup, config, device = setup, setup.work.phi4, setup.precision.device
        self._spec = phi4_spec(config | {"num_hidden_layers": 1, "vocab_size": 16})
        network = self._spec.build(DummyWeights(), setup.precision)
        native = Phi4MultimodalAudioEmbedding(native_config(config)).eval().to(device, setup.dtype)
        self._runners: dict[str, Encode] = {
            OURS: partial(_ours, network),
            ACCELERATED: partial(_padded, accelerate(copy.deepcopy(native))),
            "transformers": partial(_padded, native),
        }
        self._graph_bytes: dict[str, int] = {}
        if setup.precision.is_cuda:
            record, clips = make_recorder(torch.device(device)), [self._features(SAMPLE_RATE)]
            self._graph_bytes[OURS] = _kept_bytes(lambda: record_encoder(network, record))
            # An accelerated model records its graphs in its second short call.
            self._runners[ACCELERATED](clips)
            self._graph_bytes[ACCELERATED] = _kept_bytes(lambda: self._runners[ACCELERATED](clips))
        self._absent = []
        try:
            tower = build_tower(config, setup.vllm_source).to(device, setup.dtype)
            self._runners[VLLM] = partial(_one_by_one, tower)
        except SetupError as error:
            if setup.vllm_source:
                raise
            self._absent.append((VLLM, str(error)))

    def run(self, row: str) -> Iterator[Result]:
        mixed = np.random.default_rng(0).uniform(2, 30, self._setup.work.clips).tolist()
        batches = {"encoder-600s": [[600]], "encoder-5s": [[5]], "encoder-batch": [mixed]}
        for seconds in batches.get(row) or [[length] for length in SWEEP_S]:
            yield from self._race(row, [length * self._setup.work.time_scale for length in seconds])
        yield from (Result(row, runner, None, note=reason) for runner, reason in self._absent)

    def _features(self, num_samples: int) -> Tensor:
        shape = (frames_in(num_samples), self._spec.encoder.mels)
        return torch.randn(shape, dtype=self._setup.dtype, device=self._setup.precision.device)

    def _race(self, row: str, seconds: list[float]) -> Iterator[Result]:
        setup, samples = self._setup, [round(length * SAMPLE_RATE) for length in seconds]
        clips = [self._features(count) for count in samples]
        limit_ms = 1000 * setup.ceilings.encoder_s(self._spec, [*map(self._spec.rows_for, samples)])
        for runner, encode in self._runners.items():
            call, result = partial(encode, clips), partial(Result, row, runner, audio_s=sum(seconds))
            try:
                time_ms = 1000 * median_s(call, setup.work.repeats)
                held_bytes = self._graph_bytes.get(runner, 0)
                workspace_bytes = held_bytes + _workspace_bytes(call, setup.precision.is_cuda)
            except RuntimeError as error:  # A peer may run out of memory, or past a kernel's 32-bit indices.
                if runner in (OURS, ACCELERATED):
                    raise
                yield result(None, note=str(error).partition(".")[0])
            else:
                yield result(time_ms, limit=limit_ms, workspace_bytes=workspace_bytes)


def _kept_bytes(call: Callable[[], object]) -> int:
    """What a call leaves taken of the GPU, as the pool of a graph does."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    call()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() - before


def _workspace_bytes(call: Callable[[], object], is_cuda: bool) -> int:
    """The peak of a call, less its result."""
    if not is_cuda:
        return measure(call).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_bytes = sum(tensor.nbytes for tensor in tensors_in(call()))
    return torch.cuda.max_memory_allocated() - before - result_bytes


def _ours(network: Phi4, clips: list[Tensor]) -> Tensor:
    encoder = network.encoder
    windows = [window for index, clip in enumerate(clips) for window in feature_windows(encoder, clip, index)]
    inputs, rows = [clips[w.clip_index][frames_of(w)] for w in windows], [w.rows for w in windows]
    result = clips[0].new_empty(sum(rows), network.decoder.config.width)
    encoder.encode(windows, inputs, torch.cat, network.projection, result.split(rows))
    return result


def _padded(embedding: Any, clips: list[Tensor]) -> Tensor:
    mask = None
    if len(clips) > 1:
        mask = pad_sequence([clip.new_ones(len(clip), dtype=torch.bool) for clip in clips], batch_first=True)
    rows = embedding.encoder(pad_sequence(clips, batch_first=True), mask)
    return embedding.down_proj_for_speech(F.gelu(embedding.up_proj_for_speech(rows)))


def _one_by_one(tower: Any, clips: list[Tensor]) -> list[Tensor]:
    return [tower.get_audio_features(clip[None]) for clip in clips]
