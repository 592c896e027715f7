"""A card that is not here: the engine's GPU code runs on meta tensors, and its kernels go to the compiler.

Nothing is computed. What shows is which kernels are asked for, where the host waits for the device, and
any operation that mixes the two's tensors.
"""

import os
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from auricle.audit.tracer import tensors_in
from auricle.engine.device import imagine_card
from auricle.engine.planner import make_plan
from auricle.engine.runner import Runner
from auricle.hardware import Precision
from auricle.models.weights import DummyWeights
from auricle.options import Limits
from auricle.sizes import GiB

COPIES = (torch.ops.aten._to_copy, torch.ops.aten.to, torch.ops.aten.copy_)


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class Card(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        from triton.backends.compiler import GPUTarget
        from triton.runtime import JITFunction, driver

        self.capability = 90
        self.reads = 0
        self.recording = False
        self.variants = defaultdict(dict)
        """By kernel, then by all that Triton tells compilations apart by: one launch's arguments."""
        self._run = JITFunction.run
        stand_in = SimpleNamespace(
            get_current_device=lambda: f"sm_{self.capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", self.capability, 32),
        )
        monkeypatch.setattr(driver, "_active", stand_in)
        monkeypatch.setattr(JITFunction, "run", lambda *args, **kwargs: self._launch(*args, **kwargs))
        monkeypatch.setattr(torch.Tensor, "is_cuda", torch.Tensor.is_meta, raising=False)
        monkeypatch.setattr(Precision, "is_cuda", property(lambda precision: precision.device != "cpu"))
        monkeypatch.setattr("auricle.engine.runner.make_recorder", lambda device: self._record)
        monkeypatch.setattr(F, "scaled_dot_product_attention", _fused_attention)
        monkeypatch.setattr(
            DummyWeights, "take", lambda _, name, *shape: torch.empty(shape, dtype=torch.half)
        )
        monkeypatch.setattr(torch, "Generator", HostGenerator)

    def runner(self, spec, options, total_bytes=80 * GiB):
        plan = make_plan(spec, imagine_card(total_bytes), options, Limits())
        plan = replace(plan, precision=replace(plan.precision, device="meta"))
        with torch.inference_mode():
            network = spec.build(DummyWeights(), plan.precision)
        return Runner(network, spec.geometry, plan, os.open(os.devnull, os.O_RDONLY))

    def compile(self, capability):
        self.capability = capability
        return [
            self._run(kernel, *args, grid=None, warmup=True, **kwargs)
            for kernel, launches in self.variants.items()
            for args, kwargs in launches.values()
        ]

    def _launch(self, kernel, *args, grid, warmup, **kwargs):
        assert all(tensor.is_meta for tensor in tensors_in(args)), f"{kernel} was given a host tensor"
        assert min(grid) > 0 and max(grid[1:], default=1) < 2**16
        binder = kernel.device_caches[f"sm_{self.capability}"][-1]
        _, specialization, options = binder(*args, **kwargs)
        self.variants[kernel].setdefault(repr((specialization, options)), (args, kwargs))

    def _record(self, step):
        step()
        self.recording = True
        result = step()
        self.recording = False
        return lambda: result

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = list(tensors_in((args, kwargs)))
        on_card = any(tensor.is_meta for tensor in given)
        from_host = any(not tensor.is_meta and tensor.dim() for tensor in given)
        assert not (self.recording and from_host), f"a graph cannot hold {func} of a host tensor"
        assert func.overloadpacket in COPIES or not (on_card and from_host), f"{func} mixes devices"
        if on_card and func.overloadpacket in COPIES and _target(args, kwargs or {}) == torch.device("cpu"):
            assert not self.recording, "a graph cannot wait for the device"
            self.reads += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return func(*args, **(kwargs or {}))


def _target(args, kwargs):
    return next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.device)), None)


def _fused_attention(queries, *others):
    """On meta tensors PyTorch would build the scores, which a card's kernels do not."""
    assert all(other.is_meta and other.dtype == queries.dtype for other in tensors_in(others))
    return queries.new_empty(queries.transpose(1, 2).shape).transpose(1, 2)
