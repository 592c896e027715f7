"""What only a card can show."""

import copy
import json

import pytest
import torch

from auricle.bench.full_size import PHI4_CONFIG, WHISPER_CONFIG, write_model
from auricle.bench.launch import launch
from auricle.engine.job import Sampling
from auricle.sizes import GiB, MiB
from tests import recordings
from tests.engine.harness import LocalEngine
from tests.kernels.jobs import make_job, run_in_turn
from tests.servers import asking, audio_part
from tests.tiny_phi4 import TOKEN_IDS, native_logprobs, native_model, noise_clip, write_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def full_size_logprobs(device, folder, enforce_eager):
    options = {"max_num_seqs": 8, "max_model_len": 448, "enforce_eager": enforce_eager}
    engine = LocalEngine(folder, device=device, load_format="dummy", **options)
    # Forced tokens keep the two runs on one path, however rounding orders a random model's logits.
    forced = Sampling(logit_bias={7: 100.0})
    clips = [engine.clip(noise_clip(seconds)) for seconds in (0.5, 5, 10, 29, 3)]
    jobs = [make_job(engine.spec, clip, 4, 70, sampling=forced) for clip in clips]
    if not engine.spec.geometry.cross_attends:
        jobs.append(make_job(engine.spec, None, 9, 20, sampling=forced))
    return torch.tensor(
        [token.logprob for update in run_in_turn(engine.runner, jobs) for token in update.tokens]
    )


@pytest.mark.parametrize(
    "config", [PHI4_CONFIG | {"num_hidden_layers": 4}, WHISPER_CONFIG], ids=["phi4", "whisper"]
)
def test_graphs_equal_eager_steps_at_full_width(with_engine, tmp_path, config):
    folder = write_model(tmp_path, config)
    graphs, eager = (
        with_engine(full_size_logprobs, folder, enforce_eager) for enforce_eager in (False, True)
    )
    torch.testing.assert_close(graphs, eager, atol=0.05, rtol=0)


def in_bfloat16(model, device):
    """As `from_pretrained` would give it, with rotary frequencies in float32, behind float32 CPU tensors."""
    narrow = copy.deepcopy(model).to(device, torch.bfloat16)
    narrow.model.rotary_emb = copy.deepcopy(model.model.rotary_emb).to(device)
    encoder = narrow.model.embed_tokens_extend.audio_embed.encoder
    encoder.register_forward_pre_hook(lambda _, args: (args[0].to(device, torch.bfloat16), *args[1:]))
    narrow.model.embed_tokens.register_forward_pre_hook(lambda _, args: args[0].to(device))
    narrow.lm_head.register_forward_hook(lambda _, args, logits: logits.float().cpu())
    return narrow


def bfloat16_errors(device, folder, seconds):
    """Ours and transformers': the RMS error of every log-probability along one answer."""
    engine, samples = (
        LocalEngine(folder, device=device, dtype="bfloat16", max_num_seqs=1),
        noise_clip(seconds),
    )
    every_token = Sampling(temperature=2, seed=0, top_logprobs=engine.spec.geometry.vocab_size)
    job = make_job(engine.spec, engine.clip(samples), 8, 64, sampling=every_token)
    prompt = [TOKEN_IDS["endoftext11"]] * (len(job.prompt) - 8) + job.prompt[-8:]
    (update,) = engine.run([job])
    ours = torch.tensor([[value for _, value in sorted(token.top)] for token in update.tokens])
    tokens = prompt + [token.id for token in update.tokens[:-1]]
    del engine
    torch.cuda.set_per_process_memory_fraction(1.0)
    model = native_model(folder)
    exact, theirs = (
        native_logprobs(each, tokens, [samples])[-len(ours) :] for each in (model, in_bfloat16(model, device))
    )
    return [float((found - exact).square().mean().sqrt()) for found in (ours, theirs)]


@pytest.mark.parametrize("seconds", [5, 45])
def test_bfloat16_is_about_as_exact_as_transformers(with_engine, tmp_path, seconds):
    """With the real model's head sizes, so through the kernels that it uses."""
    wide = dict.fromkeys(("attention_dim", "depthwise_seperable_out_channel", "ext_pw_out_channel"), 128)
    rope = {"rope_scaling": PHI4_CONFIG["rope_scaling"]}
    sizes = {"hidden_size": 768, "intermediate_size": 1024, "num_attention_heads": 6, "num_hidden_layers": 4}
    folder = write_checkpoint(tmp_path, audio=wide | {"num_blocks": 4}, **sizes, **rope)
    ours, theirs = with_engine(bfloat16_errors, folder, seconds)
    assert ours <= 1.5 * theirs


def audio_tokens(server, seconds):
    messages = asking(audio_part(recordings.silence(seconds)), "Describe this.")
    with server.http() as http:
        body = json.dumps({"messages": messages, "max_tokens": 32, "ignore_eos": True})
        usage = http.post("/v1/chat/completions", content=body).raise_for_status().json()["usage"]
        assert http.get("/health").status_code == 200
    assert usage["completion_tokens"] == 32
    return usage["prompt_tokens_details"]["audio_tokens"]


@pytest.mark.parametrize("card_gib", [24, 12])
def test_the_advisory_at_full_size(tmp_path, card_gib):
    """The driver's own count of free memory is the judge, so nothing else may be using the card."""
    torch.cuda.empty_cache()
    budget_bytes, free_bytes = card_gib * GiB * 0.9, torch.cuda.mem_get_info()[0]
    if free_bytes < budget_bytes:
        pytest.skip(f"needs {card_gib * 0.9:.1f} GiB free on the GPU")
    budget = ("--max-memory", f"{card_gib}GiB", "--gpu-memory-utilization", 0.9)
    with launch(write_model(tmp_path, PHI4_CONFIG), "--load-format", "dummy", *budget) as server:
        assert audio_tokens(server, 5) == 63
        taken = []
        for _ in range(4):
            assert audio_tokens(server, 600) == 7500
            taken.append(free_bytes - torch.cuda.mem_get_info()[0])
        # The allocator keeps what it has used, so these are peaks.
        assert max(taken) <= budget_bytes
        assert taken[-1] - taken[0] <= 32 * MiB
        assert server.metrics()["engine_restarts_total"] == 0
