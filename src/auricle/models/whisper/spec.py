"""Whisper's sizes, read from a checkpoint in the layout of transformers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from auricle.audio import SAMPLE_RATE
from auricle.errors import SetupError
from auricle.hardware import Precision
from auricle.models.checkpoint import Checkpoint
from auricle.models.spec import Geometry, Window
from auricle.ops.thinning import Thinning
from auricle.options import EngineOptions

if TYPE_CHECKING:
    from auricle.models.network import CrossAttending
    from auricle.models.weights import Weights

FFT_SAMPLES = 400
HOP_SAMPLES = 160
ROW_SAMPLES = 2 * HOP_SAMPLES
ROW_S = ROW_SAMPLES / SAMPLE_RATE

# Whisper needs the silence that fills its 30 s, but neighbouring rows of it are nearly alike. A short window
# is the clip and a margin, the last rows, and an even sample of those between, weighted to stand for all.
LAST_ROWS = 4
THINNED_ROWS = 96
_MARGIN_ROWS = 25
# Kernels are compiled for each length, so there are few lengths.
_STEP_ROWS = 50

_ENGLISH_VOCAB_SIZE = 51_864
_FIXED_FIELDS = {"activation_function": "gelu", "scale_embedding": False}


@dataclass(frozen=True)
class Stack:
    layers: int
    heads: int
    hidden_width: int

    @classmethod
    def read(cls, config: dict[str, Any], side: str) -> "Stack":
        stack = cls(*(_size(config, f"{side}_{name}") for name in ("layers", "attention_heads", "ffn_dim")))
        if config["d_model"] % stack.heads:
            raise SetupError(f"Whisper's d_model must be a multiple of its {side}_attention_heads.")
        return stack


@dataclass(frozen=True)
class WhisperSpec:
    width: int
    encoder: Stack
    decoder: Stack
    mel_bins: int
    vocab_size: int
    context_tokens: int
    window_rows: int
    is_multilingual: bool
    has_tied_head: bool
    suppressed: tuple[int, ...]
    """Tokens that the checkpoint asks never to be generated."""
    alignment_heads: tuple[tuple[int, int], ...]
    """(layer, head) of the cross-attention that follows the speech."""
    shortens_window: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: EngineOptions) -> "WhisperSpec":
        config = checkpoint.read_json("config.json")
        for name, value in _FIXED_FIELDS.items():
            if config.get(name, value) != value:
                raise SetupError(f"Whisper with {name} = {config[name]!r} is not supported.")
        has_generation = checkpoint.find("generation_config.json")
        generation = checkpoint.read_json("generation_config.json") if has_generation else {}
        decoder, vocab_size = Stack.read(config, "decoder"), _size(config, "vocab_size")
        return cls(
            width=_size(config, "d_model"),
            encoder=Stack.read(config, "encoder"),
            decoder=decoder,
            mel_bins=_size(config, "num_mel_bins"),
            vocab_size=vocab_size,
            context_tokens=_size(config, "max_target_positions"),
            window_rows=_size(config, "max_source_positions"),
            is_multilingual=generation.get("is_multilingual", vocab_size != _ENGLISH_VOCAB_SIZE),
            has_tied_head=config.get("tie_word_embeddings", True),
            suppressed=tuple(generation.get("suppress_tokens") or config.get("suppress_tokens") or ()),
            alignment_heads=_alignment_heads(generation.get("alignment_heads"), decoder),
            shortens_window=not options.full_window and options.dtype != "float32",
        )

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            vocab_size=self.vocab_size,
            context_tokens=self.context_tokens,
            layers=self.decoder.layers,
            kv_heads=self.decoder.heads,
            head_dim=self.width // self.decoder.heads,
            window_rows=self.window_rows,
            window_samples=self.window_rows * ROW_SAMPLES,
            cross_attends=True,
        )

    @property
    def int8_by_default(self) -> bool:
        return True

    @property
    def thinning(self) -> Thinning:
        return Thinning(self.window_rows, THINNED_ROWS)

    def window(self, num_samples: int, *, full: bool = False) -> Window:
        """The encoder's run over a clip that fits one window. Its length follows from the clip alone."""
        rows = self.window_rows
        if self.shortens_window and not full:
            dense_rows = -(-(num_samples // ROW_SAMPLES + _MARGIN_ROWS) // _STEP_ROWS) * _STEP_ROWS
            rows = min(rows, dense_rows + LAST_ROWS + THINNED_ROWS)
        return Window(0, num_samples, rows, rows, position=0)

    def weight_bytes(self, precision: Precision) -> int:
        width = self.width
        linear = (3 * self.mel_bins + 3 * width + self.vocab_size * (2 - self.has_tied_head)) * width
        linear += self.encoder.layers * (4 * width + 2 * self.encoder.hidden_width) * width
        linear += self.decoder.layers * (8 * width + 2 * self.decoder.hidden_width) * width
        tables = (self.window_rows + self.context_tokens) * width
        return int(1.02 * linear * precision.linear_bytes) + tables * precision.activation_bytes + 2**20

    def loading_bytes(self, precision: Precision) -> int:
        return 8 * self.vocab_size * self.width

    def encoder_bytes(self, precision: Precision, computed_rows: int) -> int:
        return 4 * computed_rows * (8 * self.width + 3 * self.encoder.hidden_width + 8 * FFT_SAMPLES)

    def decoder_bytes(self, precision: Precision, tokens: int) -> int:
        aligning = 12 * self.context_tokens * self.window_rows
        return 4 * (tokens * (10 * self.width + 3 * self.decoder.hidden_width) + aligning)

    def build(self, weights: "Weights", precision: Precision) -> "CrossAttending":
        from auricle.models.whisper.network import Whisper

        return Whisper(self, weights, precision)


def _size(config: dict[str, Any], name: str) -> int:
    if type(config[name]) is not int or config[name] < 1:
        raise SetupError(f"Whisper's {name} must be a positive whole number, not {config[name]!r}.")
    return config[name]


def _alignment_heads(named: list[list[int]] | None, decoder: Stack) -> tuple[tuple[int, int], ...]:
    """A distilled checkpoint may still name heads of its teacher, which say nothing about its own."""
    every = [(layer, head) for layer in range(decoder.layers) for head in range(decoder.heads)]
    chosen = {(layer, head) for layer, head in named or ()}
    if chosen and chosen.issubset(every):
        return tuple(sorted(chosen))
    return tuple(every[decoder.layers // 2 * decoder.heads :])
