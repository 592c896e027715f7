"""Phi-4 through the real engine, against transformers' uncached float32 pass over one sequence at a time."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import save_file

from auricle.engine.job import Job, Sampling
from auricle.models.phi4.prompt import Turn
from tests import tiny_phi4
from tests.engine.harness import LocalEngine
from tests.tiny_phi4 import native_logprobs, native_model, noise_clip, write_checkpoint

TOLERANCE = 1e-3
SWITCH_TOKENS = 4096
# A float is a clip of that many seconds. The last item is the length of the answer.
CASES = {
    "text only": (["hello there, the weather"], 6),
    "a short clip": ([1.37, "what is this?"], 6),
    "a clip over 40 s": ([43.21, "sum it up"], 4),
    "two clips": (["first", 0.6, "second", 2.05, "compare"], 4),
    "an answer across the switch": ([0.3, "xy" * 2043], 6),
    "a prompt beyond the switch": ([0.3, "zw" * 2060], 3),
}


@pytest.fixture(scope="module")
def engine(phi4_folder):
    return LocalEngine(phi4_folder, dtype="float32", max_model_len=8192)


@cache
def reference(folder, tokens, clip_seconds, *, adapter):
    clips = [noise_clip(seconds, seed) for seed, seconds in enumerate(clip_seconds)]
    return native_logprobs(cached_model(folder, adapter), tokens, clips)


@cache
def cached_model(folder, adapter):
    return native_model(folder, adapter=adapter)


def seconds_of(case):
    return tuple(part for part in CASES[case][0] if isinstance(part, float))


def make_job(engine, case):
    parts, num_tokens = CASES[case]
    clips = [noise_clip(seconds, seed) for seed, seconds in enumerate(seconds_of(case))]
    indices = iter(range(len(clips)))
    turn = Turn("user", [part if isinstance(part, str) else next(indices) for part in parts])
    prompt = engine.prompts.build([turn], [len(clip) for clip in clips], 8192)
    spooled = [engine.clip(clip) for clip in clips]
    return Job(
        prompt.tokens, num_tokens, clips=spooled, windows=prompt.windows, sampling=Sampling(top_logprobs=20)
    )


def largest_error(folder, case, job, update):
    """Each token is compared with a pass that has the rotary factors of the length it was chosen at."""
    tokens = (*job.prompt, *(token.id for token in update.tokens[:-1]))
    assert len(update.tokens) == job.max_tokens
    errors = []
    for length, token in enumerate(update.tokens, len(job.prompt)):
        seen = tokens if length > SWITCH_TOKENS else tokens[:SWITCH_TOKENS]
        expected = reference(folder, seen, seconds_of(case), adapter=bool(job.clips))[length - 1]
        errors += [abs(expected[id] - logprob) for id, logprob in [(token.id, token.logprob), *token.top]]
    return torch.stack(errors).max().item()


def error_of(engine, folder, case):
    job = make_job(engine, case)
    return largest_error(folder, case, job, engine.run([job])[0])


def test_the_cases_lie_where_their_names_say(engine):
    across, beyond = (make_job(engine, case) for case in list(CASES)[-2:])
    assert len(across.prompt) < SWITCH_TOKENS < len(across.prompt) + across.max_tokens - 1
    assert len(beyond.prompt) > SWITCH_TOKENS
    assert len(make_job(engine, "a clip over 40 s").windows) == 2


@pytest.mark.parametrize("case", CASES)
def test_alone(engine, phi4_folder, case):
    assert error_of(engine, phi4_folder, case) < TOLERANCE


def test_all_in_one_batch(engine, phi4_folder):
    jobs = [make_job(engine, case) for case in CASES]
    for case, job, update in zip(CASES, jobs, engine.run(jobs), strict=True):
        assert largest_error(phi4_folder, case, job, update) < TOLERANCE, case


def without_adapter(network):
    forward = network.forward
    network.forward = lambda batch, cache: forward(replace(batch, text_only=batch.tokens >= 0), cache)


def always_adapted(network):
    forward = network.forward
    network.forward = lambda batch, cache: forward(replace(batch, text_only=None), cache)


def mirrored_bias(network):
    table = network.encoder.stack.bias_table
    table.copy_(table.flip(0))


def shifted_bias(network):
    table = network.encoder.stack.bias_table
    table.copy_(table.roll(1, 0))


def swapped_rotary(network):
    network.decoder.rotary.frequencies = network.decoder.rotary.frequencies.flip(0)


def unscaled_rotary(network):
    network.decoder.rotary.magnitude = 1.0


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        (without_adapter, "a short clip"),
        (always_adapted, "text only"),
        (mirrored_bias, "a short clip"),
        (shifted_bias, "a short clip"),
        (swapped_rotary, "text only"),
        (swapped_rotary, "a prompt beyond the switch"),
        (unscaled_rotary, "text only"),
    ],
)
def test_the_weights_expose_a_fault(phi4_folder, fault, case):
    engine = LocalEngine(phi4_folder, dtype="float32", max_model_len=8192)
    with torch.inference_mode():
        fault(engine.runner.network)
    assert error_of(engine, phi4_folder, case) > 10 * TOLERANCE


def test_other_sizes_in_one_file_with_a_head_of_its_own(tmp_path):
    audio = {"time_reduction": 4, "kernel_size": 5, "attention_heads": 4, "num_blocks": 1}
    lora = {"r": 3, "lora_alpha": 9}
    write_checkpoint(
        tmp_path,
        sharded=False,
        tie_word_embeddings=False,
        num_key_value_heads=1,
        speech_lora=lora,
        audio=audio,
    )
    engine = LocalEngine(tmp_path, dtype="float32", max_model_len=8192)
    assert max(error_of(engine, tmp_path, case) for case in ("text only", "two clips")) < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_narrow_types_stay_near_the_reference(phi4_folder, dtype):
    engine = LocalEngine(phi4_folder, dtype=dtype, max_model_len=8192)
    cases = ["text only", "two clips"]
    jobs = [make_job(engine, case) for case in cases]
    for case, job, update in zip(cases, jobs, engine.run(jobs), strict=True):
        assert largest_error(phi4_folder, case, job, update) < (0.05 if dtype == "float16" else 0.4)


def test_an_adapter_folder_takes_the_place_of_the_checkpoints_own(phi4_folder, tmp_path):
    """The reference is a checkpoint that holds the folder's adapter, of another rank, in its shards."""
    twin = write_checkpoint(tmp_path / "twin", sharded=False, speech_lora={"r": 4, "lora_alpha": 20})
    theirs = {name: t for name, t in tiny_phi4.read_tensors(twin).items() if ".speech.weight" in name}
    save_file(tiny_phi4.read_tensors(phi4_folder) | theirs, twin / "model.safetensors")
    renamed = {f"base_model.model.{name.replace('.speech', '')}": t for name, t in theirs.items()}
    save_file(renamed, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 10, "use_rslora": True}))
    engine = LocalEngine(phi4_folder, dtype="float32", max_model_len=8192, speech_adapter=str(tmp_path))
    assert max(error_of(engine, twin, case) for case in ("text only", "a short clip")) < TOLERANCE
    assert error_of(engine, phi4_folder, "a short clip") > 10 * TOLERANCE
