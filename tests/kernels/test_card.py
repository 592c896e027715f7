"""The engine at full width on a card that is not here. See `card`."""

import copy

import pytest

from auricle.bench.full_size import PHI4_CONFIG, WHISPER_CONFIG, write_model
from auricle.engine import warmup
from auricle.engine.job import Opening, Sampling
from auricle.models.checkpoint import Checkpoint
from auricle.models.registry import read_spec
from auricle.options import EngineOptions
from auricle.sizes import KiB
from tests.kernels.card import Card
from tests.kernels.jobs import make_job, run_in_turn, unread_clip

SHARED_MEMORY_BYTES = {75: 64 * KiB, 80: 163 * KiB, 89: 99 * KiB, 90: 227 * KiB}
"""The most that one block may have, by compute capability."""


@pytest.fixture(scope="module", params=["phi4", "whisper"])
def folder(request, tmp_path_factory):
    """One layer has all the kernels, and the vocabulary's size has no bearing on them."""
    if request.param == "phi4":
        config = copy.deepcopy(PHI4_CONFIG) | {"num_hidden_layers": 1}
        config["audio_processor"]["config"]["num_blocks"] = 1
    else:
        config = WHISPER_CONFIG | {"encoder_layers": 1, "decoder_layers": 1}
    return write_model(tmp_path_factory.mktemp("model"), config | {"vocab_size": 512})


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(warmup, "peak_bytes", lambda plan: 0)
    with Card(monkeypatch) as card:
        yield card


def warmed(card, folder, **options):
    options = EngineOptions(**options)
    spec = read_spec(Checkpoint.open(str(folder)), options)
    runner = card.runner(spec, options)
    warmup.warm_up(runner)
    return spec, runner


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(80, "bfloat16"), (89, "bfloat16"), (90, "bfloat16"), (89, "float32"), (75, "float16")],
)
def test_every_kernel_compiles_within_shared_memory(card, folder, capability, dtype):
    warmed(card, folder, dtype=dtype, max_num_seqs=2, enforce_eager=True)
    kernels = card.compile(capability)
    assert {"_prefill", "_decode", "_merge"} < {kernel.name for kernel in kernels}
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability], kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_warm_up_leaves_nothing_to_compile(card, folder, enforce_eager):
    spec, runner = warmed(card, folder, max_num_seqs=20, enforce_eager=enforce_eager)
    warm = {kernel: set(variants) for kernel, variants in card.variants.items()}
    shapes = [(0.01, 1, 20), (0.1, 2, 1), (1.28, 16, 17), (5, 3, 9), (10.1, 17, 2), (30, 65, 3)]
    jobs = [make_job(spec, unread_clip(seconds), *tokens) for seconds, *tokens in shapes]
    if spec.geometry.cross_attends:
        jobs.append(make_job(spec, unread_clip(3), 1, 4, opening=Opening((5, 6), (7,), 8), align=True))
    else:
        jobs += [make_job(spec, None, 1, 3), make_job(spec, None, 4095, 3)]
        jobs.append(make_job(spec, unread_clip(601), 8, 2))
    run_in_turn(runner, jobs)
    assert {kernel: set(variants) for kernel, variants in card.variants.items()} == warm


def test_a_step_waits_for_the_device_no_more_with_more_rows(card, folder):
    spec, runner = warmed(card, folder, max_num_seqs=8)
    sampling = Sampling(0.7, 0.9, 5, 0.1, 1, 0.1, 0.1, 1.2, {3: 1.0}, (4,), (5,), top_logprobs=2)
    card.reads = 0
    run_in_turn(runner, [make_job(spec, unread_clip(2), 4, 8, sampling=sampling)] * 8)
    assert card.reads == 2 * (8 + 7)  # In each step: the tokens, and their log-probabilities.
