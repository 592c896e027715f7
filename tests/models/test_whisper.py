"""Whisper on the real engine against transformers: a tiny random checkpoint, and real speech."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from auricle.engine.job import Job, Opening, Sampling
from auricle.models.checkpoint import Checkpoint
from auricle.models.whisper.features import LogMel
from auricle.models.whisper.spec import ROW_S
from tests.engine.harness import LocalEngine
from tests.recordings import read
from tests.shared import SAMPLE, manifest, needs_shared

TINY = "openai/whisper-tiny"
samples_of = cache(read)


def recordings():
    """The first short one in each language."""
    short = [entry for entry in reversed(manifest()) if entry["seconds"] < 9]
    return {entry["language"]: samples_of(entry["audio"]) for entry in short}


def job_for(engine, samples, max_tokens=100, *, full=False, align=False, looks_ahead=False, context=()):
    prompts = engine.prompts
    then = prompts.task("transcribe")
    choices = tuple(prompts.languages.values()) or (then.pop(0),)
    return Job(
        [prompts.start],
        max_tokens,
        frozenset({prompts.end}),
        [engine.clip(samples)],
        [engine.spec.window(len(samples), full=full)],
        Sampling(banned=prompts.banned, banned_first=prompts.banned_first, looks_ahead=looks_ahead),
        Opening(choices, tuple(then), prompts.no_speech, prompts.preface(context)),
        align=align,
    )


def features(samples, mel_bins):
    return WhisperFeatureExtractor(mel_bins)(
        samples, sampling_rate=16_000, return_tensors="pt"
    ).input_features


def ranks_in(reference, engine, clips, max_tokens, **options):
    """One uncached pass over our tokens checks their log-probabilities, and gives each one's place."""
    ranks = set()
    jobs = [job_for(engine, samples, max_tokens, **options) for samples in clips]
    for samples, job, update in zip(clips, jobs, engine.run(jobs), strict=True):
        prompt = [*job.opening.preface, *job.prompt, update.opened.choice, *job.opening.then]
        ids = [token.id for token in update.tokens]
        with torch.inference_mode():
            mel = features(samples, engine.spec.mel_bins)
            logits = reference(mel, decoder_input_ids=torch.tensor([prompt + ids[:-1]])).logits[0]
            bare = reference(mel, decoder_input_ids=torch.tensor([job.prompt])).logits[0, 0]
        assert update.opened.choice == job.opening.choices[bare[list(job.opening.choices)].argmax()]
        logprobs = logits[len(prompt) - 1 :].log_softmax(1)
        expected = logprobs[range(len(ids)), ids].tolist()
        assert [token.logprob for token in update.tokens] == pytest.approx(expected, abs=1e-3)
        logprobs[:, list(job.sampling.banned)] = logprobs[0, list(job.sampling.banned_first)] = -torch.inf
        ranks.update((logprobs >= logprobs[range(len(ids)), ids][:, None]).sum(1).tolist())
    return ranks


@pytest.fixture(scope="module")
def int8():
    return LocalEngine(TINY)


@pytest.mark.parametrize("mel_bins", [80, 128])
@pytest.mark.parametrize("num_samples", [0, 1, 16_001, 479_700, 480_000])
def test_features_are_those_of_transformers(mel_bins, num_samples):
    samples = np.resize(samples_of(SAMPLE)[20_000:], num_samples)
    found = LogMel(mel_bins, "cpu")(torch.from_numpy(samples), 3000)
    torch.testing.assert_close(found.T[None], features(samples, mel_bins), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_random_checkpoint_matches_transformers(tmp_path, is_tied):
    torch.manual_seed(0)
    sizes = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 40}
    sizes |= {"decoder_layers": 3, "decoder_attention_heads": 2, "decoder_ffn_dim": 48}
    config = WhisperConfig(d_model=32, num_mel_bins=128, tie_word_embeddings=is_tied, **sizes)
    reference = WhisperForConditionalGeneration(config).eval()
    for parameter in reference.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    reference.save_pretrained(tmp_path)
    shutil.copy(Checkpoint.open(TINY).path("tokenizer.json"), tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert json.loads((tmp_path / "config.json").read_text()).get("tie_word_embeddings", True) == is_tied
    speech = samples_of(SAMPLE)
    engine, clips = LocalEngine(tmp_path, dtype="float32"), [speech, speech[:9000]]
    assert ranks_in(reference, engine, clips, 6) == {1}
    assert ranks_in(reference, engine, clips, 6, context=range(300, 400)) == {1}
    assert {1, 2} <= ranks_in(reference, engine, clips, 20, looks_ahead=True) <= {1, 2, 3, 4}


@needs_shared
def test_float32_matches_transformers_on_real_speech():
    reference = WhisperForConditionalGeneration.from_pretrained(TINY)
    assert ranks_in(reference, LocalEngine(TINY, dtype="float32"), list(recordings().values()), 100) == {1}


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_int8_gives_the_same_bits_in_a_batch_as_alone(int8, looks_ahead):
    speech = samples_of(SAMPLE)
    clips = [speech, speech[:40_000] * 0.01, speech[40_000:], speech[:41_000]]
    jobs = [job_for(int8, samples, align=True, looks_ahead=looks_ahead) for samples in clips]
    assert int8.run(jobs) == [int8.run([job])[0] for job in jobs]


def test_prefaces_that_overfill_a_step_give_the_same_bits_and_cost_no_encoding(int8, monkeypatch):
    speech = samples_of(SAMPLE)
    lengths = [140, 20, 141, 142, 20, 143, 0, 144]
    jobs = [job_for(int8, speech[:16_000], 8, align=True, context=range(300, 300 + n)) for n in lengths]
    alone = [int8.run([job])[0] for job in jobs]
    encode, encoded = int8.runner.network.encode, []
    monkeypatch.setattr(int8.runner.network, "encode", lambda due, x: encoded.extend(due) or encode(due, x))
    assert int8.run(jobs) == alone
    assert len(encoded) == len(jobs)


def test_a_short_window_gives_the_full_windows_rows(int8):
    samples = torch.from_numpy(samples_of(SAMPLE))
    short, full = (int8.spec.window(len(samples), full=full) for full in (False, True))
    assert short.rows < full.rows / 3
    with torch.inference_mode():
        rows = int8.runner.network.encode([short, full], [samples, samples])
    audible = len(samples) // 320
    assert torch.cosine_similarity(rows[:audible], rows[short.rows :][:audible]).median() > 0.98


@needs_shared
def test_a_short_window_keeps_the_language_and_the_ending(int8):
    for language, samples in recordings().items():
        short, full = int8.run([job_for(int8, samples, full=full) for full in (False, True)])
        assert short.opened.choice == full.opened.choice == int8.prompts.languages[language]
        assert short.opened.probability == pytest.approx(full.opened.probability, abs=0.15)
        assert len(short.tokens) == pytest.approx(len(full.tokens), rel=0.15)


@pytest.mark.parametrize("names_heads", [True, False])
def test_token_times_follow_the_speech_and_not_the_silence(int8, monkeypatch, names_heads):
    if not names_heads:
        upper_half = tuple((layer, head) for layer in (2, 3) for head in range(6))
        monkeypatch.setattr(int8.runner.network, "alignment_heads", upper_half)
    speech = samples_of(SAMPLE)
    loud_s = np.flatnonzero(np.abs(speech) > 0.05 * np.abs(speech).max())[[0, -1]] / 16_000
    (update,) = int8.run([job_for(int8, np.pad(speech, (32_000, 48_000)), align=True)])
    times_s = np.array(update.token_rows) * ROW_S - 2
    assert len(times_s) == len(update.tokens)
    assert (np.diff(times_s) >= 0).all()
    assert np.diff(times_s).max() < 1
    assert times_s[0] == pytest.approx(loud_s[0], abs=0.3 if names_heads else 0.6)
    assert times_s[-1] == pytest.approx(loud_s[1], abs=0.7)
