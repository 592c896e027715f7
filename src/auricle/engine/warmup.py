"""Runs the worst step that the plan allows before any request can, and holds the plan against it."""

import torch

from auricle.audio.spool import BLOCK_SAMPLES, Clip
from auricle.engine.device import peak_bytes
from auricle.engine.job import Job, Sampling
from auricle.engine.progress import Progress
from auricle.engine.runner import Runner, Work
from auricle.engine.scheduler import Chunk, Entry
from auricle.errors import SetupError
from auricle.models.spec import Window
from auricle.ops.layout import pages_for
from auricle.sizes import format_bytes

COSTLIEST_SAMPLING = Sampling(
    temperature=1.0, top_p=0.9, seed=0, repetition_penalty=1.1, logit_bias={0: 1.0}, top_logprobs=20
)


def warm_up(runner: Runner) -> int:
    """Gives the peak that it measured."""
    plan = runner.plan
    work = worst_step(runner)
    try:
        runner.run(work)
        if plan.precision.is_cuda:  # A step that only decodes has kernels of its own to compile.
            runner.run([_whole_job(runner, 1, with_window=False)])
        if runner.geometry.cross_attends:
            chunk, progress = _whole_job(runner, plan.context_tokens, with_window=True)
            progress.output_start = 1
            runner.align(chunk.entry, progress)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"The worst step does not fit the plan: {error}") from error
    measured_bytes = peak_bytes(plan)
    if not plan.precision.is_cuda:
        touched_pages = max(len(chunk.entry.pages + chunk.entry.cross_pages) for chunk, _ in work)
        untouched_bytes = (plan.num_pages - touched_pages) * plan.page_bytes
        if (excess_bytes := measured_bytes + untouched_bytes + plan.host_bytes - plan.limit_bytes) > 0:
            raise SetupError(
                f"The worst step took {format_bytes(excess_bytes)} more than the budget leaves for it; "
                "raise --max-memory, or lower --max-model-len or --max-num-seqs."
            )
    runner.memory.release()
    return measured_bytes


def worst_step(runner: Runner) -> Work:
    """Every sequence, token and encoder row of the step's budget, with every sequence sampled."""
    step, geometry = runner.plan.step, runner.geometry
    num_windows = min(step.encoder_rows // geometry.window_rows, step.sequences)
    work = []
    tokens_left = step.tokens
    for index in range(step.sequences):
        others = step.sequences - index - 1
        fair_share = (tokens_left - others) // max(num_windows - index, 1)
        length = min(fair_share, runner.plan.context_tokens)
        work.append(_whole_job(runner, length, with_window=index < num_windows))
        tokens_left -= length
    return work


def _whole_job(runner: Runner, length: int, *, with_window: bool) -> tuple[Chunk, Progress]:
    """All such jobs share the first pages and the spool's first block: their results are not looked at."""
    geometry = runner.geometry
    cross_rows = geometry.window_rows if geometry.cross_attends else 0
    rows = cross_rows or min(geometry.window_rows, length)
    num_samples = geometry.window_samples * rows // geometry.window_rows
    windows = [Window(0, num_samples, rows, geometry.window_rows, 0)] if with_window or cross_rows else []
    clip = Clip([0] * (num_samples // BLOCK_SAMPLES + 1), num_samples)
    job = Job([0] * length, 1, clips=[clip], windows=windows, sampling=COSTLIEST_SAMPLING)
    pages = list(range(pages_for(cross_rows) + pages_for(length)))
    entry = Entry(0, length, length, windows, cross_rows)
    entry.cross_pages, entry.pages = pages[: pages_for(cross_rows)], pages[pages_for(cross_rows) :]
    return Chunk(entry, 0, length, windows if with_window else ()), Progress(job, length + 1)
