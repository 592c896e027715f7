"""The plan's byte formulas against traced tensors, at full size and without weights."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from auricle import audit
from auricle.audit import measure
from auricle.bench.full_size import phi4_spec
from auricle.hardware import Precision
from auricle.models.network import Batch
from auricle.models.weights import DummyWeights
from auricle.ops import onednn
from auricle.ops.layout import pages_for
from auricle.ops.paged import PageLists, Span
from auricle.sizes import MiB
from tests.tiny_phi4 import tiny_config

FULL = phi4_spec()
TINY = phi4_spec(tiny_config(tie_word_embeddings=False))
# Depth adds tracing time and no workspace, which the first test shows.
SHALLOW = replace(FULL, encoder=replace(FULL.encoder, blocks=2), decoder=replace(FULL.decoder, layers=2))
BFLOAT16 = Precision("cpu", "bfloat16", "bfloat16")


class ZeroWeights:
    def __contains__(self, name):
        return False

    def take(self, name, *shape):
        return torch.zeros(shape, dtype=torch.bfloat16)


@contextmanager
def fake_tensors():
    """Whatever this CPU multiplies: widening traces a product for every block of every weight."""
    with patch.object(onednn, "multiplies", lambda dtype: True), audit.fake_tensors():
        yield


def cpu_without_bfloat16():
    return patch.object(onednn, "multiplies", lambda dtype: dtype == torch.float32)


def encoding(spec, network, clip_seconds):
    windows = [window for seconds in clip_seconds for window in spec.windows(int(seconds * 16000), 0, 0)]
    samples = [torch.zeros(window.stop_sample - window.start_sample) for window in windows]
    return measure(lambda: network.encode(windows, samples)), sum(w.computed_rows for w in windows)


def test_the_workspace_is_small_and_the_same_for_ten_minutes_and_three_hours():
    deep = replace(SHALLOW, encoder=FULL.encoder)
    with fake_tensors():
        full, _ = encoding(deep, deep.build(ZeroWeights(), BFLOAT16), [600])
        network = SHALLOW.build(ZeroWeights(), BFLOAT16)
        minutes, hours = (encoding(SHALLOW, network, [seconds])[0] for seconds in (600, 3 * 3600))
    assert full.workspace_bytes == minutes.workspace_bytes == hours.workspace_bytes <= 256 * MiB
    assert full.retained_bytes == hours.retained_bytes == 0


@pytest.mark.parametrize(
    ("spec", "precision", "tensors"),
    [
        (SHALLOW, BFLOAT16, fake_tensors),
        (SHALLOW, Precision("cpu", "float32", "float32"), fake_tensors),
        (TINY, BFLOAT16, nullcontext),
        (TINY, Precision("cpu", "float32", "float16", int8=True), nullcontext),
        (TINY, BFLOAT16, cpu_without_bfloat16),
    ],
)
def test_the_formulas_bound_what_is_traced(spec, precision, tensors):
    with tensors():
        built = []
        loading = measure(lambda: built.append(spec.build(ZeroWeights(), precision)))
        (network,) = built
        # Some int8 layers need fewer bytes for each output than others, and packed weights are not traced.
        spare_bytes = spec.weight_bytes(precision) - loading.retained_bytes
        assert 0 <= spare_bytes <= 0.3 * spec.weight_bytes(precision) * precision.int8
        assert loading.peak_bytes <= spec.weight_bytes(precision) + spec.loading_bytes(precision)
        for clip_seconds in ([0.01], [5], [40], [0.025] * 300, [40] * 9):
            usage, rows = encoding(spec, network, clip_seconds)
            assert usage.peak_bytes <= spec.encoder_bytes(precision, rows), clip_seconds[0]
        for tokens, keys in ((1, 1), (1, 9000), (512, 512), (512, 9000)):
            assert decoding(spec, network, precision, tokens, keys) <= spec.decoder_bytes(precision, tokens)


def decoding(spec, network, precision, tokens, keys):
    """Peak bytes with the adapter subtracted, and with pages that must be gathered."""
    text = spec.decoder
    cache = torch.zeros(
        text.layers, 2, text.kv_heads, 2**14, text.head_dim, dtype=getattr(torch, precision.cache)
    )
    index, flags = torch.zeros(tokens, dtype=torch.int64), torch.ones(tokens, dtype=torch.bool)
    own = PageLists([Span(tokens, keys, list(reversed(range(pages_for(keys)))))], cache.device)
    batch = Batch(index, index, index, own, long_rope=flags, text_only=flags)
    return measure(lambda: network.forward(batch, cache)).peak_bytes


def test_the_published_model_loads_in_little_more_than_it_keeps():
    assert FULL.weight_bytes(BFLOAT16) == pytest.approx(9.50e9, rel=1e-3)
    assert FULL.loading_bytes(BFLOAT16) < 0.06 * FULL.weight_bytes(BFLOAT16)


def test_a_dummy_tensor_holds_no_more_than_its_own_bytes():
    held_bytes = DummyWeights().take("weight", 1024, 1024).untyped_storage().nbytes()
    assert held_bytes == 2 * MiB
