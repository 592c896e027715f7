"""What `--dtype` means on a device."""

from auricle.errors import SetupError
from auricle.hardware import FloatType, Hardware, Precision
from auricle.options import DType

BLOCK_VALUES = 2**19
"""On a CPU, weights and attention scores are worked on in blocks of this many values, which stay in cache."""
PROMPT_ROWS = 32
"""From this many rows, widening an int8 decoder's weights for a bfloat16 product beats reading them as is."""
WIDENED_ROWS = 2048
"""The most rows of 16-bit input that a linear layer on a CPU widens to float32 at once."""
STEM_STEPS = 128
"""The most steps of the conformer's first convolution, its largest tensor, that a CPU holds at once."""
TILE_KEYS = 1536
"""The most keys that attention on a CPU gathers or widens at once."""


def choose_precision(dtype: DType, hardware: Hardware, *, int8_by_default: bool) -> Precision:
    if dtype not in ("auto", "int8"):
        return Precision(hardware.device, dtype, dtype)
    if hardware.is_cuda:
        if dtype == "int8":
            raise SetupError("int8 runs on a CPU only; on a GPU use bfloat16 or float16.")
        half: FloatType = "bfloat16" if hardware.fast_bfloat16 else "float16"
        return Precision(hardware.device, half, half)
    if dtype == "int8" or int8_by_default:
        return Precision(hardware.device, "float32", "float16", int8=True)
    # Also where the CPU lacks bfloat16: decoding waits for memory, and prefill widens weights block by block.
    return Precision(hardware.device, "bfloat16", "bfloat16")


def attention_tile_bytes(precision: Precision, kv_width: int, context_keys: int) -> int:
    """What `paged_attention` holds of keys and values: a tile as gathered, and in float32."""
    return 0 if precision.is_cuda else 2 * min(context_keys, TILE_KEYS) * kv_width * (4 + 2)
