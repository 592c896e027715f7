"""What a device can do at best, and so the least time that each piece of work can take."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from auricle.models.phi4.spec import Phi4Spec
from auricle.models.phi4.windows import WINDOW_ROWS
from auricle.models.whisper.spec import WhisperSpec

VALUE_BYTES = 2


def median_s(call: Callable[[], object], repeats: int) -> float:
    """After one call that is not timed. A call's time includes the device's finishing it."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


@dataclass(frozen=True)
class Ceilings:
    flops: float
    bytes_a_second: float

    @classmethod
    def measure(cls, device: str, dtype: torch.dtype, side: int) -> "Ceilings":
        """A large matrix product, and a large copy. Each runs ten times in a row, to hide its launch."""
        left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
        product_s = median_s(lambda: [torch.mm(left, right.T, out=product) for _ in range(10)], 5) / 10
        source, target = left.new_zeros(2, 8 * side * side)
        copy_s = median_s(lambda: [target.copy_(source) for _ in range(10)], 5) / 10
        return cls(2 * side**3 / product_s, 2 * source.nbytes / copy_s)

    def encoder_s(self, spec: Phi4Spec, clip_rows: list[int]) -> float:
        """The products or, for a few rows, reading the weights once."""
        audio, text_width = spec.encoder, spec.decoder.width
        weights = audio.blocks * audio.width * (6 * audio.inner_width + 8 * audio.width)
        weights += audio.width * audio.flat_width + text_width * (audio.width + text_width)
        # A pointwise convolution runs at each step and bin that its stage still has for a row.
        places = sum(4**stage for stage in range(audio.halvings - 1)) * audio.flat_width // audio.channels
        pairs = sum(rows * min(rows, WINDOW_ROWS) for rows in clip_rows)
        flop = (
            2 * sum(clip_rows) * (weights + places * audio.channels**2)
            + 4 * pairs * audio.width * audio.blocks
        )
        return max(flop / self.flops, VALUE_BYTES * weights / self.bytes_a_second)

    def token_s(self, spec: Phi4Spec) -> float:
        """Alone, a token reads every weight of the decoder."""
        return VALUE_BYTES * sum(_decoder_weights(spec)) / self.bytes_a_second

    def chat_s(self, spec: Phi4Spec, audio_rows: int, text_tokens: int, answer_tokens: int) -> float:
        """In a batch so large that reading the weights is free. Each token still reads its own context."""
        text, (layer_weights, head_weights) = spec.decoder, _decoder_weights(spec)
        prompt, fed_back = audio_rows + text_tokens, answer_tokens - 1
        flop = 2 * (prompt + fed_back) * layer_weights + 2 * answer_tokens * head_weights
        flop += 2 * prompt**2 * text.layers * text.heads * text.head_dim
        cache_values = fed_back * (prompt + fed_back / 2) * 2 * text.layers * text.kv_heads * text.head_dim
        # The same goes for the encoder's weights.
        encoder_s = Ceilings(self.flops, float("inf")).encoder_s(spec, [audio_rows])
        return encoder_s + flop / self.flops + VALUE_BYTES * cache_values / self.bytes_a_second

    def piece_s(self, spec: WhisperSpec, tokens: int) -> float:
        """One full window and its transcript, in such a batch."""
        width, rows, encoder, decoder = spec.width, spec.window_rows, spec.encoder, spec.decoder
        row_flop = encoder.layers * width * (8 * width + 4 * encoder.hidden_width + 4 * rows)
        row_flop += 4 * decoder.layers * width**2 + 6 * width * (width + 2 * spec.mel_bins)
        token_flop = width * (decoder.layers * (12 * width + 4 * decoder.hidden_width) + 2 * spec.vocab_size)
        cache_bytes = VALUE_BYTES * tokens * rows * 2 * decoder.layers * width
        return (rows * row_flop + tokens * token_flop) / self.flops + cache_bytes / self.bytes_a_second


def _decoder_weights(spec: Phi4Spec) -> tuple[int, int]:
    """Of all layers, and of the head."""
    text = spec.decoder
    return sum(
        outputs * inputs for outputs, inputs in text.all_projections.values()
    ), text.vocab_size * text.width
