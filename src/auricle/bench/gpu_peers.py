"""Times transformers' `generate`. It gets its features ready on the device, and Phi-4 runs no adapter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSpeechSeq2Seq,
    GenerationConfig,
    GenerationMixin,
    WhisperConfig,
)

from auricle.audio import SAMPLE_RATE
from auricle.bench.full_size import phi4_spec
from auricle.bench.gpu_engine import TEXT_TOKENS, WHISPER_PROMPT_TOKENS
from auricle.bench.gpu_limits import median_s
from auricle.bench.gpu_setup import Setup
from auricle.bench.native_phi4 import native_config
from auricle.models.phi4.windows import frames_in

AUDIO_TOKEN = 1


class Peer:
    def __init__(self, setup: Setup, *, whisper: bool) -> None:
        self._setup, self._is_whisper = setup, whisper
        if whisper:
            tokens: Any = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
            config: Any = WhisperConfig(**setup.work.whisper, **tokens, begin_suppress_tokens=None)
        else:
            config = native_config(setup.work.phi4, AUDIO_TOKEN)
        with torch.device(setup.precision.device):
            kind = AutoModelForSpeechSeq2Seq if whisper else AutoModelForCausalLM
            self._model = kind.from_config(config, dtype=setup.dtype).eval()
        # Without a stop token, so that every answer has its full length.
        self._model.generation_config = GenerationConfig(decoder_start_token_id=0)

    def latency_s(self, seconds: float, tokens: int, batch: int = 1) -> float:
        return median_s(self._request(seconds, tokens, batch), min(self._setup.work.repeats, 3))

    def busy_s(self, seconds: float, tokens: int) -> tuple[float, str]:
        """The time a request at the best batch size, and which that was."""
        times = []
        for batch in self._setup.work.peer_batches:
            try:
                times.append((self.latency_s(seconds, tokens, batch) / batch, f"batches of {batch}"))
            except RuntimeError:  # Out of memory, or past a kernel's 32-bit indices.
                if not times:
                    raise
                break
        return min(times)

    def _request(self, seconds: float, max_tokens: int, batch: int) -> Callable[[], object]:
        setup, config, device = self._setup, self._model.config, self._setup.precision.device
        randn = partial(torch.randn, dtype=setup.dtype, device=device)
        zeros = partial(torch.zeros, dtype=torch.int64, device=device)
        if self._is_whisper:
            features = randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
            inputs: dict[str, Any] = {
                "input_features": features,
                "decoder_input_ids": zeros(batch, WHISPER_PROMPT_TOKENS),
            }
        else:
            spec, num_samples = phi4_spec(setup.work.phi4), round(seconds * SAMPLE_RATE)
            rows = spec.rows_for(num_samples)
            tokens = zeros(batch, rows + TEXT_TOKENS)
            tokens[:, 1 : 1 + rows] = AUDIO_TOKEN
            features = randn(batch, frames_in(num_samples), spec.encoder.mels)
            inputs = {
                "input_ids": tokens,
                "audio_input_features": features,
                "audio_embed_sizes": [rows] * batch,
            }
        # The plain loop, without the language detection and long-form logic that Whisper's own adds.
        return partial(GenerationMixin.generate, self._model, **inputs, max_new_tokens=max_tokens)
