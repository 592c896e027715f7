"""Whole models through the kernels and the graphs equal the same models through the references."""

from dataclasses import replace

import pytest
import torch

from auricle.bench.full_size import WHISPER_CONFIG, write_model
from auricle.engine.job import Sampling
from tests.engine.harness import LocalEngine
from tests.kernels.jobs import make_job, run_in_turn
from tests.tiny_phi4 import noise_clip, write_checkpoint

SAMPLING = Sampling(top_logprobs=5)
TINY_WHISPER = WHISPER_CONFIG | {
    "vocab_size": 288,
    "d_model": 24,
    "max_source_positions": 250,
    "max_target_positions": 128,
    **{f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")},
    **{f"{side}_ffn_dim": 40 for side in ("encoder", "decoder")},
}


def start(device, folder, graph_sizes, **options):
    plan_changes = {"graph_sizes": graph_sizes}
    options |= {"device": device, "dtype": "float32", "max_num_seqs": 4, "max_model_len": 128}
    engine = LocalEngine(folder, plan_changes=plan_changes, **options)
    engine.runner.memory.cache.fill_(torch.nan)
    return engine


def phi4_answers(device, folder, graph_sizes):
    """The second prompt is text, and the third passes the end of a page and then the rotary switch."""
    engine = start(device, folder, graph_sizes)
    shapes = [(0.9, 3, 8), (None, 5, 4), (0.3, 59, 6)]
    clips = [seconds and engine.clip(noise_clip(seconds)) for seconds, *_ in shapes]
    jobs = [make_job(engine.spec, c, *s[1:], sampling=SAMPLING) for c, s in zip(clips, shapes, strict=True)]
    return run_in_turn(engine.runner, jobs)


def whisper_answers(device, folder, graph_sizes):
    """A full window, and two short ones of which one opens with a single token."""
    engine = start(device, folder, graph_sizes, load_format="dummy")
    spec = replace(engine.spec, shortens_window=True)
    jobs = [
        make_job(spec, engine.clip(noise_clip(seconds)), *tokens, sampling=SAMPLING, align=True)
        for seconds, *tokens in [(5, 3, 6), (0.4, 63, 3), (1, 1, 2)]
    ]
    return run_in_turn(engine.runner, jobs)


@pytest.fixture(scope="module", params=["phi4", "whisper"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "phi4":
        return phi4_answers, write_checkpoint(folder, original_max_position_embeddings=66)
    return whisper_answers, write_model(folder, TINY_WHISPER)


@pytest.mark.parametrize("graph_sizes", [(), (1, 4)], ids=["eager", "graphs"])
def test_the_tuned_path_gives_the_references_answers(with_engine, model, graph_sizes):
    answers, folder = model
    found, expected = with_engine(answers, folder, graph_sizes), answers("cpu", folder, ())
    for ours, theirs in zip(found, expected, strict=True):
        assert [token.id for token in ours.tokens] == [token.id for token in theirs.tokens]
        assert ours.token_rows == theirs.token_rows
        logprobs = [[[value for _, value in token.top] for token in u.tokens] for u in (ours, theirs)]
        torch.testing.assert_close(*logprobs, atol=2e-4, rtol=0)
