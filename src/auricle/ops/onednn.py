"""The oneDNN operators that PyTorch's compiler emits for x86, called directly. They have no public names.

Elsewhere, as on Arm, none of them is used.
"""

import platform
from functools import cache

import torch
from torch import Tensor

IS_USED = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def multiplies(dtype: torch.dtype) -> bool:
    if not IS_USED:
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_fp16_supported()


def has_bfloat16_unit() -> bool:
    """oneDNN also takes bfloat16 on older AVX-512, where it is no faster than float32."""
    return multiplies(torch.bfloat16) and torch.cpu._is_avx512_bf16_supported()


def pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def pack_int8(levels: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(levels, None)


def linear_int8(levels: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """uint8 `levels` times the packed weight, summed exactly and then scaled to float32."""
    return torch.ops.onednn.qlinear_pointwise.default(
        levels, 1.0, 0, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def int8_weight_limit() -> int:
    """Without VNNI, products are added in pairs into 16 bits, where 2 * 255 * 127 saturates.

    The answer comes from trying, since oneDNN may use less than the CPU has.
    """
    size = 64
    weight = pack_int8(torch.full((size, size), 127, dtype=torch.int8))
    levels = torch.full((size, size), 255, dtype=torch.uint8)
    sums = linear_int8(levels, weight, torch.ones(size), torch.zeros(size, dtype=torch.int64))
    return 127 if bool((sums == size * 255 * 127).all()) else 64
