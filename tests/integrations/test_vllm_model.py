"""The plugin on vLLM's own registry, model class and dummy builder, wherever vLLM can be imported.

The language model and the image encoder, which need vLLM's compiled parts, are stand-ins.
"""

import importlib
import logging
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from auricle.audit import measure
from auricle.integrations import vllm_plugin
from auricle.models.phi4.encoder import Encoder
from tests.integrations.towers import fill
from tests.tiny_phi4 import tiny_config

vllm = pytest.importorskip("vllm", reason="needs vLLM or an unpacked wheel of it on the path")
phi4mm = importlib.import_module("vllm.model_executor.models.phi4mm")
multimodal = importlib.import_module("vllm.config.multimodal")

IMAGE_TOKENS = 9585


@pytest.fixture(scope="module")
def plugged_in():
    vllm_plugin.register()
    return vllm.ModelRegistry.models[vllm_plugin.ARCHITECTURE].load_model_cls()


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for name in ("LlamaModel", "Phi4MMImageEncoder", "ParallelLMHead", "LogitsProcessor"):
        monkeypatch.setattr(phi4mm, name, Mock())
    monkeypatch.setattr(phi4mm, "get_pp_group", lambda: SimpleNamespace(world_size=1))
    for name in ("_mark_tower_model", "_mark_language_model"):
        monkeypatch.setattr(phi4mm.Phi4MMForCausalLM, name, lambda *_: nullcontext())
    # vLLM pins this copy's memory, which takes a GPU.
    monkeypatch.setattr("vllm.model_executor.models.phi4mm_audio.async_tensor_h2d", torch.Tensor.to)
    with torch.inference_mode():
        yield


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(vllm_plugin.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(vllm_plugin.logger, "propagate", False)
    caplog.set_level(logging.INFO, vllm_plugin.logger.name)
    return lambda: [r.levelname for r in caplog.records if r.name == vllm_plugin.logger.name]


@pytest.fixture
def batches(monkeypatch):
    """The rows of each call of our encoder."""
    rows, encode = [], Encoder.encode

    def recording(self, windows, *arguments):
        rows.append(sum(window.rows for window in windows))
        encode(self, windows, *arguments)

    monkeypatch.setattr(Encoder, "encode", recording)
    return rows


def build(model_class, audio=None, **multimodal_options):
    projection = {"audio_embd_layer": {"embedding_cls": "audio", "projection_cls": "mlp"}}
    config = tiny_config(embd_layer=projection, _name_or_path="", audio=audio or {})
    model_config = SimpleNamespace(
        hf_config=SimpleNamespace(**config),
        multimodal_config=multimodal.MultiModalConfig(**multimodal_options),
        max_model_len=131072,
    )
    scheduler = SimpleNamespace(max_num_encoder_input_tokens=2048)
    model = model_class(
        vllm_config=SimpleNamespace(model_config=model_config, scheduler_config=scheduler, quant_config=None)
    )
    fill(model.embed_tokens_extend, config)
    return model.eval()


def test_a_steps_clips_are_one_batch_with_vllms_own_results(plugged_in, batches, logged):
    clips = [16 + 3 * torch.randn(frames, 80) for frames in (8, 200, 4008)]
    ours, theirs = (
        build(model_class, skip_mm_profiling=True).embed_multimodal(input_audio_embeds=clips)
        for model_class in (plugged_in, phi4mm.Phi4MMForCausalLM)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert batches == [1 + 25 + 501] and logged() == ["INFO"]
    # vLLM's cache frees and counts each clip on its own.
    assert all(rows.untyped_storage().nbytes() == rows.nbytes for rows in ours)


def test_a_profile_of_images_alone_covers_the_longest_audio(plugged_in, batches, monkeypatch):
    model = build(plugged_in)
    monkeypatch.setattr(model, "_parse_and_validate_image_input", lambda **_: "image")
    monkeypatch.setattr(model, "_process_image_input", lambda _: [torch.zeros(IMAGE_TOKENS, 64)])
    clip = torch.zeros(59_998, 80)
    profile = measure(lambda: model.embed_multimodal(input_image_embeds="image"))
    assert measure(lambda: model.embed_multimodal(input_audio_embeds=[clip])).peak_bytes <= profile.peak_bytes
    assert batches == [IMAGE_TOKENS, 7500]


@pytest.mark.parametrize(("context_tokens", "frames"), [(131072, 59_998), (4096, 8 * 4096)])
def test_the_dummy_clip_is_the_longest_that_vllm_admits(plugged_in, context_tokens, frames):
    info = SimpleNamespace(get_image_size_with_most_features=lambda: (448, 448))
    builder = plugged_in._processor_factory.dummy_inputs(info)
    data = builder.get_dummy_mm_data(context_tokens, {"audio": 1, "image": 1}, {})
    assert phi4mm.Phi4MMProcessingInfo.get_audio_num_frames(None, len(data["audio"][0]), 16000) == frames
    assert len(data["image"]) == 1


def test_a_server_without_audio_is_left_alone(plugged_in, batches, logged):
    assert not build(plugged_in, limit_per_prompt={"audio": 0}).embed_multimodal()
    assert not batches and not logged()


def test_an_unknown_tower_keeps_vllms_code(plugged_in, batches, logged):
    (rows,) = build(plugged_in, {"causal": False}).embed_multimodal(input_audio_embeds=[torch.zeros(80, 80)])
    assert len(rows) == 10 and not batches and logged() == ["WARNING"]


def test_a_changed_model_class_is_left_alone(plugged_in, monkeypatch, logged):
    monkeypatch.setattr(phi4mm.Phi4MMForCausalLM, "_process_audio_input", lambda self, audio_input: None)
    monkeypatch.delitem(sys.modules, "auricle.integrations.vllm_model")
    assert vllm.ModelRegistry.models[vllm_plugin.ARCHITECTURE].load_model_cls() is phi4mm.Phi4MMForCausalLM
    assert logged() == ["WARNING"]
