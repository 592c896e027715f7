"""What the supervisor and the engine's process say to each other, beyond jobs, plans and hardware."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from auricle.engine.job import Job, Update
from auricle.engine.plan import Plan
from auricle.errors import AuricleError
from auricle.models.spec import Spec

HEARTBEAT_S = 1.0


@dataclass(frozen=True)
class Load:
    spec: Spec
    plan: Plan
    weight_files: Sequence[Path] | None
    """None asks for dummy weights."""
    warm_up: bool


@dataclass(frozen=True)
class Ready:
    warm_up_peak_bytes: int | None


@dataclass(frozen=True)
class Submit:
    job_id: int
    job: Job


@dataclass(frozen=True)
class Cancel:
    job_id: int


@dataclass(frozen=True)
class Started:
    """Sent before these jobs' first step, so that if the engine dies in it they are among the suspects."""

    job_ids: Sequence[int]


@dataclass(frozen=True)
class Report:
    job_id: int
    outcome: Update | AuricleError
    first_token_at: float | None = None
    """By `time.monotonic`, which all processes share."""


@dataclass(frozen=True)
class Stats:
    """Also the heartbeat."""

    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0
    device_bytes: int = 0
