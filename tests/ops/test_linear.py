"""Every CPU kernel against the float32 product, on this CPU and on simulated others."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from auricle.hardware import Precision
from auricle.ops import onednn
from auricle.ops.linear import make_embedding, make_linear
from auricle.ops.precision import PROMPT_ROWS
from tests.shared import ROOT

INT8 = Precision("cpu", "float32", "float16", int8=True)
FLOATS = {
    Precision("cpu", name, name): tolerance
    for name, tolerance in (("float32", 1e-5), ("bfloat16", 1e-2), ("float16", 2e-3))
}


@pytest.fixture(params=["native", "without oneDNN"], autouse=True)
def kernels(request, monkeypatch):
    """Without oneDNN is how Arm runs."""
    torch.manual_seed(0)
    if request.param != "native":
        monkeypatch.setattr(onednn, "IS_USED", False)


def distance(found, expected):
    """Relative, of the worst row."""
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("precision", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(7, 24), (1100, 512)])
def test_float_layers_give_the_product(precision, shape):
    weight, bias = torch.randn(shape), torch.randn(shape[0])
    layer = make_linear(weight, bias, precision)
    for rows in ((1,), (40,), (2, 3)):
        x = torch.randn(*rows, shape[1] + 3).to(getattr(torch, precision.activations))[..., 3:]
        assert layer(x).dtype == x.dtype
        assert distance(layer(x), F.linear(x.float(), weight, bias)) < FLOATS[precision]


@pytest.mark.parametrize("row_count", ["few", "many", "any"])
@pytest.mark.parametrize("shape", [(33, 24), (1101, 512)])
def test_int8_layers_give_each_rows_product_whatever_its_size(row_count, shape):
    weight = torch.randn(shape).half()
    for bias in (None, torch.randn(shape[0]) * 1e-3):
        layer = make_linear(weight, bias, INT8, row_count)
        for rows in ((1,), (40,), (2, 3)):
            x = (torch.randn(*rows, shape[1] + 3) * 10 ** (6 * torch.rand(*rows, 1) - 3))[..., 3:]
            assert layer(x).dtype == torch.float32
            assert distance(layer(x), F.linear(x, weight.float(), bias)) < 0.03


@pytest.mark.parametrize("row_count", ["few", "many"])
@pytest.mark.parametrize("rows", [1, 300])
def test_the_largest_products_do_not_saturate(row_count, rows):
    x = torch.ones(rows, 512)
    x[:, 0] = 0
    weight = torch.tensor([1.0, -1.0]).repeat(256)[:, None].expand(-1, 512)
    assert distance(make_linear(weight, None, INT8, row_count)(x), F.linear(x, weight)) < 0.01


@pytest.mark.parametrize("row_count", ["few", "many"])
def test_constant_rows_and_dead_outputs_are_exact(row_count):
    weight, bias = torch.randn(16, 32), torch.randn(16)
    weight[3] = 0
    y = make_linear(weight, bias, INT8, row_count)(torch.tensor([[0.0], [2.0]]).expand(-1, 32))
    assert torch.equal(y[0], bias)
    assert y[1, 3] == bias[3]
    assert distance(y[1], 2 * weight.sum(1) + bias) < 0.03


@pytest.mark.parametrize("row_count", ["few", "many"])
def test_an_int8_row_is_the_same_to_the_bit_in_any_batch(row_count):
    if row_count == "many" and not onednn.IS_USED:
        pytest.skip("A float product rounds by its shape.")
    layer = make_linear(torch.randn(203, 512), torch.randn(203), INT8, row_count)
    rows = PROMPT_ROWS - 1 if row_count == "few" else 70
    x = torch.randn(rows, 512) * torch.logspace(-2, 2, rows)[:, None]
    whole = layer(x)
    for start, stop in ((0, 1), (rows - 1, rows), (5, 8), (3, rows - 6)):
        assert torch.equal(layer(x[start:stop]), whole[start:stop])


@pytest.mark.parametrize("precision", [*FLOATS, INT8], ids=str)
def test_an_embedding_gives_its_rows_and_serves_as_the_head(precision):
    weight, index = torch.randn(1100, 512), torch.tensor([1099, 0, 7, 7])
    table = make_embedding(weight, precision)
    rows = table.rows(index)
    assert distance(rows, weight[index]) < 0.02
    assert torch.equal(table(rows).argmax(1), index)
    assert table(rows[:1]).argmax() == index[0]


@pytest.mark.skipif(not onednn.IS_USED, reason="simulates an older x86 CPU")
@pytest.mark.parametrize("kernels", ["native"], indirect=True)
def test_all_of_this_holds_with_only_avx2():
    older = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, "-k", "native and not avx2"]
    done = subprocess.run(command, env=os.environ | older, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
