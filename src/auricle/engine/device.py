"""Finds the device, holds PyTorch to the plan on it, and measures what is in use."""

import math
import mmap
import os
import resource
import sys
from pathlib import Path

import psutil
import torch

from auricle.engine.host import trim_heap, usable_cores, usable_memory_bytes
from auricle.engine.plan import CUDA_CONTEXT_BYTES, Plan
from auricle.errors import SetupError
from auricle.hardware import Hardware
from auricle.models.spec import Geometry
from auricle.ops.dispatch import require_triton
from auricle.ops.layout import PAGE_TOKENS
from auricle.sizes import GiB, KiB, MiB

# Resident bytes of an engine process without its model, with the code that its steps page in.
CPU_BUILD_BYTES = 384 * MiB
CUDA_BUILD_BYTES = 896 * MiB
CUDA_RUNNING_BYTES = 3 * GiB
MAX_FFT_PLANS = 128


def detect_hardware(device: str) -> Hardware:
    cores, host_bytes = usable_cores(), usable_memory_bytes()
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        features = torch.cpu.get_capabilities()
        native_bfloat16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        runtime_bytes = CUDA_BUILD_BYTES if torch.version.cuda else CPU_BUILD_BYTES
        return Hardware(
            "cpu", "CPU", host_bytes, host_bytes, host_bytes, cores, native_bfloat16, runtime_bytes
        )
    index = int(device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise SetupError(f"PyTorch {torch.__version__} finds no GPU at cuda:{index}; use --device cpu.")
    torch.cuda.set_device(index)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return Hardware(
        device=f"cuda:{index}",
        name=torch.cuda.get_device_name(),
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        host_bytes=host_bytes,
        cores=cores,
        fast_bfloat16=torch.cuda.get_device_capability() >= (8, 0),
        runtime_bytes=CUDA_RUNNING_BYTES,
    )


def imagine_card(total_bytes: int) -> Hardware:
    """This host with a recent GPU of that size, to plan for one that is not here."""
    name = "a GPU that is not here"
    host_bytes, cores = usable_memory_bytes(), usable_cores()
    return Hardware("cuda:0", name, total_bytes, total_bytes, host_bytes, cores, True, CUDA_RUNNING_BYTES)


def hold_to(plan: Plan) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(plan.hardware.cores)
    torch.seed()
    if plan.precision.is_cuda:
        torch.cuda.set_device(plan.precision.device)
        require_triton()
        torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles for each new shape, as a request waits.
        # There is a plan for each number of frames, and their memory is not the allocator's.
        torch.backends.cuda.cufft_plan_cache.max_size = MAX_FFT_PLANS
        # Past this the allocator raises, which fails one request, rather than take more of the card.
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, (plan.device_bytes - CUDA_CONTEXT_BYTES) / plan.hardware.total_bytes)
        )


def used_bytes(plan: Plan) -> int:
    if plan.precision.is_cuda:
        return torch.cuda.memory_reserved(plan.precision.device) + CUDA_CONTEXT_BYTES
    return psutil.Process().memory_info().rss


def peak_bytes(plan: Plan) -> int:
    if plan.precision.is_cuda:
        return torch.cuda.max_memory_reserved() + CUDA_CONTEXT_BYTES
    if sys.platform == "linux":  # There `ru_maxrss` starts from the parent's.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class PoolMemory:
    """The tensor behind the page pool. On a CPU a page takes memory only from its first use."""

    def __init__(self, geometry: Geometry, plan: Plan) -> None:
        slots = (plan.num_pages + 1) * PAGE_TOKENS  # The last page takes the writes of a graph's padding.
        shape = (geometry.layers, 2, geometry.kv_heads, slots, geometry.head_dim)
        dtype = getattr(torch, plan.precision.cache)
        self._mapping = None
        if plan.precision.is_cuda:
            self.cache = torch.zeros(shape, dtype=dtype, device=plan.precision.device)
            return
        self._mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        self.cache = torch.frombuffer(self._mapping, dtype=dtype).view(shape)

    def release(self) -> None:
        """Gives the host back what the pool and the allocator hold. Only while no page is in use."""
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        trim_heap()
