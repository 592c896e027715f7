import random

import pytest

from auricle.engine.pages import PagePool
from auricle.engine.plan import StepBudget
from auricle.engine.scheduler import MAX_OVERTAKES, Entry, Scheduler
from auricle.models.spec import Window
from auricle.ops.layout import pages_for

BUDGET = StepBudget(sequences=6, tokens=6 + 500, encoder_rows=500, sampled_rows=4)


def chat(job_id, rows, output=10):
    """A prompt of 2 tokens, `rows` of audio in windows of 500, and 3 more tokens."""
    windows = [Window(0, 0, min(500, rows - at), min(rows, 500), 2 + at) for at in range(0, rows, 500)]
    return Entry(job_id, rows + 5, rows + 5 + output, windows, 0)


def run_step(scheduler):
    """Does what the engine does with a step, and gives the chunks and the jobs that ended."""
    chunks, ended = scheduler.schedule(), []
    for chunk in chunks:
        entry, sampled = chunk.entry, chunk.samples_next
        entry.num_cached = chunk.stop
        entry.num_tokens += sampled
        if entry.num_tokens == entry.max_tokens:
            scheduler.remove(entry)
            ended.append(entry.id)
    return chunks, ended


def random_job(rng, job_id, cross_attends):
    if cross_attends:
        rows, prompt = rng.randint(1, 500), rng.randint(1, 200)
        return Entry(job_id, prompt, prompt + rng.randint(1, 100), [Window(0, 0, rows, rows, 0)], rows)
    return chat(job_id, rng.choice([0, 1, 63, 499, 500, 501, 1200]), rng.choice([1, 5, 70, 700]))


def check_step(scheduler, chunks, filled):
    held = [page for entry in scheduler.running for page in entry.pages + entry.cross_pages]
    assert len(held) == len(set(held)) == scheduler.pool.num_pages - scheduler.pool.num_free
    assert not any(entry.pages or entry.cross_pages for entry in scheduler.waiting)
    assert len(scheduler.running) <= BUDGET.sequences
    assert sum(chunk.stop - chunk.start for chunk in chunks) <= BUDGET.tokens
    assert sum(window.computed_rows for chunk in chunks for window in chunk.windows) <= BUDGET.encoder_rows
    for chunk in chunks:
        entry = chunk.entry
        assert not entry.pages or len(entry.pages) >= pages_for(chunk.stop)
        if entry.cross_rows:
            assert chunk.stop == entry.num_tokens - 1, "its prompt is read whole"
            # Cross pages are filled once each time that they are granted.
            assert not entry.pages or bool(chunk.windows) == (filled.get(entry) is not entry.cross_pages)
            filled[entry] = entry.cross_pages
        else:
            assert chunk.windows == [w for w in entry.windows if chunk.start <= w.position < chunk.stop]
            assert all(w.position + w.rows <= chunk.stop for w in chunk.windows)


@pytest.mark.parametrize("seed", range(24))
def test_any_order_of_events_keeps_pages_and_budgets_and_ends_each_job_once(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(BUDGET, num_pages=rng.choice([30, 40, 90]))
    arrivals = [random_job(rng, job_id, cross_attends=seed % 3 == 0) for job_id in range(30)]
    endings, filled = [], {}
    while arrivals or scheduler.running or scheduler.waiting:
        while arrivals and rng.random() < 0.3:
            scheduler.add(arrivals.pop(0))
        live = scheduler.running + scheduler.waiting
        chunks, ended = run_step(scheduler)
        assert bool(chunks) == bool(live), "a step with jobs must make progress"
        check_step(scheduler, chunks, filled)
        endings += ended
        if (live := scheduler.running + scheduler.waiting) and rng.random() < 0.01:  # Cancelled, or failed.
            scheduler.remove(victim := rng.choice(live))
            endings.append(victim.id)
        if scheduler.running and rng.random() < 0.01:  # The rotary switch, or a preface.
            rng.choice(scheduler.running).num_cached = 0
    assert sorted(endings) == list(range(30))
    assert scheduler.pool.num_free == scheduler.pool.num_pages


def test_an_hour_of_audio_does_not_stall_a_short_clip():
    scheduler = Scheduler(BUDGET, num_pages=1000)
    scheduler.add(hour := chat(0, rows=45_000))
    run_step(scheduler)
    scheduler.add(chat(1, rows=60, output=5))
    ended = [job for _ in range(7) for job in run_step(scheduler)[1]]
    assert ended == [1]
    assert 0 < hour.num_cached < 5000


def test_a_long_prompt_takes_a_whole_step_only_while_nobody_decodes():
    scheduler = Scheduler(StepBudget(6, 4100, 4000, 4), num_pages=400)
    scheduler.add(chat(0, 1, output=2))
    scheduler.add(chat(1, 20_000))
    windows = [len(run_step(scheduler)[0][-1].windows) for _ in range(3)]
    assert windows == [7, 2, 8]


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    scheduler = Scheduler(BUDGET, num_pages=20)
    scheduler.add(chat(0, rows=0, output=4))
    run_step(scheduler)
    scheduler.add(chat(1, rows=1265, output=5))  # Needs the whole pool.
    ended = []
    for job_id in range(2, 2 * MAX_OVERTAKES):
        scheduler.add(chat(job_id, rows=0, output=4))
        ended += run_step(scheduler)[1]
    assert 10 < ended.index(1) <= MAX_OVERTAKES + 1


def test_open_ended_chats_share_the_pool_and_the_youngest_is_paused():
    scheduler = Scheduler(BUDGET, num_pages=24)
    for job_id in range(2):
        scheduler.add(chat(job_id, rows=0, output=1500))
    run_step(scheduler)
    assert len(scheduler.running) == 2
    ended = []
    while scheduler.running or scheduler.waiting:
        ended += run_step(scheduler)[1]
    assert ended == [0, 1]
    assert scheduler.preemptions == 1


def test_the_pool_prefers_the_lowest_consecutive_pages():
    pool = PagePool(8)
    first, _, third = pool.take(2), pool.take(2), pool.take(3)
    pool.give_back(first + third)
    assert pool.take(3) == [4, 5, 6]
    assert pool.take(3) == [0, 1, 7]
    with pytest.raises(ValueError, match="0 free"):
        pool.take(1)
