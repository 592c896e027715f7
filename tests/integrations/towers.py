"""vLLM's towers, from the unpacked wheels that AURICLE_VLLM_DIRS names."""

import os
from pathlib import Path

import pytest

from auricle.bench.vllm_tower import build_tower
from tests.tiny_phi4 import AUDIO, random_tensors, tiny_config

_REASON = "needs AURICLE_VLLM_DIRS: folders that each hold the vllm/ of a wheel"
VLLM_DIRS = [
    pytest.param(folder, id=Path(folder).name)
    for folder in os.environ.get("AURICLE_VLLM_DIRS", "").split(os.pathsep)
    if folder
] or [pytest.param(None, marks=pytest.mark.skip(reason=_REASON))]


def fill(tower, config):
    """Gives vLLM's `AudioEmbedding` the tiny checkpoint's weights."""
    state = {
        name.removeprefix(f"{AUDIO}.").replace(".speech.", ".").replace(".vision.", "_for_vision."): tensor
        for name, tensor in random_tensors(config).items()
        if name.startswith(AUDIO)
    }
    tower.load_state_dict(state)
    return tower


def vllm_tower(folder, **changes):
    config = tiny_config(**changes)
    return fill(build_tower(config, folder), config)
