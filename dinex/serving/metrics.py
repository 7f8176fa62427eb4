"""Count and time requests, for Prometheus."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dinex.serving.model_client import ModelClient

_LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
# nginx's status for a client that disconnected before the response.
CLIENT_CLOSED_STATUS = 499


class Metrics:
    """The Prometheus collectors of one server. `models` supply the queue lengths."""

    def __init__(self, models: Mapping[str, ModelClient]) -> None:
        self.registry = registry = CollectorRegistry()
        self.request_counter = Counter(
            "dinex_requests", "Requests", ["path", "status"], registry=registry
        )
        self.latency_histogram = Histogram(
            "dinex_request_seconds",
            "Request latency",
            ["path"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.row_counter = Counter("dinex_rows", "Rows predicted", ["model"], registry=registry)
        queued_rows = Gauge(
            "dinex_queued_rows", "Rows queued or running", ["model"], registry=registry
        )
        for name in models:
            queued_rows.labels(name).set_function(lambda name=name: models[name].queued_rows)  # type: ignore[misc]


@dataclass
class MetricsMiddleware:
    """Records each request's status and latency. A path not in `paths` is labelled `other`."""

    app: ASGIApp
    metrics: Metrics
    paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # A label for every requested path would have unbounded cardinality.
        path = scope["path"] if scope["path"] in self.paths else "other"
        start_time, status = time.perf_counter(), CLIENT_CLOSED_STATUS

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, record_status)
        finally:
            self.metrics.request_counter.labels(path, status).inc()
            self.metrics.latency_histogram.labels(path).observe(time.perf_counter() - start_time)
