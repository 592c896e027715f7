import pytest
import torch
from torch import nn

from auricle.audit import AuditError, audit
from auricle.audit.growth import growth_of
from tests.audit.modules import SIZES, toy


@pytest.mark.parametrize("sizes", [[1000, 2000, 4000], [1000, 10_000, 100_000], [500, 600, 60_000]])
@pytest.mark.parametrize(
    ("num_bytes", "growth"),
    [
        (lambda n: 10**6, "flat"),
        (lambda n: min(n, 550), "flat"),
        (lambda n: 10**9 + n, "flat"),
        (lambda n: 4 * n, "linear"),
        (lambda n: n - 499, "linear"),
        (lambda n: 10**4 + n, "linear"),
        (lambda n: n * n, "quadratic"),
        (lambda n: 10**8 + n * n, "quadratic"),
        (lambda n: n**3, "quadratic"),
    ],
)
def test_growth(sizes, num_bytes, growth):
    assert growth_of(sizes, list(map(num_bytes, sizes))) == growth


def test_a_tile_that_fills_is_flat_but_windows_that_repeat_are_linear():
    assert growth_of([4_000, 20_000, 60_000], [789, 864, 938]) == "flat"
    assert growth_of([2_000, 4_000, 8_000], [250**2, 500**2, 2 * 500**2]) == "linear"


def test_the_peak_names_its_operation_line_and_module():
    def forward(module, x):
        wide = x[:, None].repeat(1, 8)
        return module.layers(wide).sum()

    build = toy(
        forward, layers=lambda: nn.Sequential(nn.Linear(8, 64), nn.ReLU(inplace=True), nn.Linear(64, 1))
    )
    (cpu,) = audit(build, SIZES).devices
    peak = cpu.peaks[-1]
    assert [peak.peak_bytes for peak in cpu.peaks] == [4 * size * (8 + 64 + 1) for size in SIZES]
    assert (peak.op, peak.site.module) == ("addmm", "layers.2")
    assert (peak.site.file, peak.site.line) == (__file__, forward.__code__.co_firstlineno + 2)
    assert (peak.largest[0].shape, peak.largest[0].site.module) == ((10_000, 64), "layers.0")
    assert (cpu.growth, cpu.quadratic) == ("linear", [])


def test_a_tiled_module_has_a_flat_workspace():
    def forward(_, x):
        out = torch.empty_like(x)
        for tile, result in zip(x.split(100), out.split(100), strict=True):
            torch.sum(tile[:, None] * tile, 1, out=result)
        return out

    (cpu,) = audit(toy(forward), [200, 1000, 4000]).devices
    assert (cpu.growth, cpu.workspace_growth) == ("linear", "flat")
    assert {peak.workspace_bytes for peak in cpu.peaks} == {40_000}


@pytest.mark.parametrize(("rows", "growth"), [(len, "linear"), (lambda x: 10**6, "flat")])
def test_a_quadratic_line_shows_under_a_larger_peak(rows, growth):
    def forward(_, x):
        torch.ones(len(x), len(x), dtype=torch.bool).any()
        return torch.zeros(rows(x), 10**5).sum()

    (cpu,) = audit(toy(forward), SIZES).devices
    (line,) = cpu.quadratic
    assert cpu.growth == growth
    assert (line.op, line.bytes_by_size) == ("ones", [size * size for size in SIZES])


def test_a_peak_that_turns_from_constant_to_linear_is_linear():
    def forward(_, x):
        torch.ones(3_000).sum()
        return x * 2

    assert audit(toy(forward), [1000, 2000, 8000]).devices[0].growth == "linear"


def test_a_host_mask_does_not_hide_under_a_cards_peak():
    def forward(_, x):
        return torch.ones(len(x), len(x), dtype=torch.bool), torch.ones(len(x), 10**5, device="cuda") * 2

    devices = audit(toy(forward), SIZES).devices
    assert {device.device: device.growth for device in devices} == {"cpu": "quadratic", "cuda:0": "linear"}


def windows_of_eight(_, x):
    return x.view(-1, 8) * 2


def at_most_3000(_, x):
    return x + torch.ones(3000)[: len(x)]


@pytest.mark.parametrize(
    ("forward", "budget", "exceeded_at", "largest_size", "limited_by"),
    [
        (lambda m, x: x * 2, 4 * 1234 + 3, [2000], 1234, "budget"),
        (lambda m, x: x * 2, "1GiB", [], 2**28, "budget"),
        (lambda m, x: x * 2, 40, [1000, 2000], 10, "budget"),
        (lambda m, x: x * 2, 3, [1000, 2000], None, "budget"),
        (lambda m, x: x[:, None] * x, 4 * 7777**2, [], 7777, "budget"),
        (lambda m, x: torch.ones(-(-len(x) // 300) * 300), 4 * 2500, [], 2400, "budget"),
        (windows_of_eight, 4 * 3001, [], 3000, "budget"),
        (at_most_3000, "1GiB", [], 3000, "error"),
        (lambda m, x: x.sum(), "1GiB", [], 2000 * 2**21, "search"),
    ],
)
def test_the_largest_size_that_fits(forward, budget, exceeded_at, largest_size, limited_by):
    report = audit(toy(forward), [2000, 1000], budget=budget)
    fit = report.budget
    assert (fit.exceeded_at, fit.largest_size, fit.limited_by) == (exceeded_at, largest_size, limited_by)
    assert bool(report.faults) == bool(exceeded_at)


def test_a_real_search_does_not_fill_the_machine():
    fit = audit(toy(lambda m, x: torch.empty(len(x), 10**4)), [10, 20], budget="1TiB", real=True).budget
    assert (fit.largest_size, fit.limited_by) == (10_240, "search")


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x if x.sum() > 0 else -x,
        lambda m, x: torch.arange(int(x.sum())),
        lambda m, x: torch.ones(x.long().sum().item()),
        lambda m, x: x.numpy(),
    ],
)
def test_code_that_reads_values_needs_real_tensors(forward):
    with pytest.raises(AuditError, match=r"test_peaks\.py:\d+.*use --real"):
        audit(toy(forward), SIZES)
    assert not audit(toy(forward), SIZES, real=True).faults
