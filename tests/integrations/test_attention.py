import pytest
import torch
from transformers.models.phi4_multimodal import modeling_phi4_multimodal as native

import auricle
from auricle.audit import measure
from tests.tiny_phi4 import native_features, native_model, noise_clip

CLIP = noise_clip(41)


@pytest.fixture(scope="module")
def encoder(phi4_folder):
    encoder = native_model(phi4_folder).model.embed_tokens_extend.audio_embed.encoder
    encoder.config._attn_implementation = "eager"
    return encoder


@torch.no_grad()
def test_maps_equal_transformers_from_a_module_or_a_checkpoint(encoder, phi4_folder, monkeypatch):
    by_layer, attend = [], native.simple_eager_attention_forward

    def recording(*args, **kwargs):
        result = attend(*args, **kwargs)
        by_layer.append(result[1])
        return result

    monkeypatch.setattr(native, "simple_eager_attention_forward", recording)
    encoder(native_features(CLIP)[None], None)
    for model, audio in ((encoder, native_features(CLIP)), (phi4_folder, CLIP)):
        maps = list(auricle.attention_maps(model, audio))
        assert [(m.window, m.first_row, m.layer) for m in maps] == [
            (w, 500 * w, n) for w in (0, 1) for n in (0, 1)
        ]
        for found in maps:
            expected = by_layer[found.layer][found.window, :, : 513 - found.first_row]
            torch.testing.assert_close(found.weights, expected, atol=1e-4, rtol=0)


def test_only_the_chosen_maps_are_built_and_none_is_kept(encoder):
    def walk(seconds):
        clip = torch.zeros(seconds * 16000)
        return measure(lambda: {found.layer for found in auricle.attention_maps(encoder, clip, [1])})

    assert {found.layer for found in auricle.attention_maps(encoder, CLIP, [1])} == {1}
    short, long = walk(160), walk(240)
    assert short.peak_bytes == long.peak_bytes and long.retained_bytes == 0


@pytest.mark.parametrize(
    ("audio", "layers"),
    [
        (CLIP, [2]),
        (CLIP, []),
        ("talk.wav", None),
        ((CLIP * 9999).astype("int16"), None),
        (torch.ones(9, 2), None),
    ],
)
def test_a_wrong_call_fails_before_the_first_map(encoder, audio, layers):
    with pytest.raises(auricle.InvalidRequest):
        auricle.attention_maps(encoder, audio, layers)
