"""/metrics, for Prometheus. Every label's value comes from the code or the plan, never from a request."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import psutil
from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Scope

from auricle.api.service import Service

router = APIRouter()

BUCKETS_S = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
    1200,
    3600,
)


class Metrics(Collector):
    """Also the engine's observer."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._service: Service | None = None
        self._requests = self._add(
            Counter, "http_requests", "Requests that have ended.", labelnames=["route", "status"]
        )
        self._succeeded = self._add(
            Counter, "request_success", "Chats and transcriptions that were answered."
        )
        self._refused = self._add(Counter, "admission_rejections", "Requests refused for lack of room (429).")
        self._in_progress = self._add(Gauge, "http_requests_in_progress", "Chats and transcriptions in hand.")
        self._sockets = self._add(Gauge, "websocket_connections_active", "Open WebSockets.")
        self._prompt_tokens = self._add(Counter, "prompt_tokens", "Tokens of prompts.")
        self._generated_tokens = self._add(Counter, "generation_tokens", "Tokens generated.")
        self._latency = self._timing(
            "e2e_request_latency_seconds", "From a request's head to its answer's end."
        )
        self._first_token = self._timing(
            "time_to_first_token_seconds", "From a job's arrival to its first token."
        )
        self._next_token = self._timing("inter_token_latency_seconds", "From one token of a job to its next.")

    def watch(self, service: Service) -> None:
        self._service, service.engine.observer = service, self
        self.registry.register(self)

    def in_progress(self, scope: Scope) -> AbstractContextManager[object]:
        if scope["type"] == "websocket":
            return self._sockets.track_inprogress()
        return self._in_progress.track_inprogress() if scope["method"] == "POST" else nullcontext()

    def count(self, scope: Scope, status: int, elapsed_s: float) -> None:
        self._requests.labels(getattr(scope.get("route"), "path", "other"), status).inc()
        if status == 429:
            self._refused.inc()
        elif status == 200 and scope.get("method") == "POST":
            self._succeeded.inc()
            self._latency.observe(elapsed_s)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def next_token(self, seconds: float) -> None:
        self._next_token.observe(seconds)

    def tokens(self, prompt: int, generated: int) -> None:
        self._prompt_tokens.inc(prompt)
        self._generated_tokens.inc(generated)

    def collect(self) -> Iterator[Metric]:
        if self._service:
            yield from _engine_metrics(self._service)
            yield from _memory_metrics(self._service)

    def _add(self, kind: Any, name: str, description: str, **options: object) -> Any:
        return kind(f"auricle:{name}", description, registry=self.registry, **options)

    def _timing(self, name: str, description: str) -> Histogram:
        return self._add(Histogram, name, description, buckets=BUCKETS_S)


def _engine_metrics(service: Service) -> Iterator[Metric]:
    engine, stats = service.engine, service.engine.stats
    for name, description, value in (
        ("num_requests_running", "Jobs in the engine's batch.", stats.running),
        ("num_requests_waiting", "Jobs that wait for a place in it.", stats.waiting),
        (
            "kv_cache_usage_perc",
            "The share of the page pool in use, 0 to 1.",
            stats.used_pages / service.plan.num_pages,
        ),
    ):
        yield GaugeMetricFamily(f"auricle:{name}", description, value)
    for name, description, value in (
        ("num_preemptions", "Jobs paused for lack of pages.", stats.preemptions),
        ("engine_restarts", "Times that the engine was started again.", engine.restarts),
        ("audio_seconds", "Audio taken in.", service.audio_s),
    ):
        yield CounterMetricFamily(f"auricle:{name}", description, value)


def _memory_metrics(service: Service) -> Iterator[Metric]:
    """On a CPU, `device` is the engine's process and `host` all the others. `queue` is a part of `host`."""
    plan = service.plan
    resident = _resident_bytes()
    device_bytes = (
        service.engine.stats.device_bytes if plan.hardware.is_cuda else resident.pop(service.engine.pid, 0)
    )
    planned = GaugeMetricFamily("auricle:planned_bytes", "What the plan allows.", labels=["place"])
    used = GaugeMetricFamily("auricle:used_bytes", "What is in use now.", labels=["place"])
    for place, planned_bytes, used_bytes in (
        ("device", plan.device_bytes, device_bytes),
        ("host", plan.host_bytes, sum(resident.values())),
        ("queue", service.memory.total_bytes, service.memory.used_bytes),
        ("spool", service.disk.total_bytes, service.disk.used_bytes),
    ):
        planned.add_metric([place], planned_bytes)
        used.add_metric([place], used_bytes)
    parts = GaugeMetricFamily("auricle:planned_part_bytes", "The plan by purpose.", labels=["place", "part"])
    for place, sizes in (("device", plan.device_parts), ("host", plan.host_parts)):
        for part, num_bytes in sizes.items():
            parts.add_metric([place, part], num_bytes)
    yield from (planned, used, parts)


def _resident_bytes() -> dict[int | None, int]:
    front = psutil.Process()
    by_pid: dict[int | None, int] = {}
    for process in (front, *front.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            by_pid[process.pid] = process.memory_info().rss
    return by_pid


@router.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    # Not async, and so on a thread: finding our processes reads the whole process table.
    text = generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")
