"""Features, windows and tiles: pieces equal the whole, and a clip's rows never depend on its batch-mates."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from auricle.bench.full_size import phi4_spec
from auricle.hardware import Precision
from auricle.models.phi4.features import LogMel
from auricle.models.phi4.windows import frames_in, frames_of, samples_in
from auricle.models.weights import StoredWeights
from tests.tiny_phi4 import native_features, native_model, noise_clip, tiny_config

SPEC = phi4_spec(tiny_config())


@pytest.fixture(scope="module")
def network(phi4_folder):
    return SPEC.build(
        StoredWeights(phi4_folder.glob("*.safetensors")), Precision("cpu", "float32", "float32")
    )


def encode(network, clips):
    windows = [window for index, clip in enumerate(clips) for window in SPEC.windows(len(clip), 0, index)]
    samples = [torch.as_tensor(clips[w.clip_index][w.start_sample : w.stop_sample]) for w in windows]
    return network.encode(windows, samples).split([SPEC.rows_for(len(clip)) for clip in clips])


def test_features_equal_transformers():
    clips = [noise_clip(0.025), noise_clip(41.5, 1), noise_clip(0.7, 2) * 1e-4, noise_clip(0.3) * 0]
    ours = LogMel(80, "cpu")([torch.from_numpy(clip) for clip in clips])
    torch.testing.assert_close(ours, torch.cat([native_features(clip) for clip in clips]), atol=1e-2, rtol=0)


@pytest.mark.parametrize(("seconds", "rows"), [(0, 1), (0.01, 1), (30, 375), (40, 500), (1800, 22_500)])
def test_rows_for(seconds, rows):
    assert SPEC.rows_for(int(seconds * 16000)) == rows


@settings(deadline=None, derandomize=True)
@given(st.integers(0, 3_000_000) | st.integers(640_000, 642_000))
def test_windows_cover_a_clip(num_samples):
    windows = SPEC.windows(num_samples, 7, 0)
    assert [window.position for window in windows] == list(range(7, 7 + SPEC.rows_for(num_samples), 500))
    assert sum(window.rows for window in windows) == SPEC.rows_for(num_samples)
    assert windows[-1].stop_sample <= num_samples and frames_of(windows[-1]).stop == frames_in(num_samples)


@torch.no_grad()
def test_a_packed_batch_equals_transformers_clip_by_clip(network, phi4_folder):
    """Every remainder of the subsampling, both sides of a window's edge, and more rows than a tile holds."""
    frames = [*range(1, 10), 3993, 4000, 4001, 4009, 12_345]
    clips = [noise_clip((samples_in(count) + 100) / 16000, count) for count in frames]
    tower = native_model(phi4_folder).model.embed_tokens_extend.audio_embed
    for clip, rows in zip(clips, encode(network, clips), strict=True):
        hidden = tower.encoder(native_features(clip)[None], None)[0]
        expected = tower.down_proj_for_speech(F.gelu(tower.up_proj_for_speech(hidden)))
        torch.testing.assert_close(rows, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("num_samples", [0, 1, 399])
def test_a_clip_shorter_than_a_frame_is_padded_to_one(network, num_samples):
    clip = torch.from_numpy(noise_clip(1)[:num_samples])
    short, padded = encode(network, [clip, F.pad(clip, (0, 400 - num_samples))])
    torch.testing.assert_close(short, padded)


def test_nothing_leaks_from_a_batch_mate(network):
    clip, broken = noise_clip(0.645), noise_clip(0.645) * float("nan")
    torch.testing.assert_close(encode(network, [broken, clip, broken])[1], encode(network, [clip])[0])
