"""Five other audio encoders of transformers, at their configs' default sizes and in bfloat16.

    auricle audit examples/audit_encoders.py:wavlm --sizes 30,120,600

A size counts seconds of audio.
"""

import torch
from transformers import AutoConfig, AutoModel

SAMPLE_RATE = 16_000


def wav2vec2(seconds):
    return _encoder("wav2vec2"), _zeros(1, seconds * SAMPLE_RATE)


def wavlm(seconds):
    return _encoder("wavlm"), _zeros(1, seconds * SAMPLE_RATE)


def wav2vec2_conformer(seconds):
    return _encoder("wav2vec2-conformer", position_embeddings_type="rotary"), _zeros(1, seconds * SAMPLE_RATE)


def parakeet(seconds):
    return _encoder("parakeet_encoder"), _zeros(1, seconds * 100, 80)


def whisper(seconds):
    """It takes 30 s at a time, so a longer recording is a batch of windows."""
    return _encoder("whisper").encoder, _zeros(-(-seconds // 30), 80, 3000)


def _encoder(model_type, **settings):
    return AutoModel.from_config(AutoConfig.for_model(model_type, **settings), dtype=torch.bfloat16).eval()


def _zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)
