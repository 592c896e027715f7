"""Keeps an engine running in a child process, and every job answered whatever becomes of that process."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from auricle.engine.job import Job, Token, Update
from auricle.engine.messages import HEARTBEAT_S, Cancel, Load, Ready, Report, Started, Stats, Submit
from auricle.engine.process import EngineProcess
from auricle.errors import AuricleError, EngineError, SetupError
from auricle.hardware import Hardware

logger = logging.getLogger(__name__)

SILENT_BEATS = 10
# A job is given up after the engine has died this often while running it, or while merely holding it.
MAX_DEATHS_RUNNING = 2
MAX_DEATHS_WAITING = 6
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.25, 30.0
# An engine that lived this long resets the back-off.
STEADY_S = 10.0
# A restart may take this long, or ten times the first start, before it counts as stuck.
MIN_RESTART_TIMEOUT_S = 120.0


class Observer(Protocol):
    def first_token(self, seconds: float) -> None: ...
    def next_token(self, seconds: float) -> None: ...
    def tokens(self, prompt: int, generated: int) -> None: ...


@dataclass
class _Ticket:
    job: Job
    outcomes: asyncio.Queue[Update | AuricleError] = field(default_factory=asyncio.Queue)
    submitted_at: float = field(default_factory=time.monotonic)
    num_reported: int = 0
    started: bool = False
    deaths_running: int = 0
    deaths: int = 0


class Supervisor:
    """Call `spawn`, then `load`. Jobs that arrive during a restart wait for the new engine."""

    def __init__(self, device: str, spool_fd: int) -> None:
        self.healthy = False
        self.stats = Stats()
        self.restarts = 0
        self.observer: Observer | None = None
        self._device, self._spool_fd = device, spool_fd
        self._tickets: dict[int, _Ticket] = {}
        self._job_ids = itertools.count()
        self._silent_beats = 0
        self._closed = False
        self._task: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int:
        return self._process.pid

    async def spawn(self) -> None:
        self._process = await EngineProcess.start(self._device, self._spool_fd)

    async def hardware(self) -> Hardware:
        """Once after `spawn`. It arrives when the child has imported PyTorch."""
        return await self._process.receive_during_setup()

    async def load(self, load: Load) -> Ready:
        began = time.monotonic()
        self._process.send(load)
        ready = await self._process.receive_during_setup()
        timeout_s = max(MIN_RESTART_TIMEOUT_S, 10 * (time.monotonic() - began))
        self.healthy = True
        self._task = asyncio.create_task(self._supervise(load, timeout_s))
        return ready

    async def close(self) -> None:
        self._closed, self.healthy = True, False
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        for job_id in list(self._tickets):
            self._fail(job_id, "The engine was shut down.")
        await self._process.end()

    async def run(self, job: Job) -> AsyncGenerator[Update, None]:
        """Closing the generator cancels the job."""
        if self._closed:
            raise EngineError("The engine was shut down.")
        job_id = next(self._job_ids)
        ticket = self._tickets[job_id] = _Ticket(job)
        try:
            if self.healthy:
                self._process.send(Submit(job_id, job))
            while True:
                outcome = await ticket.outcomes.get()
                if isinstance(outcome, AuricleError):
                    raise outcome
                yield outcome
                if outcome.finish:
                    return
        finally:
            if self._tickets.pop(job_id, None) and self.healthy:
                self._process.send(Cancel(job_id))

    async def complete(self, job: Job) -> Update:
        """The job's last update, with all of its tokens."""
        tokens: list[Token] = []
        async with aclosing(self.run(job)) as updates:
            async for update in updates:
                tokens += update.tokens
        return replace(update, tokens=tokens)

    async def _supervise(self, load: Load, restart_timeout_s: float) -> None:
        backoff_s = FIRST_BACKOFF_S
        while True:
            began = time.monotonic()
            await self._listen()
            self.healthy, self.stats = False, Stats(preemptions=self.stats.preemptions)
            self.restarts += 1
            logger.error("The engine ended with status %d; restarting it.", await self._process.end())
            self._judge_jobs()
            if time.monotonic() - began > STEADY_S:
                backoff_s = FIRST_BACKOFF_S
            while not self.healthy:
                await asyncio.sleep(backoff_s)
                backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
                await self._restart(load, restart_timeout_s)

    async def _restart(self, load: Load, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self.spawn()
                await self.hardware()
                self._process.send(load)
                await self._process.receive_during_setup()
        except (SetupError, OSError) as error:  # A timeout is an OSError.
            logger.error("The engine could not be restarted: %r", error)
            await self._process.end()
            self._judge_jobs()
            return
        self.healthy = True
        for job_id, ticket in self._tickets.items():
            self._process.send(Submit(job_id, ticket.job))
        logger.info("The engine is running again.")

    def _judge_jobs(self) -> None:
        """After a death, fails each job that cannot be run again, or that may be the cause."""
        for job_id, ticket in list(self._tickets.items()):
            ticket.deaths += 1
            ticket.deaths_running += ticket.started
            ticket.started = False
            if ticket.num_reported:
                self._fail(job_id, "The engine stopped in the middle of this answer; send the request again.")
            elif ticket.deaths_running >= MAX_DEATHS_RUNNING or ticket.deaths >= MAX_DEATHS_WAITING:
                self._fail(job_id, "The engine stopped repeatedly with this request, so it was given up.")

    def _fail(self, job_id: int, message: str) -> None:
        self._tickets.pop(job_id).outcomes.put_nowait(EngineError(message))

    async def _listen(self) -> None:
        """Returns when the process has died, or was killed for its silence."""
        self._silent_beats = 0
        watchdog = asyncio.create_task(self._watch())
        try:
            with suppress(EOFError):
                while True:
                    self._handle(await self._process.receive())
        finally:
            watchdog.cancel()

    async def _watch(self) -> None:
        # Beats are counted rather than timed, so a pause of this process is not blamed on the engine.
        while self._silent_beats < SILENT_BEATS:
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_beats += 1
        logger.error("The engine has stopped stepping.")
        self._process.kill()

    def _handle(self, message: Stats | Started | Report) -> None:
        self._silent_beats = 0
        if isinstance(message, Stats):
            self.stats = message
        elif isinstance(message, Started):
            for job_id in self._tickets.keys() & message.job_ids:
                self._tickets[job_id].started = True
        elif ticket := self._tickets.get(message.job_id):
            outcome = message.outcome
            ticket.outcomes.put_nowait(outcome)
            if isinstance(outcome, Update):
                ticket.num_reported += len(outcome.tokens)
            if not isinstance(outcome, Update) or outcome.finish:
                del self._tickets[message.job_id]
                self._observe(ticket, message.first_token_at)

    def _observe(self, ticket: _Ticket, first_token_at: float | None) -> None:
        if self.observer and first_token_at:
            self.observer.tokens(len(ticket.job.prompt), ticket.num_reported)
            self.observer.first_token(first_token_at - ticket.submitted_at)
            if ticket.num_reported > 1:
                self.observer.next_token((time.monotonic() - first_token_at) / (ticket.num_reported - 1))
