"""The audit itself, and the assertion for test suites."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from auricle.audit.fake import fake_tensors
from auricle.audit.peaks import Trace, report_device
from auricle.audit.report import Report
from auricle.audit.retention import Kept, find_pile, report_retained
from auricle.audit.search import search_budget
from auricle.audit.subject import INPUT, AuditError, Build, Subject
from auricle.audit.tracer import live_bytes
from auricle.errors import SetupError
from auricle.sizes import parse_bytes


def audit(
    build: Build,
    sizes: Iterable[int],
    *,
    budget: int | str | None = None,
    real: bool = False,
    grad: bool = False,
) -> Report:
    """Traces `build(size)`, which returns `(module, args)`, at each size. Raises `AuditError` if it cannot.

    `budget`, in bytes or like "8GiB", applies to each device's peak. `grad` leaves autograd on.
    """
    sizes = _checked(sizes)
    try:
        budget_bytes = None if budget is None else parse_bytes(budget)
    except SetupError as error:
        raise AuditError(f"The budget {error}") from error
    with (
        nullcontext() if real else fake_tensors(),
        torch.set_grad_enabled(grad),
        torch.compiler.set_stance("force_eager"),
        _cheap_collections(),
    ):
        traces, kept = zip(*(_first_call(Subject(build, size, real)) for size in sizes), strict=True)
        pile_size = next((size for size, held in zip(sizes, kept, strict=True) if held), sizes[0])
        pile = find_pile(Subject(build, pile_size, real), real)
        fit = None
        if budget_bytes is not None:
            fit = search_budget(lambda size: _trace(Subject(build, size, real)), traces, budget_bytes, real)
    devices = sorted({device for trace in traces for device in trace.devices})
    return Report(
        sizes=sizes,
        real=real,
        weight_bytes=traces[-1].weight_bytes,
        devices=[report_device(device, traces) for device in devices],
        retained=report_retained(kept, pile),
        budget=fit,
        timelines={device: [live_bytes(trace.on(device)) for trace in traces] for device in devices},
    )


def assert_clean(
    build: Build,
    sizes: Iterable[int],
    *,
    budget: int | str | None = None,
    real: bool = False,
    grad: bool = False,
) -> Report:
    """Raises `AssertionError`, naming each fault, where `auricle audit` would exit with status 1."""
    __tracebackhide__ = True
    report = audit(build, sizes, budget=budget, real=real, grad=grad)
    if report.faults:
        raise AssertionError("\n".join(report.faults))
    return report


@contextmanager
def _cheap_collections() -> Iterator[None]:
    """An audit collects garbage many times, and need not go through all that was imported each time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _checked(given: Iterable[int]) -> list[int]:
    """Ascending, and two at least, since growth takes a comparison."""
    sizes = list(given)
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise AuditError(f"The sizes must be whole numbers above 0, not {sizes}.")
    if len(set(sizes)) == 1:
        sizes.append(sizes[0] // 2 or 2)
    return sorted(set(sizes))


def _trace(subject: Subject) -> Trace:
    outputs = subject.call()
    tracer, weights = subject.tracer, subject.weights()
    inputs = {made for made, _ in tracer.events if made.op == INPUT}
    ignored = inputs | {made for key, made in tracer.live.copy().items() if key in weights}
    events = [event for event in tracer.events if event[0] not in ignored]
    return Trace(subject.size, events, outputs, sum(made.num_bytes for made in inputs), sum(weights.values()))


def _first_call(subject: Subject) -> tuple[Trace, Kept]:
    trace, weights = _trace(subject), subject.weights()
    alive = {key: made for key, made in subject.tracer.survivors().items() if key not in weights}
    return trace, subject.holders(alive)
