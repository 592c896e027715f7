import copy
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from auricle.audit import Usage, fake_tensors, measure

KB = 4_000


@pytest.fixture(params=["real", "fake"])
def tensors(request):
    with fake_tensors() if request.param == "fake" else nullcontext():
        yield


def chain(x):
    for _ in range(10):
        x = x + 1
    return x


def garbage(x):
    cycle = [x * 2]
    cycle.append(cycle)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("call", "usage"),
    [
        (lambda x: x * 2, Usage(KB, 0, 0)),
        (chain, Usage(2 * KB, 2 * KB, 0)),
        (lambda x: x.view(10, 100).t()[1:].expand(5, -1, -1), Usage(0, 0, 0)),
        (lambda x: x.mul_(2).relu_(), Usage(0, 0, 0)),
        (lambda x: (x * 2).chunk(4), Usage(KB, 0, 0)),
        (lambda x: x.view(10, 100).t().reshape(-1), Usage(KB, 0, 0)),
        (lambda x: torch.add(x, 1, out=torch.empty(0)), Usage(KB, 0, 0)),
        (lambda x: torch.tensor([1.0] * 1000), Usage(KB, 0, 0)),
        (lambda x: torch.from_numpy(np.ones(1000, "float32")), Usage(KB, 0, 0)),
        (lambda x: x[x > 0], Usage(KB + 1000, 1000, 0)),
        (garbage, Usage(KB, KB, 0)),
    ],
)
def test_bytes_are_exact(tensors, grad_mode, call, usage):
    x = torch.ones(1000)
    with grad_mode():
        assert measure(lambda: call(x)) == usage


def test_a_kept_view_keeps_its_whole_storage(tensors):
    kept, x = [], torch.ones(1000)
    assert measure(lambda: kept.append((x * 2)[:1])).retained_bytes == KB


def test_devices_are_counted_apart(tensors):
    def call():
        return torch.ones(1000), torch.ones(3000, device="meta")

    assert [measure(call, device).peak_bytes for device in ("cpu", "meta", None)] == [KB, 3 * KB, 4 * KB]


def test_unfused_attention_shows_its_matrix_in_inference_mode(tensors):
    q = torch.ones(1, 4, 500, 8)
    matrix_bytes = 4 * 500 * 500 * 4
    with torch.inference_mode():
        fused = measure(lambda: scaled_dot_product_attention(q, q, q))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            unfused = measure(lambda: scaled_dot_product_attention(q, q, q))
    assert fused.peak_bytes < matrix_bytes / 10
    assert unfused.peak_bytes > matrix_bytes


def test_fake_equals_real_for_a_model_that_is_initialised_copied_and_converted():
    def usage():
        block = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.GELU())
        nn.init.trunc_normal_(block[0].weight)
        model = nn.Sequential(block, copy.deepcopy(block), nn.LazyBatchNorm1d(), nn.LazyLinear(4))
        model, x = model.to(torch.bfloat16).eval(), torch.ones(2, 8, 300, dtype=torch.bfloat16)
        with torch.no_grad():
            return measure(lambda: model(x))

    with fake_tensors():
        fake = usage()
    assert fake == usage()


@pytest.mark.parametrize("padded", [False, True])
def test_the_stock_transformer_shows_its_attention_matrix(padded):
    def usage(nested):
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval(), torch.ones(1, 300, 32)
        mask = torch.zeros(1, 300, dtype=torch.bool) if padded else None
        with torch.no_grad():
            return measure(lambda: model(x, src_key_padding_mask=mask))

    with fake_tensors():
        fake = usage(nested=True)
    assert fake == usage(nested=False)
    assert fake.peak_bytes > 4 * 300 * 300 * 4


def test_a_terabyte_takes_no_memory():
    with fake_tensors():
        assert measure(lambda: torch.ones(2**19, 2**19)).peak_bytes == 2**40


def test_real_weights_are_not_counted_under_fake_inputs():
    linear = nn.Linear(100, 100)
    with fake_tensors(), torch.no_grad():
        x = torch.ones(10, 100)
        assert measure(lambda: linear(x)) == Usage(KB, 0, 0)


def test_measuring_real_tensors_imports_no_compiler():
    code = (
        "import sys, torch; from auricle.audit import measure; measure(lambda: torch.ones(9) + 1);"
        "sys.exit('torch._dynamo' in sys.modules or 'sympy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
