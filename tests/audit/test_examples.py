"""The audit finds the advisory's figures unaided, at full size."""

import runpy
from pathlib import Path

import pytest

from auricle.audit import audit
from auricle.sizes import MiB
from tests.integrations.towers import VLLM_DIRS
from tests.shared import ROOT

FRAMES = [40_000, 60_000]


def example(file, function):
    return runpy.run_path(str(ROOT / "examples" / file))[function]


def check_peak(report):
    (cpu,) = report.devices
    peak = cpu.peaks[-1]
    assert round(peak.peak_bytes / MiB) == 4_750
    assert ("convolution", "embed.conv.0") in [(source.op, source.site.module) for source in peak.largest]
    assert cpu.growth == "linear"
    assert cpu.quadratic[0].bytes_by_size[-1] >= 7_500**2


def test_transformers_tower():
    report = audit(example("audit_advisory.py", "transformers"), FRAMES)
    check_peak(report)
    assert report.retained == []


@pytest.mark.parametrize("folder", VLLM_DIRS)
def test_vllms_tower(folder, monkeypatch):
    monkeypatch.setenv("VLLM_WHEEL", folder)
    report = audit(example("audit_advisory.py", "vllm"), FRAMES)
    check_peak(report)
    stores_attention = (
        "self.attn = attn" in Path(folder, "vllm/model_executor/models/phi4mm_utils.py").read_text()
    )
    found = [(kept.holder, len(kept.paths), kept.bytes_by_size[-1] // MiB) for kept in report.retained]
    assert found == ([("module.encoders.*.self_attn.attn", 24, 2_746)] if stores_attention else [])
    assert bool(report.faults) == stores_attention


def test_the_accelerated_tower():
    report = audit(example("audit_advisory.py", "transformers_accelerated"), FRAMES)
    (cpu,) = report.devices
    assert (report.retained, cpu.workspace_growth, cpu.quadratic) == ([], "flat", [])
    assert cpu.peaks[-1].peak_bytes < 200 * MiB


def test_another_encoders_position_cache():
    (kept,) = audit(example("audit_encoders.py", "wav2vec2_conformer"), [30, 60]).retained
    assert kept.holder == "module.encoder.embed_positions.cached_rotary_positional_embedding"
    assert (kept.grows_with_size, kept.piles_up) == (True, False)
