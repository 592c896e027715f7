import functools
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from auricle.audit import assert_clean, audit
from tests.audit.modules import SIZES, Toy, toy

REGISTRY = {}


@dataclass
class Record:
    notes: dict = field(default_factory=dict)


class Slotted:
    __slots__ = ("unset", "value")


class Touchy:
    def __getattr__(self, name):
        raise RuntimeError("The search ran my code.")


def remembering():
    last = None

    def remember(x):
        nonlocal last
        last = x

    return remember


@pytest.mark.parametrize(
    ("make", "keep", "path"),
    [
        (lambda: None, lambda m, y: setattr(m, "box", y), "module.box"),
        (lambda: None, lambda m, y: setattr(m, "box", (1, [y[:1]])), "module.box[1][0]"),
        (lambda: None, lambda m, y: setattr(m, "box", {y}), "module.box"),
        (lambda: None, lambda m, y: setattr(m, "box", y.untyped_storage()), "module.box"),
        (lambda: None, lambda m, y: m.register_buffer("state", y), "module.state"),
        (dict, lambda m, y: m.box.update(key=y), "module.box['key']"),
        (lambda: deque(maxlen=1), lambda m, y: m.box.append(y), "module.box[0]"),
        (Record, lambda m, y: m.box.notes.update(a=SimpleNamespace(b=y)), "module.box.notes['a'].b"),
        (Slotted, lambda m, y: setattr(m.box, "value", y), "module.box.value"),
        (lambda: [Touchy()], lambda m, y: setattr(m.box[0], "value", y), "module.box[0].value"),
        (remembering, lambda m, y: m.box(y), "module.box.<closure last>"),
        (threading.local, lambda m, y: setattr(m.box, "value", y), "module.box.value"),
        (lambda: nn.Sequential(nn.ReLU()), lambda m, y: setattr(m.box[0], "seen", y), "module.box.0.seen"),
        (lambda: type("Local", (), {})(), lambda m, y: setattr(type(m.box), "last", y), "Local.last"),
        (lambda: None, lambda m, y: REGISTRY.update(last=y), f"{__name__}.REGISTRY['last']"),
    ],
)
def test_the_holder_is_named(make, keep, path):
    (kept,) = audit(toy(lambda m, x: keep(m, x * 2), box=make), SIZES).retained
    assert (kept.holder, kept.bytes_by_size) == (path, [400, 4_000, 40_000])
    assert (kept.op, kept.site.file) == ("mul", __file__)
    assert kept.grows_with_size
    assert not kept.piles_up


@pytest.mark.parametrize("real", [False, True])
def test_layers_are_reported_together_with_their_line(real):
    def forward(module, x):
        module.last = x.exp()
        return module.last

    def build(size):
        return nn.Sequential(*(Toy(forward) for _ in range(3))), (torch.ones(size),)

    (kept,) = audit(build, SIZES, real=real).retained
    assert kept.holder == "module.*.last"
    assert kept.paths == ["module.0.last", "module.1.last", "module.2.last"]
    assert kept.bytes_by_size[-1] == 3 * 40_000
    assert kept.site.line == forward.__code__.co_firstlineno + 1


def test_a_hook_that_collects_outputs_piles_up():
    def build(size):
        layer, seen = nn.ReLU(), []
        layer.register_forward_hook(lambda module, args, output: seen.append(output))
        return layer, torch.ones(size)

    (kept,) = audit(build, SIZES).retained
    assert kept.holder == "module._forward_hooks[*].<closure seen>[*]"
    assert (kept.piles_up, kept.bytes_per_call) == (True, 400)


@pytest.mark.parametrize(
    ("forward", "bytes_per_call"),
    [
        (lambda m, x: m.log.append(x.mean()), 4),
        (lambda m, x: m.log.append(x[:10].clone()), 40),
        (lambda m, x: setattr(m, "history", torch.cat([m.history, x[:10]])), 40),
        (lambda m, x: m.history.resize_(len(m.history) + 10), 40),
        (lambda m, x: m.log.append(x.sum() if m.log else None), 4),
    ],
)
def test_a_pile_of_constant_size_is_a_fault(forward, bytes_per_call):
    report = audit(toy(forward, log=list, history=lambda: torch.ones(0)), SIZES)
    (kept,) = report.retained
    assert (kept.piles_up, kept.grows_with_size, kept.bytes_per_call) == (True, False, bytes_per_call)
    assert len(report.faults) == 1


def test_a_kept_input_is_found():
    (kept,) = audit(toy(lambda m, x: m.log.append(x), log=list), SIZES).retained
    assert (kept.holder, kept.op, kept.piles_up) == ("module.log[*]", "input", True)


def test_a_cache_keyed_by_length_grows_with_size():
    mask = functools.cache(lambda size: torch.ones(size, size, dtype=torch.bool))
    (kept,) = audit(toy(lambda m, x: m.mask(len(x)), mask=lambda: mask), SIZES).retained
    assert kept.holder.startswith("module.mask")
    assert kept.bytes_by_size == [size * size for size in SIZES]


def evicting(module, x):
    module.box[object()] = x[:10].clone()
    if len(module.box) > 20:
        module.box.popitem(last=False)


def two_branches(module, x):
    if len(x) < 5_000:
        module.box = x[:10].clone()
    else:
        module.box = x[-10:].clone()


@pytest.mark.parametrize(
    ("make", "forward"),
    [
        (list, lambda m, x: setattr(m, "box", x[-10:].clone())),
        (list, lambda m, x: setattr(m, "box", x[-500:].clone())),
        (list, lambda m, x: m.box or m.box.append(torch.ones(64))),
        (list, two_branches),
        (dict, lambda m, x: m.box.update({f"length{len(x)}": torch.ones(64)})),
        (lambda: deque(maxlen=8), lambda m, x: m.box.append(x.mean())),
        (lambda: deque(maxlen=10**6), lambda m, x: m.box.append(x.mean())),
        (OrderedDict, evicting),
        (lambda: torch.ones(0), lambda m, x: setattr(m, "box", torch.cat([m.box, x[:10]])[-200:].clone())),
    ],
)
def test_a_bounded_cache_is_listed_but_no_fault(make, forward):
    assert assert_clean(toy(forward, box=make), SIZES).retained


def test_a_leak_beside_a_bounded_cache_is_the_only_fault():
    def forward(module, x):
        module.recent.append(x[:50].clone())
        module.log.append(x.sum())

    report = audit(toy(forward, recent=lambda: deque(maxlen=1000), log=list), SIZES)
    assert [kept.holder for kept in report.retained if kept.piles_up] == ["module.log[*]"]


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        toy(lambda m, x: SimpleNamespace(hidden=[x * 2], given=x)),
        toy(lambda m, x: m.total.add_(x.sum()), total=lambda: torch.zeros(())),
        lambda size: (nn.LazyLinear(4), torch.ones(size)),
        lambda size: (nn.BatchNorm1d(4), torch.ones(size, 4)),
        lambda size: (nn.MultiheadAttention(4, 1), (torch.ones(size // 100, 4),) * 3),
        lambda size: (nn.Bilinear(1, 1, 1), {"input1": torch.ones(size, 1), "input2": torch.ones(size, 1)}),
        lambda size: (lambda x, cache: cache.notes.update(k=x * 2), [torch.ones(size), Record()]),
    ],
)
def test_outputs_inputs_and_weights_are_not_kept_memory(build, real):
    assert audit(build, SIZES, real=real).retained == []


@pytest.mark.parametrize("real", [False, True])
def test_a_scalar_that_holds_an_autograd_graph(real):
    build = toy(
        lambda m, x: setattr(m, "loss", (x * m.weight).sin().sum()),
        weight=lambda: nn.Parameter(torch.ones(1)),
    )
    assert_clean(build, SIZES, real=real)
    growing = [kept for kept in audit(build, SIZES, real=real, grad=True).retained if kept.grows_with_size]
    assert {(kept.holder, kept.op) for kept in growing} == {
        ("module.loss.grad_fn", op) for op in ("input", "mul")
    }


def test_a_numpy_array_keeps_its_tensor():
    (kept,) = audit(toy(lambda m, x: setattr(m, "array", (x * 2).numpy())), SIZES, real=True).retained
    assert kept.holder == "module.array"


def test_the_assertion_names_the_fault():
    with pytest.raises(
        AssertionError, match=r"module\.last keeps memory that grows with size, to 39 KiB at 10000"
    ):
        assert_clean(toy(lambda m, x: setattr(m, "last", x * 2)), [10_000])
