"""The engine's promises, on a tiny Phi-4: batching, pausing and others' failures never change an answer."""

from dataclasses import replace

import pytest
import torch

from auricle.engine.core import Engine
from auricle.engine.job import Job, Sampling
from auricle.engine.warmup import worst_step
from auricle.errors import EngineError, InvalidRequest
from auricle.models.phi4.prompt import Turn
from tests.engine.harness import LocalEngine
from tests.tiny_phi4 import noise_clip

POISON = 287  # No prompt has it unless a test puts it there.


@pytest.fixture(scope="module")
def engine(phi4_folder):
    return LocalEngine(phi4_folder, dtype="float32")


def job_for(engine, seconds, max_tokens=6, **sampling):
    clips = [engine.clip(noise_clip(seconds))] if seconds else []
    turn = Turn("user", [*range(len(clips)), "hello"])
    prompt = engine.prompts.build([turn], [clip.num_samples for clip in clips], 4000)
    sampling = Sampling(banned=(POISON,), **sampling)
    return Job(prompt.tokens, max_tokens, clips=clips, windows=prompt.windows, sampling=sampling)


def assert_same(updates, expected):
    for update, other in zip(updates, expected, strict=True):
        assert [token.id for token in update.tokens] == [token.id for token in other.tokens]
        logprobs = [token.logprob for token in other.tokens]
        assert [token.logprob for token in update.tokens] == pytest.approx(logprobs, abs=1e-4)


def test_more_jobs_than_a_step_holds_equal_the_same_jobs_alone(engine):
    lengths_s = [0, 0.01, 2, 41, 5] * 4
    jobs = [job_for(engine, s, temperature=seed % 2, seed=seed) for seed, s in enumerate(lengths_s)]
    assert len(jobs) > engine.plan.step.sequences
    assert_same(engine.run(jobs), [engine.run([job])[0] for job in jobs])


def test_a_paused_job_is_recomputed_and_ends_as_if_it_had_not_been(engine, phi4_folder):
    small = LocalEngine(phi4_folder, dtype="float32", plan_changes={"num_pages": 18, "context_tokens": 1152})

    def jobs(engine):
        return [job_for(engine, 2, max_tokens=580, temperature=1.0, seed=seed) for seed in range(2)]

    assert_same(small.run(jobs(small)), engine.run(jobs(engine)))
    assert (small.scheduler.preemptions, engine.scheduler.preemptions) == (1, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (RuntimeError("secret"), "failed on this request"),
        (torch.OutOfMemoryError(), "out of memory"),
        (None, "not finite"),
    ],
)
def test_a_fault_costs_only_the_job_that_has_it(engine, monkeypatch, fault, message):
    jobs = [job_for(engine, seconds) for seconds in (1, 0, 3)]
    expected = engine.run(jobs)
    forward = engine.runner.network.forward

    def faulty(batch, cache):
        hidden, poisoned = forward(batch, cache), batch.tokens == POISON
        if fault and poisoned.any():
            raise fault
        return hidden.masked_fill(poisoned[:, None], torch.nan)

    monkeypatch.setattr(engine.runner, "network", _With(engine.runner.network, forward=faulty))
    first, error, *others = engine.run([jobs[0], Job([1, POISON], 4), *jobs[1:]], raising=False)
    assert isinstance(error, EngineError)
    assert message in str(error) and "secret" not in str(error)
    assert_same([first, *others], expected)


class _With:
    def __init__(self, network, forward):
        self.encode, self.logits, self.forward = network.encode, network.logits, forward


def test_jobs_that_could_harm_the_engine_are_refused(engine):
    good = job_for(engine, 1)
    bad = [
        Job([], 1),
        Job([-1], 1),
        Job([288], 1),
        Job([1] * engine.plan.context_tokens, 1),
        replace(good, sampling=Sampling(logit_bias={288: 1.0})),
        replace(good, prompt=good.prompt[:5]),
        replace(good, windows=[replace(good.windows[0], computed_rows=501)]),
    ]
    assert [type(result) for result in engine.run(bad, raising=False)] == [InvalidRequest] * len(bad)


def test_a_cancelled_job_is_heard_of_no_more_and_frees_its_pages(engine):
    reports = []
    core = Engine(engine.runner, reports.append)
    core.add(0, replace(job_for(engine, 1, max_tokens=100), stream=True))
    core.run(core.scheduler.schedule())
    core.add(1, job_for(engine, 1))
    for job_id in (0, 1, 0, 7):
        core.cancel(job_id)
    assert core.idle and core.scheduler.schedule() == []
    assert [(report.job_id, len(report.outcome.tokens)) for report in reports] == [(0, 1)]
    assert core.scheduler.pool.num_free == engine.plan.num_pages


def test_the_warm_up_step_fills_every_budget(engine):
    chunks, step = [chunk for chunk, _ in worst_step(engine.runner)], engine.plan.step
    assert sum(chunk.samples_next for chunk in chunks) == step.sequences
    assert sum(chunk.stop - chunk.start for chunk in chunks) == step.tokens
    assert sum(window.computed_rows for chunk in chunks for window in chunk.windows) == step.encoder_rows
