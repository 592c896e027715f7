"""What is known of a Phi-4-multimodal checkpoint from its config.json alone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from auricle.hardware import Precision
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4 import memory
from auricle.models.phi4.adapter import Adapter, read_adapter
from auricle.models.phi4.config import DecoderConfig, EncoderConfig
from auricle.models.phi4.windows import WINDOW_ROWS, cut_windows, frames_in, samples_in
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
        encoder_bytes = memory.encoder_weight_bytes(self.encoder, self.decoder.width, precision)
        return encoder_bytes + memory.decoder_weight_bytes(self.decoder, self.adapter, precision)

    def loading_bytes(self, precision: Precision) -> int:
        # The vocabulary's tables are converted first, in the room that the other weights will take.
        tables_bytes = memory.table_loading_bytes(self.decoder, precision) - self.weight_bytes(precision)
        return max(
            memory.matrix_loading_bytes(self.encoder, self.decoder, self.adapter, precision), tables_bytes
        )

    def encoder_bytes(self, precision: Precision, computed_rows: int) -> int:
        result_bytes = computed_rows * self.decoder.width * precision.activation_bytes
        return (
            memory.encoding_bytes(self.encoder, self.decoder.width, precision, computed_rows) + result_bytes
        )

    def decoder_bytes(self, precision: Precision, tokens: int) -> int:
        return memory.decoding_bytes(self.decoder, self.adapter, precision, tokens)
