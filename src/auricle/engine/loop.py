"""The engine's process once PyTorch is imported: load, then step until the supervisor goes."""

import gc
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from auricle.engine import device
from auricle.engine.core import Engine
from auricle.engine.messages import HEARTBEAT_S, Cancel, Load, Ready, Started, Stats, Submit
from auricle.engine.runner import Runner
from auricle.engine.warmup import warm_up
from auricle.errors import SetupError
from auricle.models.weights import DummyWeights, StoredWeights

# A step is stuck once it has taken this long, and this many times the slowest step before it.
MIN_STUCK_S = 60.0
STUCK_FACTOR = 20
# Touching released pages again costs time, so a short lull keeps them.
RELEASE_AFTER_IDLE_S = 1.0

Send = Callable[[object], None]


def load_runner(load: Load, spool_fd: int) -> Runner:
    device.hold_to(load.plan)
    weights = DummyWeights() if load.weight_files is None else StoredWeights(load.weight_files)
    try:
        with torch.inference_mode():
            network = load.spec.build(weights, load.plan.precision)
        return Runner(network, load.spec.geometry, load.plan, spool_fd)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"The model does not fit the device: {error}") from error


class Loop:
    def __init__(self, load: Load, spool_fd: int, inbox: "queue.SimpleQueue[Any]", send: Send) -> None:
        self._inbox, self._send = inbox, send
        self._engine = Engine(load_runner(load, spool_fd), send)
        self._stuck_at = math.inf
        began = time.monotonic()
        peak_bytes = warm_up(self._engine.runner) if load.warm_up else None
        # Without a warm-up, assume the worst of a slow CPU: a billion bytes of weights take a few seconds.
        guess_s = 4e-9 * load.plan.device_parts["weights"]
        self._slowest_step_s = time.monotonic() - began if load.warm_up else guess_s
        gc.freeze()  # Collections no longer walk PyTorch's and the model's objects in the middle of a step.
        send(Ready(peak_bytes))

    def run(self) -> NoReturn:
        threading.Thread(target=self._beat, daemon=True).start()
        while True:
            if self._engine.idle:
                self._take(self._wait_for_work())
            while not self._inbox.empty():
                self._take(self._inbox.get())
            if not self._engine.idle:
                self._step()

    def _wait_for_work(self) -> Submit | Cancel:
        self._send(self._stats())
        try:
            return self._inbox.get(timeout=RELEASE_AFTER_IDLE_S)
        except queue.Empty:
            self._engine.runner.memory.release()
            return self._inbox.get()

    def _take(self, message: Submit | Cancel) -> None:
        if isinstance(message, Submit):
            self._engine.add(message.job_id, message.job)
        else:
            self._engine.cancel(message.job_id)

    def _step(self) -> None:
        began = time.monotonic()
        self._stuck_at = began + max(MIN_STUCK_S, STUCK_FACTOR * self._slowest_step_s)
        chunks = self._engine.scheduler.schedule()
        if started := [chunk.entry.id for chunk in chunks if chunk.start == 0]:
            self._send(Started(started))
            self._send(self._stats())
        self._engine.run(chunks)
        self._stuck_at = math.inf
        self._slowest_step_s = max(self._slowest_step_s, time.monotonic() - began)

    def _beat(self) -> NoReturn:
        """Falls silent while a step is stuck, and the supervisor ends a silent engine."""
        while True:
            time.sleep(HEARTBEAT_S)
            if time.monotonic() < self._stuck_at:
                self._send(self._stats())

    def _stats(self) -> Stats:
        scheduler = self._engine.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_pages=scheduler.pool.num_pages - scheduler.pool.num_free,
            preemptions=scheduler.preemptions,
            device_bytes=device.used_bytes(self._engine.runner.plan),
        )
