import copy
import inspect
import pickle
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Phi4MultimodalAudioModel, Phi4MultimodalForCausalLM

import auricle
from auricle.audit import fake_tensors, measure
from auricle.bench.full_size import PHI4_CONFIG
from auricle.bench.native_phi4 import native_config
from auricle.bench.vllm_tower import build_tower
from auricle.integrations import replay
from auricle.sizes import MiB
from tests.integrations.towers import VLLM_DIRS, vllm_tower
from tests.tiny_phi4 import TOKEN_IDS, native_model, tiny_config

FRAMES = [1, 203, 4003]


@pytest.fixture(scope="module")
def original(phi4_folder):
    return native_model(phi4_folder)


@pytest.fixture
def model(original):
    return auricle.accelerate(copy.deepcopy(original))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def embedding_of(model):
    return model.model.embed_tokens_extend.audio_embed


def encoder_of(model):
    return embedding_of(model).encoder


def features(frames):
    return 16 + 3 * torch.randn(frames, 80, generator=torch.Generator().manual_seed(frames))


def padded(lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return pad_sequence([features(frames) for frames in lengths], True, float("nan")), mask


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def assert_same_encoding(ours, theirs):
    assert_close(ours(features(99)[None], None), theirs(features(99)[None], None))


def prompt(frames):
    rows = -(-frames // 8)
    return {
        "input_ids": torch.tensor([[1, *[TOKEN_IDS["endoftext11"]] * rows, 2]]),
        "audio_input_features": features(frames)[None],
        "audio_embed_sizes": torch.tensor([rows]),
    }


def test_a_whole_model_gives_the_same_logits(model, original):
    assert_close(model(**prompt(4003)).logits, original(**prompt(4003)).logits)


def test_each_clip_of_a_padded_batch_gets_its_single_clip_result(model, original):
    for frames, rows in zip(FRAMES, encoder_of(model)(*padded(FRAMES)), strict=True):
        expected = encoder_of(original)(features(frames)[None], None)[0]
        assert_close(rows[: len(expected)], expected)
        assert not rows[len(expected) :].any()


@pytest.mark.parametrize("mode", ["speech", "vision"])
def test_the_embedding_places_each_clip(model, original, mode):
    def embed(model, prompts, batch, mask):
        ids = torch.cat([one["input_ids"] for one in prompts], 1)
        sizes = torch.cat([one["audio_embed_sizes"] for one in prompts])
        return embedding_of(model)(ids, model.model.embed_tokens(ids), batch, sizes, mask, mode)

    alone = [embed(original, [prompt(frames)], features(frames)[None], None) for frames in (30, 203)]
    assert_close(embed(model, [prompt(30), prompt(203)], *padded([30, 203])), torch.cat(alone, 1))


def test_callers_keep_their_signatures_and_a_second_call_does_nothing(model, original):
    for part in (embedding_of, encoder_of):
        forward = part(model).forward
        assert list(inspect.signature(forward).parameters) == list(
            inspect.signature(part(original).forward).parameters
        )
        assert part(auricle.accelerate(model)).forward is forward


def test_weights_are_neither_copied_nor_moved(original):
    model = copy.deepcopy(original)
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    assert measure(lambda: auricle.accelerate(model)).peak_bytes == 0
    assert measure(lambda: model(**prompt(99)).logits).retained_bytes == 0
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == before


def test_saves_as_an_ordinary_model(model, original, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = Phi4MultimodalForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_follows_loaded_weights(model, original, assign):
    other = copy.deepcopy(encoder_of(original))
    for tensor in other.state_dict().values():
        tensor.mul_(1.05)
    encoder_of(model).load_state_dict(other.state_dict(), assign=assign)
    assert_same_encoding(encoder_of(model), other)


def test_follows_a_change_of_type_and_a_replaced_layer(model, original):
    ours, theirs = encoder_of(model), copy.deepcopy(encoder_of(original))
    assert ours.bfloat16()(features(99)[None], None).dtype == torch.bfloat16
    assert_same_encoding(ours.float(), theirs)
    ours.encoders[1].self_attn.o_proj = theirs.encoders[1].self_attn.o_proj = nn.Linear(32, 32)
    assert_same_encoding(ours, theirs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_on_its_own_weights(model, original, duplicate):
    twin = duplicate(encoder_of(model))
    encoder_of(model).embed.out.weight.zero_()
    assert_same_encoding(twin, encoder_of(original))


def test_graphs_are_recorded_once_the_weights_stand_still(model, original, monkeypatch):
    recordings = Mock(side_effect=lambda encoder, record: encoder.stack)
    monkeypatch.setattr(replay, "_can_record", lambda weight: True)
    monkeypatch.setattr(replay, "StackGraphs", recordings)
    counts = []
    for call in range(6):
        if call == 3:
            weight = encoder_of(model).encoders[1].layer_norm.weight
            weight.data = weight.data.clone()
        assert_same_encoding(encoder_of(model), encoder_of(original))
        counts.append(recordings.call_count)
    assert counts == [0, 1, 1, 1, 2, 2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_before_and_after_graphs_are_recorded(model, original):
    encoder = encoder_of(model).cuda()
    for frames in (99, 203, 30, 4003, 9000):
        expected = encoder_of(original)(features(frames)[None], None)
        torch.testing.assert_close(
            encoder(features(frames)[None].cuda(), None).cpu(), expected, atol=1e-2, rtol=0
        )


def test_autocast_does_not_mix_types(model, original):
    with torch.autocast("cpu"):
        rows = encoder_of(model)(features(99)[None], None)
    assert_close(rows, encoder_of(original)(features(99)[None], None))


@torch.enable_grad()
def test_training_the_encoder_is_refused(model, original):
    logits = model(**prompt(99)).logits
    assert_close(logits, original(**prompt(99)).logits)
    with pytest.raises(auricle.SetupError, match="no backward pass"):
        logits.sum().backward()
    encoder_of(model).train().encoders[0].conv.dropout.p = 0.1
    with pytest.raises(auricle.SetupError, match="dropout"):
        model(**prompt(99))


@torch.enable_grad()
def test_training_around_a_frozen_encoder_works(model, original):
    gradients = []
    for one in (model, copy.deepcopy(original)):
        encoder_of(one.train()).requires_grad_(False)
        one(**prompt(99)).logits.mean().backward()
        gradients.append(embedding_of(one).up_proj_for_speech.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("thing", [nn.Linear(2, 2), "microsoft/Phi-4-multimodal-instruct", None])
def test_anything_else_is_refused(thing):
    with pytest.raises(auricle.SetupError, match="holds no Phi-4-multimodal audio encoder"):
        auricle.accelerate(thing)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunk_size": 18}, "chunk_size"),
        ({"bias_symmetric": True}, "symmetric"),
        ({"activation": "gelu"}, "act_fn is a GELU"),
        ({"conv_glu_type": "sigmoid"}, "glu_act is a Sigmoid"),
        ({"nemo_activation": "silu"}, "subsampler has a SiLU"),
        ({"depthwise_multiplier": 2}, "dw_conv.weight"),
    ],
)
def test_an_encoder_that_computes_something_else_is_left_alone(changes, message):
    config = native_config(tiny_config()).audio_config
    config.update(changes)
    encoder = Phi4MultimodalAudioModel(config)
    with pytest.raises(auricle.SetupError, match=message):
        auricle.accelerate(encoder)
    assert "forward" not in vars(encoder)


@pytest.mark.parametrize(
    ("batch", "mask"),
    [
        (torch.ones(9, 80), None),
        (torch.ones(1, 9, 79), None),
        (torch.ones(1, 0, 80), None),
        (torch.ones(1, 9, 80), torch.ones(1, 2)),
    ],
)
def test_a_wrong_shape_is_named(model, batch, mask):
    with pytest.raises(auricle.InvalidRequest, match=r"\[\d+, \d+"):
        encoder_of(model)(batch, mask)


@pytest.mark.parametrize("folder", VLLM_DIRS)
@pytest.mark.parametrize("audio", [{}, {"time_reduction": 4, "kernel_size": 5}])
def test_vllms_tower(folder, audio):
    theirs = vllm_tower(folder, audio=audio)
    ours = auricle.accelerate(vllm_tower(folder, audio=audio))
    for frames, mode in zip(FRAMES, ("speech", "vision", "speech"), strict=True):
        assert_close(*(tower(features(frames), audio_projection_mode=mode) for tower in (ours, theirs)))
    rows, row_mask = ours.encoder(*padded([30, 203]))
    assert torch.equal(row_mask, theirs.encoder(*padded([30, 203]))[1])
    assert_close(rows[:1, : row_mask[0].sum()], theirs.encoder(features(30)[None], None)[0])


@pytest.mark.parametrize("folder", VLLM_DIRS)
@pytest.mark.parametrize(
    ("audio", "message"), [({"causal": False}, "not causal"), ({"batch_norm": True}, "bn_layer")]
)
def test_a_variant_of_vllms_tower_is_refused(folder, audio, message):
    with pytest.raises(auricle.SetupError, match=message):
        auricle.accelerate(build_tower(tiny_config(audio=audio), folder))


@pytest.mark.parametrize("folder", VLLM_DIRS[:1])
def test_vllms_tower_at_full_width_keeps_nothing_and_has_a_flat_workspace(folder):
    config = copy.deepcopy(PHI4_CONFIG)
    config["audio_processor"]["config"]["num_blocks"] = 2
    with fake_tensors():
        tower = auricle.accelerate(build_tower(config, folder).bfloat16())
        clips = [torch.empty(frames, 80, dtype=torch.bfloat16) for frames in (36_000, 68_000)]
        short, long = measure(lambda: tower(clips[0])), measure(lambda: tower(clips[1]))
    assert short.workspace_bytes == long.workspace_bytes <= 256 * MiB
    assert long.retained_bytes == 0
