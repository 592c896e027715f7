"""What `--dtype` means on a device."""

from auricle.errors import SetupError
from auricle.hardware import FloatType, Hardware, Precision
from auricle.options import DType


def choose_precision(dtype: DType, hardware: Hardware, *, int8_by_default: bool) -> Precision:
    if dtype not in ("auto", "int8"):
        return Precision(hardware.device, dtype, dtype)
    if hardware.is_cuda:
        if dtype == "int8":
            raise SetupError("int8 runs on a CPU only; on a GPU use bfloat16 or float16.")
        half: FloatType = "bfloat16" if hardware.fast_bfloat16 else "float16"
        return Precision(hardware.device, half, half)
    if dtype == "int8" or int8_by_default:
        return Precision(hardware.device, "float32", "float32", int8=True)
    return Precision(hardware.device, "bfloat16", "bfloat16")
