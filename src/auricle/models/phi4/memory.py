"""Bytes that the weights hold, and upper bounds on what loading and running allocate."""

from auricle.hardware import Precision
from auricle.models.phi4.adapter import Adapter
from auricle.models.phi4.config import DecoderConfig, EncoderConfig
from auricle.models.phi4.windows import (
    BLOCK_TILE_ROWS,
    FEATURE_TILE_FRAMES,
    FFT_BATCH_STEP,
    FFT_SAMPLES,
    FRAME_SAMPLES,
    HOP_SAMPLES,
    SUBSAMPLER_TILE_ROWS,
    WINDOW_ROWS,
)
from auricle.ops.precision import BLOCK_VALUES, STEM_STEPS, WIDENED_ROWS, attention_tile_bytes

Shape = tuple[int, int]
"""Outputs and inputs of a linear layer."""

# Float32 copies of a block of weights, while it is quantised or widened.
_BLOCK_BYTES = 3 * 4 * BLOCK_VALUES


def encoder_weight_bytes(audio: EncoderConfig, text_width: int, precision: Precision) -> int:
    shapes = _encoder_linears(audio, text_width)
    subsampler = 2 * audio.mels + 10 * audio.channels * audio.halvings
    blocks = audio.blocks * audio.width * (13 + audio.conv_taps) + 2 * audio.bias_distance * audio.heads
    vectors = sum(outputs for outputs, _ in shapes) + subsampler + blocks
    feature_tables = FRAME_SAMPLES + (FFT_SAMPLES // 2 + 1) * audio.mels
    return _matrix_bytes(shapes, precision) + vectors * precision.activation_bytes + 4 * feature_tables


def decoder_weight_bytes(text: DecoderConfig, adapter: Adapter, precision: Precision) -> int:
    shapes = [(text.vocab_size, text.width)] * (1 if text.tied_head else 2)
    for name, (outputs, inputs) in text.all_projections.items():
        shapes.append((outputs, inputs))
        if name in adapter.tensors:
            shapes += [(adapter.rank, inputs), (outputs, adapter.rank)]
    norm_bytes = (2 * text.layers + 1) * text.width * precision.activation_bytes
    return _matrix_bytes(shapes, precision) + norm_bytes + 8 * len(text.rotary.short_factors)


def table_loading_bytes(text: DecoderConfig, precision: Precision) -> int:
    """A table is stored in at most float32, and held twice while it is read from its file."""
    kept = precision.linear_bytes * (1 if text.tied_head else 2)
    return text.vocab_size * text.width * (8 + kept) + _BLOCK_BYTES


def matrix_loading_bytes(
    audio: EncoderConfig, text: DecoderConfig, adapter: Adapter, precision: Precision
) -> int:
    """The host holds a matrix at most twice in float32, and the device an eighth of it twice more."""
    shapes = [*_encoder_linears(audio, text.width), *text.projections.values()]
    value_bytes = 1 if precision.is_cuda else 9
    return max(value_bytes * o * i + 9 * adapter.rank * (o + i) for o, i in shapes) + _BLOCK_BYTES


def encoding_bytes(audio: EncoderConfig, text_width: int, precision: Precision, computed_rows: int) -> int:
    """The costliest stage of one tile, and what all stages hold."""
    rows, item = min(computed_rows, BLOCK_TILE_ROWS), precision.activation_bytes
    # With the shortest clips, each row brings a leading row to the subsampler's timeline.
    frames = 2 * rows * audio.frames_per_row + FFT_BATCH_STEP
    samples = rows * (audio.frames_per_row * HOP_SAMPLES + 2 * FRAME_SAMPLES)
    features = 4 * samples + 16 * FFT_SAMPLES * min(frames, FEATURE_TILE_FRAMES)
    subsampler = _subsampling_bytes(audio, precision, min(2 * rows, SUBSAMPLER_TILE_ROWS + 1))
    subsampler += 5 * item * rows * audio.width
    widest = max(3 * audio.width, 2 * audio.inner_width)
    blocks = rows * (item * (8 * audio.width + 3 * audio.inner_width) + 12 * audio.width)
    blocks += _product_bytes(precision, rows, (widest, audio.width))
    projection = rows * item * (audio.width + 3 * text_width)
    projection += _product_bytes(precision, rows, (text_width, text_width))
    held = frames * (8 * audio.mels + 16) + 4 * WINDOW_ROWS * (8 + 4 * audio.heads)
    return max(features, subsampler, blocks, projection) + held


def decoding_bytes(text: DecoderConfig, adapter: Adapter, precision: Precision, tokens: int) -> int:
    item, shapes = precision.activation_bytes, text.projections
    stream = tokens * ((4 * item + 12) * text.width + 16 * text.head_dim + 2 * item * adapter.rank)
    mlp = tokens * 4 * item * text.inner_width + _product_bytes(precision, tokens, shapes["mlp.gate_up_proj"])
    kv_width = text.kv_heads * text.head_dim
    # Attention on a CPU works in float32, with a tile of earlier keys or with the step's own.
    attention = tokens * (2 * item + 20) * shapes["self_attn.qkv_proj"][0]
    attention += attention_tile_bytes(precision, kv_width, text.context_tokens)
    return stream + max(mlp, attention + _product_bytes(precision, tokens, shapes["self_attn.qkv_proj"]))


def _subsampling_bytes(audio: EncoderConfig, precision: Precision, rows: int) -> int:
    item, frames = precision.activation_bytes, rows * audio.frames_per_row
    places = frames // 4 * -(-audio.mels // 4)
    first = 2 * (min(frames // 2, STEM_STEPS) + 1) * -(-audio.mels // 2) * audio.channels * item
    mix = places * audio.channels * item + _product_bytes(precision, places, (audio.channels, audio.channels))
    return places * audio.channels * item + max(first, mix) + 32 * frames * audio.mels


def _product_bytes(precision: Precision, rows: int, shape: Shape) -> int:
    """What a linear layer on a CPU holds beyond its input and result, if it widens or quantises them."""
    outputs, inputs = shape
    if precision.int8:
        return rows * (4 * outputs + 3 * inputs) + _BLOCK_BYTES
    if precision.is_cuda or precision.activations == "float32":
        return 0
    return 2 * rows * outputs + min(rows, WIDENED_ROWS) * (8 * outputs + 4 * inputs) + _BLOCK_BYTES


def _matrix_bytes(shapes: list[Shape], precision: Precision) -> int:
    """An int8 layer also holds a scale for each output, and may hold a zero point and a sum."""
    return sum(
        outputs * (inputs * precision.linear_bytes + 16 * precision.int8) for outputs, inputs in shapes
    )


def _encoder_linears(audio: EncoderConfig, text_width: int) -> list[Shape]:
    width = audio.width
    feed_forward = [(2 * audio.inner_width, width), (width, audio.inner_width)]
    block = [*feed_forward * 2, (3 * width, width), (2 * width, width), *[(width, width)] * 3]
    subsampler = [*[(audio.channels, audio.channels)] * (audio.halvings - 1), (width, audio.flat_width)]
    return [*subsampler, *block * audio.blocks, (text_width, width), (text_width, text_width)]
