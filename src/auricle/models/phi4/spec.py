"""What is known of a Phi-4-multimodal checkpoint from its config.json alone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from auricle.hardware import Precision
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.adapter import Adapter, read_adapter
from auricle.models.phi4.config import DecoderConfig, EncoderConfig
from auricle.models.phi4.windows import (
    BLOCK_TILE_ROWS,
    FEATURE_TILE_FRAMES,
    FFT_SAMPLES,
    FRAME_SAMPLES,
    HOP_SAMPLES,
    SUBSAMPLER_TILE_ROWS,
    WINDOW_ROWS,
    cut_windows,
    frames_in,
    samples_in,
)
from auricle.models.spec import Geometry, Window
from auricle.options import EngineOptions

if TYPE_CHECKING:
    from auricle.models.phi4.network import Phi4
    from auricle.models.weights import Weights


@dataclass(frozen=True)
class Phi4Spec:
    encoder: EncoderConfig
    decoder: DecoderConfig
    adapter: Adapter

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: EngineOptions) -> "Phi4Spec":
        config = checkpoint.read_json("config.json")
        with checkpoint.parsing("config.json"):
            decoder = DecoderConfig.read(config)
            adapter = read_adapter(checkpoint, config, decoder, options.speech_adapter)
            return cls(EncoderConfig.read(config), decoder, adapter)

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            vocab_size=self.decoder.vocab_size,
            context_tokens=self.decoder.context_tokens,
            layers=self.decoder.layers,
            kv_heads=self.decoder.kv_heads,
            head_dim=self.decoder.head_dim,
            window_rows=WINDOW_ROWS,
            window_samples=samples_in(WINDOW_ROWS * self.encoder.frames_per_row),
            cross_attends=False,
            rope_switch_tokens=self.decoder.rotary.switch_tokens,
        )

    @property
    def int8_by_default(self) -> bool:
        return False

    def rows_for(self, num_samples: int) -> int:
        """The prompt tokens that a clip takes."""
        return -(-frames_in(num_samples) // self.encoder.frames_per_row)

    def windows(self, num_samples: int, position: int, clip_index: int) -> list[Window]:
        return cut_windows(num_samples, self.encoder.frames_per_row, position, clip_index)

    def build(self, weights: "Weights", precision: Precision) -> "Phi4":
        from auricle.models.phi4.network import Phi4

        return Phi4(self, weights, precision)

    def weight_bytes(self, precision: Precision) -> int:
        audio, text = self.encoder, self.decoder
        biased, plain = self._encoder_linears(), self._decoder_linears()
        matrices = sum(outputs * inputs for outputs, inputs in biased + plain) * precision.linear_bytes
        row_scales = 4 * sum(outputs for outputs, _ in biased + plain) if precision.int8 else 0
        subsampler = 2 * audio.mels + 10 * audio.channels * audio.halvings
        blocks = audio.blocks * audio.width * (13 + audio.conv_taps) + 2 * audio.bias_distance * audio.heads
        vectors = (
            sum(outputs for outputs, _ in biased) + subsampler + blocks + (2 * text.layers + 1) * text.width
        )
        tables = FRAME_SAMPLES + (FFT_SAMPLES // 2 + 1) * audio.mels + 2 * len(text.rotary.short_factors)
        return matrices + row_scales + vectors * precision.activation_bytes + 4 * tables

    def loading_bytes(self, precision: Precision) -> int:
        """A matrix is held as stored and in float32 while it is merged and converted."""
        text = self.decoder
        largest = max(o * i for o, i in [*self._encoder_linears(), *text.projections.values()])
        adapter = self.adapter.rank * max(o + i for o, i in text.projections.values())
        # The vocabulary's tables are converted first, in the room that the other weights will take.
        table = text.vocab_size * text.width
        tables = table * (8 + precision.linear_bytes * (1 if text.tied_head else 2))
        return max(8 * (largest + adapter), tables - self.weight_bytes(precision))

    def encoder_bytes(self, precision: Precision, computed_rows: int) -> int:
        audio, item = self.encoder, precision.activation_bytes
        rows = min(computed_rows, BLOCK_TILE_ROWS)
        # With the shortest clips, each row brings a leading row to the subsampler's timeline.
        frames = 2 * rows * audio.frames_per_row
        samples = rows * (audio.frames_per_row * HOP_SAMPLES + 2 * FRAME_SAMPLES)
        features = 4 * samples + 16 * FFT_SAMPLES * min(frames, FEATURE_TILE_FRAMES) + 4 * frames * audio.mels
        stem_values = audio.frames_per_row // 4 * -(-audio.mels // 4) * audio.channels
        stem_rows = min(2 * rows, SUBSAMPLER_TILE_ROWS + 1)
        subsampler = item * (2 * stem_rows + 7 * min(stem_rows, 64)) * stem_values
        subsampler += stem_rows * audio.frames_per_row * audio.mels * 64 + 5 * item * rows * audio.width
        blocks = rows * (item * (8 * audio.width + 3 * audio.inner_width) + 12 * audio.width)
        projection = rows * item * (audio.width + 3 * self.decoder.width)
        held = frames * (4 * audio.mels + 16) + 4 * WINDOW_ROWS * (8 + 4 * audio.heads)
        result = computed_rows * self.decoder.width * item
        return max(features, subsampler, blocks, projection) + held + result

    def decoder_bytes(self, precision: Precision, tokens: int) -> int:
        text, item = self.decoder, precision.activation_bytes
        qkv_width = text.projections["self_attn.qkv_proj"][0]
        stream = (4 * item + 12) * text.width + 16 * text.head_dim + 2 * item * self.adapter.rank
        return tokens * (stream + max(4 * item * text.inner_width, (4 * item + 8) * qkv_width))

    def _encoder_linears(self) -> list[tuple[int, int]]:
        audio, width, text_width = self.encoder, self.encoder.width, self.decoder.width
        feed_forward = [(2 * audio.inner_width, width), (width, audio.inner_width)]
        block = [*feed_forward * 2, (3 * width, width), (2 * width, width), *[(width, width)] * 3]
        subsampler = [*[(audio.channels, audio.channels)] * (audio.halvings - 1), (width, audio.flat_width)]
        return [*subsampler, *block * audio.blocks, (text_width, width), (text_width, text_width)]

    def _decoder_linears(self) -> list[tuple[int, int]]:
        text, rank = self.decoder, self.adapter.rank
        shapes = [(text.vocab_size, text.width)] * (1 if text.tied_head else 2)
        for name, (outputs, inputs) in text.all_projections.items():
            shapes.append((outputs, inputs))
            if name in self.adapter.tensors:
                shapes += [(rank, inputs), (outputs, rank)]
        return shapes
