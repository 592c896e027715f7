"""Phi-4's encoder and decoder on a CPU beside transformers', with the same type, threads and input.

transformers runs without the speech adapter, which is its fastest case; ours is merged and costs nothing.
"""

import copy
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from transformers import DynamicCache, Phi4MultimodalFeatureExtractor

from auricle.audio import SAMPLE_RATE
from auricle.audio.spool import Samples
from auricle.bench.full_size import phi4_spec
from auricle.bench.native_phi4 import dummy_model
from auricle.engine.device import detect_hardware
from auricle.engine.host import usable_cores
from auricle.models.network import Batch
from auricle.models.weights import DummyWeights
from auricle.ops.layout import PAGE_TOKENS, pages_for, slots_of
from auricle.ops.paged import PageLists, Span
from auricle.ops.precision import choose_precision
from auricle.options import DType

Part = Literal["encoder", "decoder"]
Call = Callable[[], object]


@dataclass(frozen=True)
class Step:
    sequences: int
    new_tokens: int
    cached_tokens: int


CLIP_SECONDS = {
    "5 s clip": [5],
    "30 s clip": [30],
    "120 s clip": [120],
    "6 clips of 2 to 30 s": [2, 4, 7, 12, 19, 30],
}
# A 10 s clip makes a prompt of 136 tokens, and a 5 min clip one of 3,761.
STEPS = {
    "first token, 136-token prompt": Step(1, 136, 0),
    "next token, 1 stream": Step(1, 1, 136),
    "next token, 8 streams": Step(8, 1, 136),
    "next token, 3,761 in context": Step(1, 1, 3761),
}


class Ours:
    def __init__(self, config: dict[str, Any], dtype: DType) -> None:
        self.spec = phi4_spec(config)
        self.precision = choose_precision(dtype, detect_hardware("cpu"), int8_by_default=False)
        self.network = self.spec.build(DummyWeights(), self.precision)

    def encode(self, clips: list[Samples]) -> object:
        windows = [w for index, clip in enumerate(clips) for w in self.spec.windows(len(clip), 0, index)]
        samples = [torch.from_numpy(clips[w.clip_index][w.start_sample : w.stop_sample]) for w in windows]
        return self.network.encode(windows, samples)

    def stepper(self, step: Step) -> Call:
        text, length = self.spec.decoder, step.cached_tokens + step.new_tokens
        pages = np.arange(step.sequences * pages_for(length)).reshape(step.sequences, -1).tolist()
        shape = (text.layers, 2, text.kv_heads, len(pages) * len(pages[0]) * PAGE_TOKENS, text.head_dim)
        cache = torch.ones(shape, dtype=getattr(torch, self.precision.cache))
        positions = torch.arange(step.cached_tokens, length).repeat(step.sequences)
        slots = torch.from_numpy(np.concatenate([slots_of(own, step.cached_tokens, length) for own in pages]))

        def run() -> object:
            lists = PageLists([Span(step.new_tokens, length, own) for own in pages], cache.device)
            hidden = self.network.forward(Batch(positions % text.vocab_size, positions, slots, lists), cache)
            return self.network.logits(hidden[step.new_tokens - 1 :: step.new_tokens]).argmax(-1)

        return run


class Theirs:
    def __init__(self, config: dict[str, Any], dtype: DType) -> None:
        self.model = dummy_model(config, getattr(torch, dtype))
        self.extractor = Phi4MultimodalFeatureExtractor()

    def encode(self, clips: list[Samples]) -> object:
        tower = self.model.model.embed_tokens_extend.audio_embed
        inputs = self.extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        features = inputs["audio_input_features"].to(self.model.dtype)
        hidden = tower.encoder(features, inputs.get("audio_attention_mask"))
        return tower.down_proj_for_speech(F.gelu(tower.up_proj_for_speech(hidden)))

    def stepper(self, step: Step) -> Call:
        config: Any = self.model.config
        cache = DynamicCache()
        head_dim = config.hidden_size // config.num_attention_heads
        shape = (step.sequences, config.num_key_value_heads, step.cached_tokens, head_dim)
        for layer in range(config.num_hidden_layers):
            cache.update(*torch.ones(2, *shape, dtype=self.model.dtype), layer)
        tokens = torch.arange(step.new_tokens).repeat(step.sequences, 1)

        def run() -> object:
            # The cache goes by position, since its name differs between releases.
            logits = self.model(tokens, None, None, cache, logits_to_keep=1).logits
            cache.crop(-step.new_tokens)
            return logits.argmax(-1)

        return run


def compare(config: dict[str, Any], part: Part, dtype: DType, repeats: int) -> Iterator[str]:
    """Rows of a Markdown table. Each side has a process of its own, so one model is in memory at a time."""
    # transformers has no int8 of its own.
    sides: list[tuple[type[Ours | Theirs], DType]]
    sides = [(Ours, dtype), (Theirs, "bfloat16" if dtype == "int8" else dtype)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        ours, theirs = (
            pool.submit(time_side, *side, _only(part, config), part, repeats).result() for side in sides
        )
    yield f"| Phi-4 {part} | Auricle, {sides[0][1]} | transformers, {sides[1][1]} | Speed-up |"
    yield "|---|---|---|---|"
    for name, ours_s in ours.items():
        times = " | ".join(f"{seconds * 1e3:,.0f} ms" for seconds in (ours_s, theirs[name]))
        yield f"| {name} | {times} | {theirs[name] / ours_s:.2f}x |"


# As in transformers' `generate`. In inference mode its head copies the vocabulary's table for every prompt.
@torch.no_grad()
def time_side(
    kind: type[Ours | Theirs], dtype: DType, config: dict[str, Any], part: Part, repeats: int
) -> dict[str, float]:
    """Seconds for each piece of work."""
    torch.set_num_threads(usable_cores())
    side = kind(config, dtype)
    if part == "decoder":
        return {name: _median_s(side.stepper(step), repeats) for name, step in STEPS.items()}
    noise = np.random.default_rng(0).normal(0, 0.1, 120 * SAMPLE_RATE).astype(np.float32)
    clips = {name: [noise[: s * SAMPLE_RATE] for s in seconds] for name, seconds in CLIP_SECONDS.items()}
    return {name: _median_s(partial(side.encode, some), repeats) for name, some in clips.items()}


def _median_s(call: Call, repeats: int) -> float:
    """The first call, in which either side prepares kernels for the shapes, does not count."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def _only(part: Part, config: dict[str, Any]) -> dict[str, Any]:
    """Cuts the other part to one layer, since it would be loaded for nothing."""
    config = copy.deepcopy(config)
    if part == "encoder":
        config.update(num_hidden_layers=1, vocab_size=1)
    else:
        config["audio_processor"]["config"]["num_blocks"] = 1
    return config
