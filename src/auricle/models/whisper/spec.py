"""Whisper's sizes, read from a checkpoint in the layout of transformers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from auricle.audio import SAMPLE_RATE
from auricle.errors import SetupError
from auricle.hardware import Precision
from auricle.models.checkpoint import Checkpoint
from auricle.models.spec import Geometry, Window
from auricle.ops.precision import BLOCK_VALUES, attention_tile_bytes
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
# Up to whisper-small it costs no accuracy. Deeper encoders keep the full window: it makes them less sure.
_MAX_SHORTENED_LAYERS = 12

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
        encoder, decoder = Stack.read(config, "encoder"), Stack.read(config, "decoder")
        vocab_size = _size(config, "vocab_size")
        is_exact = options.full_window or options.dtype == "float32"
        return cls(
            width=_size(config, "d_model"),
            encoder=encoder,
            decoder=decoder,
            mel_bins=_size(config, "num_mel_bins"),
            vocab_size=vocab_size,
            context_tokens=_size(config, "max_target_positions"),
            window_rows=_size(config, "max_source_positions"),
            is_multilingual=generation.get("is_multilingual", vocab_size != _ENGLISH_VOCAB_SIZE),
            has_tied_head=config.get("tie_word_embeddings", True),
            suppressed=tuple(generation.get("suppress_tokens") or config.get("suppress_tokens") or ()),
            alignment_heads=_alignment_heads(generation.get("alignment_heads"), decoder),
            shortens_window=not is_exact and encoder.layers <= _MAX_SHORTENED_LAYERS,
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
        width, item = self.width, precision.activation_bytes
        biased, tables = self._linears(), self.vocab_size * (1 if self.has_tied_head else 2)
        matrices = (
            sum(outputs * inputs for outputs, inputs in biased) + tables * width
        ) * precision.linear_bytes
        outputs = sum(outputs for outputs, _ in biased)
        scales = 16 * outputs + 2 * tables if precision.int8 else 0
        norms = 2 * width * (2 * self.encoder.layers + 3 * self.decoder.layers + 2)
        positions = (self.window_rows + self.context_tokens) * width
        filters = 4 * FFT_SAMPLES * (1 + self.mel_bins)
        return matrices + scales + (outputs + norms + positions) * item + filters

    def loading_bytes(self, precision: Precision) -> int:
        """A matrix is held as stored, joined and converted. The vocabulary goes first, into an empty room."""
        largest = max(outputs * inputs for outputs, inputs in self._linears())
        table = self.vocab_size * self.width * (8 + precision.linear_bytes * (1 if self.has_tied_head else 2))
        return max(12 * largest, table - self.weight_bytes(precision)) + 12 * BLOCK_VALUES

    def encoder_bytes(self, precision: Precision, computed_rows: int) -> int:
        width, window_rows = self.width, min(computed_rows, self.window_rows)
        # On a CPU a layer may hold its input and its output in several types at once.
        item = precision.activation_bytes if precision.is_cuda else 8
        stem = window_rows * (24 * FFT_SAMPLES + 9 * width * item)
        scores = 0 if precision.is_cuda else 4 * window_rows**2 + 8 * BLOCK_VALUES
        layer = computed_rows * item * max(3 * width + 2 * self.encoder.hidden_width, 8 * width)
        return max(stem + computed_rows * width * item, layer + scores)

    def decoder_bytes(self, precision: Precision, tokens: int) -> int:
        item = precision.activation_bytes if precision.is_cuda else 8
        layer = tokens * item * (10 * self.width + 2 * self.decoder.hidden_width)
        aligning = 24 * min(tokens, self.context_tokens) * self.window_rows
        widened = 0 if precision.is_cuda else 8 * BLOCK_VALUES
        return layer + aligning + widened + attention_tile_bytes(precision, self.width, self.window_rows)

    def _linears(self) -> list[tuple[int, int]]:
        """(outputs, inputs) of all but the vocabulary's."""
        width = self.width
        shapes = [(width, 3 * self.mel_bins), (width, 3 * width)]
        for stack, attention in ((self.encoder, (3, 1)), (self.decoder, (3, 1, 1, 2, 1))):
            layer = [(parts * width, width) for parts in attention]
            shapes += [*layer, (stack.hidden_width, width), (width, stack.hidden_width)] * stack.layers
        return shapes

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
