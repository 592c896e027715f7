"""The engine proper. A step is: schedule, run, record."""

import logging
import math
from collections.abc import Callable
from itertools import pairwise

import torch

from auricle.engine.job import Job, Opened, Token
from auricle.engine.messages import Report
from auricle.engine.progress import Progress
from auricle.engine.runner import Runner
from auricle.engine.scheduler import Chunk, Entry, Scheduler
from auricle.errors import EngineError, InvalidRequest

logger = logging.getLogger(__name__)

# Even a job that does not stream hands its tokens over this often: the engine keeps no long answer.
MAX_UNREPORTED_TOKENS = 512


class Engine:
    """Every job that is added and not cancelled gets exactly one last report: a finish or an error."""

    def __init__(self, runner: Runner, report: Callable[[Report], None]) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.plan.step, runner.plan.num_pages)
        self._report = report
        self._jobs: dict[int, tuple[Entry, Progress]] = {}

    @property
    def idle(self) -> bool:
        return not self._jobs

    def add(self, job_id: int, job: Job) -> None:
        progress = Progress(job, self.runner.plan.context_tokens)
        if fault := self._fault_in(progress):
            self._report(Report(job_id, InvalidRequest(fault)))
            return
        cross_rows = job.windows[0].rows if self.runner.geometry.cross_attends else 0
        entry = Entry(job_id, len(job.prompt), progress.max_tokens, job.windows, cross_rows)
        self._jobs[job_id] = (entry, progress)
        self.scheduler.add(entry)

    def cancel(self, job_id: int) -> None:
        if job_id in self._jobs:
            self.scheduler.remove(self._jobs.pop(job_id)[0])

    def run(self, chunks: list[Chunk]) -> None:
        """Runs what `scheduler.schedule` gave. If that fails, each chunk is run alone to find the culprit."""
        results = self._attempt(chunks)
        if isinstance(results, list):
            self._record(chunks, results)
        elif len(chunks) == 1:
            self._fail(chunks[0].entry, results)
        else:
            for chunk in chunks:
                self.run([chunk])

    def _fault_in(self, progress: Progress) -> str | None:
        """A GPU does not survive an index out of range, and a job that cannot fit would never end."""
        job, plan, geometry = progress.job, self.runner.plan, self.runner.geometry
        if not job.prompt or progress.output_start + (job.opening is None) > progress.max_tokens:
            return f"The prompt's {progress.output_start} tokens fill a context of {plan.context_tokens}."
        ids = [*job.prompt, *job.sampling.logit_bias, *job.sampling.banned, *job.sampling.banned_first]
        if opening := job.opening:
            ids += [opening.probe, *opening.choices, *opening.then, *opening.preface]
        if min(ids) < 0 or max(ids) >= geometry.vocab_size:
            return f"A token id lies outside the vocabulary of {geometry.vocab_size}."
        if geometry.cross_attends:
            placed = [window.position for window in job.windows] == [0]
        else:
            edges = [edge for w in job.windows for edge in (w.position, w.position + w.rows)]
            placed = all(left <= right for left, right in pairwise([0, *edges, len(job.prompt)]))
        if not placed or not all(0 < w.rows <= w.computed_rows <= geometry.window_rows for w in job.windows):
            return "The audio windows do not fit the prompt."
        return None

    def _attempt(self, chunks: list[Chunk]) -> list[Token | Opened] | EngineError:
        # Returned, not raised: the traceback would keep the failed step's tensors alive through the retries.
        try:
            return self.runner.run([(chunk, self._jobs[chunk.entry.id][1]) for chunk in chunks])
        except Exception as error:
            return self._explain(error)

    def _explain(self, error: Exception) -> EngineError:
        logger.error("A step failed.", exc_info=error)
        if self.runner.plan.precision.is_cuda:
            torch.cuda.synchronize()  # Raises if the device is lost, which only a new process can mend.
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return EngineError("The engine ran out of memory on this request.")
        return EngineError("The engine failed on this request; its log has the details.")

    def _fail(self, entry: Entry, error: EngineError) -> None:
        self.cancel(entry.id)
        self._report(Report(entry.id, error))

    def _record(self, chunks: list[Chunk], results: list[Token | Opened]) -> None:
        sampled = [chunk.entry for chunk in chunks if chunk.samples_next]
        for chunk in chunks:
            chunk.entry.num_cached = chunk.stop
        for entry, result in zip(sampled, results, strict=True):
            progress = self._jobs[entry.id][1]
            if isinstance(result, Opened):
                entry.num_cached = progress.open(result)
            elif math.isfinite(result.logprob):
                entry.num_cached = progress.append(result)
            else:
                self._fail(entry, EngineError("The model's output is not finite; try a wider --dtype."))
                continue
            self._advance(entry, progress)

    def _advance(self, entry: Entry, progress: Progress) -> None:
        switch = self.runner.geometry.rope_switch_tokens
        if switch and entry.num_tokens <= switch < len(progress.tokens):
            entry.num_cached = 0
        entry.num_tokens = len(progress.tokens)
        if progress.finish:
            self._finish(entry, progress)
        elif len(progress.unreported) >= (1 if progress.job.stream else MAX_UNREPORTED_TOKENS):
            self._report(Report(entry.id, progress.take_update(), progress.first_token_at))

    def _finish(self, entry: Entry, progress: Progress) -> None:
        token_rows = []
        if progress.num_output and (
            progress.job.align or progress.num_output < progress.job.align_below_tokens
        ):
            try:
                token_rows = self.runner.align(entry, progress)
            except Exception as error:
                self._fail(entry, self._explain(error))
                return
        self.cancel(entry.id)
        self._report(Report(entry.id, progress.take_update(token_rows), progress.first_token_at))
