"""Jobs that need no tokenizer."""

from auricle.audio import SAMPLE_RATE
from auricle.audio.spool import BLOCK_SAMPLES, Clip
from auricle.engine.core import Engine
from auricle.engine.job import Job


def unread_clip(seconds):
    num_samples = round(seconds * SAMPLE_RATE)
    return Clip([0] * (num_samples // BLOCK_SAMPLES + 1), num_samples)


def make_job(spec, clip, text_tokens, max_tokens, **fields):
    """Audio, if there is a clip, and then text."""
    text = [3 + 7 * index % 200 for index in range(text_tokens)]
    if clip is None:
        return Job(text, max_tokens, **fields)
    if spec.geometry.cross_attends:
        return Job(text, max_tokens, clips=[clip], windows=[spec.window(clip.num_samples)], **fields)
    prompt = [1] * spec.rows_for(clip.num_samples) + text
    return Job(prompt, max_tokens, clips=[clip], windows=spec.windows(clip.num_samples, 0, 0), **fields)


def run_in_turn(runner, jobs):
    """A job arrives at each step, so prefills mix with decodes. Gives each job's update."""
    reports, waiting = [], list(enumerate(jobs))
    engine = Engine(runner, reports.append)
    while waiting or not engine.idle:
        if waiting:
            engine.add(*waiting.pop(0))
        engine.run(engine.scheduler.schedule())
    updates = [report.outcome for report in sorted(reports, key=lambda report: report.job_id)]
    assert [getattr(update, "finish", update) for update in updates] == ["length"] * len(jobs)
    return updates
