import pytest
import torch

from auricle.bench import phi4_cpu
from tests.tiny_phi4 import noise_clip, tiny_config


@pytest.mark.parametrize("kind", [phi4_cpu.Ours, phi4_cpu.Theirs])
@torch.inference_mode()
def test_both_sides_of_the_cpu_benchmark_do_the_work_that_is_named(kind):
    side = kind(tiny_config(), "float32")
    rows = side.encode([noise_clip(5)])
    assert rows.shape[-2:] == (63, 64) and rows.isfinite().all()
    for step in phi4_cpu.STEPS.values():
        run = side.stepper(step)
        assert run().numel() == step.sequences and torch.equal(run(), run())
