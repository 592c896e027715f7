"""What the config and the checkpoint must hold, and what is refused."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from auricle.audit import fake_tensors
from auricle.bench.full_size import phi4_spec
from auricle.errors import SetupError
from auricle.hardware import Precision
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.spec import Phi4Spec
from auricle.models.weights import StoredWeights
from auricle.options import EngineOptions
from tests.shared import SHARED, needs_shared
from tests.tiny_phi4 import read_tensors, tiny_config, write_checkpoint

FLOAT32 = Precision("cpu", "float32", "float32")
LORA_A = "base_model.model.model.layers.0.mlp.down_proj.lora_A.weight"
LORA_PAIR = {LORA_A: (2, 96), LORA_A.replace("lora_A", "lora_B"): (64, 2)}


def read(folder, adapter=None):
    return Phi4Spec.read(Checkpoint.open(str(folder)), EngineOptions(speech_adapter=adapter and str(adapter)))


def build(folder, adapter=None):
    return read(folder, adapter).build(StoredWeights(Checkpoint.open(str(folder)).weight_files()), FLOAT32)


class Recorded:
    def __init__(self, shapes):
        self.shapes, self.taken = shapes, []

    def __contains__(self, name):
        return name in self.shapes

    def take(self, name, *shape):
        assert self.shapes[name] == list(shape), name
        self.taken.append(name)
        return torch.empty(shape, dtype=torch.bfloat16)


@needs_shared
def test_takes_each_speech_tensor_of_the_published_checkpoint_once():
    published = SHARED / "phi4"
    names = json.loads((published / "model.safetensors.index.json").read_text())["weight_map"]
    weights = Recorded(json.loads((published / "derived" / "tensor-shapes.json").read_text()))
    with fake_tensors():
        read(published).build(weights, Precision("cpu", "bfloat16", "bfloat16"))
    assert sorted(weights.taken) == sorted(n for n in names if "image_embed" not in n and ".vision." not in n)


@needs_shared
def test_the_benchmarks_sizes_are_the_published_ones():
    ours, published = phi4_spec(), read(SHARED / "phi4")
    assert published.decoder.rotary.magnitude == pytest.approx(1.1902380714)
    rotary = replace(published.decoder.rotary, long_factors=ours.decoder.rotary.long_factors)
    assert ours == replace(published, decoder=replace(published.decoder, rotary=rotary))


def test_a_spec_crosses_between_processes():
    assert pickle.loads(pickle.dumps(phi4_spec())) == phi4_spec()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"sliding_window": 2047}, "sliding_window"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.type"),
        ({"partial_rotary_factor": 0.5}, "short_factor"),
        ({"embd_layer": {"audio_embd_layer": {"use_qformer": True}}}, "use_qformer"),
        ({"embd_layer": {"audio_embd_layer": {"downsample_rate": 2}}}, "downsample_rate"),
        ({"audio": {"chunk_size": 18}}, "chunk_size"),
        ({"audio": {"causal": False}}, "causal"),
        ({"audio": {"batch_norm": True}}, "batch_norm"),
        ({"audio": {"time_reduction": 6}}, "time_reduction"),
        ({"audio": {"ext_pw_out_channel": 16}}, "ext_pw_out_channel"),
        ({"audio": {"nemo_conv_settings": {"is_causal": True}}}, "is_causal"),
        ({"audio": {"relative_attention_bias_args": {"t5_bias_symmetric": True}}}, "t5_bias_symmetric"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(changes, named):
    with pytest.raises(SetupError, match=named):
        phi4_spec(tiny_config(**changes))


def test_plain_rotary_has_no_switch():
    spec = phi4_spec(tiny_config(rope_scaling=None))
    assert (spec.geometry.rope_switch_tokens, spec.decoder.rotary.magnitude) == (None, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speech_lora": None}, "speech_lora omits"),
        ({"speech_lora": {"r": 4, "lora_alpha": 8}}, "the config implies"),
        ({"tie_word_embeddings": False}, "no tensor lm_head"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(tmp_path, changes, message):
    (write_checkpoint(tmp_path) / "config.json").write_text(json.dumps(tiny_config(**changes)))
    with pytest.raises(SetupError, match=message):
        build(tmp_path)


def test_a_checkpoint_with_its_adapter_already_merged_loads(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path, sharded=False))
    plain = {name.replace("base_layer.", ""): t for name, t in tensors.items() if "lora" not in name}
    save_file(plain, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(speech_lora=None)))
    down = build(tmp_path).decoder.layers[1].down
    assert down.adapter is None
    assert torch.equal(down.merged.weight, plain["model.layers.1.mlp.down_proj.weight"])


def test_the_checkpoints_own_adapter_folder_means_the_built_in_adapter(phi4_folder, tmp_path):
    assert read(phi4_folder, phi4_folder / "speech-lora") == read(phi4_folder)
    from_hub = Checkpoint("maker/model", phi4_folder, "0" * 40)
    snapshot = tmp_path / "models--maker--model" / "snapshots" / "abc" / "speech-lora"
    assert Phi4Spec.read(from_hub, EngineOptions(speech_adapter=str(snapshot))) == read(phi4_folder)
    for other in (tmp_path / "speech-lora", snapshot, phi4_folder / "vision-lora"):
        with pytest.raises(SetupError, match=r"adapter_config\.json"):
            read(phi4_folder, other)


def write_adapter(folder, shapes, **config):
    save_file(
        {name: torch.ones(shape) for name, shape in shapes.items()}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 4} | config))
    return folder


def test_an_adapter_may_cover_only_some_projections(phi4_folder, tmp_path):
    first, second = build(phi4_folder, write_adapter(tmp_path, LORA_PAIR)).decoder.layers
    base = read_tensors(phi4_folder)["model.layers.0.mlp.down_proj.base_layer.weight"]
    assert torch.allclose(first.down.merged.weight, base + 2 * 2)
    assert first.qkv.adapter is second.down.adapter is None


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        (LORA_PAIR, {"use_dora": True}, "use_dora"),
        (LORA_PAIR, {"rank_pattern": {"down_proj": 1}}, "rank_pattern"),
        (LORA_PAIR, {"peft_type": "IA3"}, "peft_type"),
        (LORA_PAIR, {"r": 3}, "the config implies"),
        ({LORA_A: (2, 96)}, {}, "both lora_A and lora_B"),
        (LORA_PAIR | {"base_model.model.lm_head.lora_A.weight": (2, 64)}, {}, "lm_head"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(phi4_folder, tmp_path, shapes, config, message):
    with pytest.raises(SetupError, match=message):
        build(phi4_folder, write_adapter(tmp_path, shapes, **config))
