"""Advisory GHSA-8397-8qf6-f2gm, found by `auricle audit` in Phi-4-multimodal's audio tower at full size.

    pip download --no-deps vllm==0.31.0
    export VLLM_WHEEL=$(ls vllm-0.31.0-*.whl)
    auricle audit examples/audit_advisory.py:vllm --sizes 4000,20000,60000

A size counts mel frames, 100 to the second. Without VLLM_WHEEL, the installed vLLM is audited.
"""

import os

import torch
from transformers import Phi4MultimodalAudioModel

import auricle
from auricle.bench.full_size import PHI4_CONFIG
from auricle.bench.native_phi4 import native_config
from auricle.bench.vllm_tower import build_tower


def vllm(frames):
    return _with_clip(build_tower(PHI4_CONFIG, os.environ.get("VLLM_WHEEL")).encoder, frames)


def transformers(frames):
    return _with_clip(Phi4MultimodalAudioModel(native_config(PHI4_CONFIG).audio_config), frames)


def vllm_accelerated(frames):
    encoder, args = vllm(frames)
    auricle.accelerate(encoder)
    return encoder, args


def transformers_accelerated(frames):
    encoder, args = transformers(frames)
    auricle.accelerate(encoder)
    return encoder, args


def _with_clip(encoder, frames):
    features, mask = torch.zeros(1, frames, 80, dtype=torch.bfloat16), None
    return encoder.to(torch.bfloat16).eval(), (features, mask)
