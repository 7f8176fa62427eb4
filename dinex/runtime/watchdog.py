"""Collect the status of workers, and kill one whose process is alive but makes no progress."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dinex.heartbeat import heartbeat
from dinex.training.context import TrainingProgress

# Loading or saving a model may include a transfer, and records no activity.
LOADING_TIMEOUT_SECONDS = 3600
# A worker that freezes while it loads sends no status, and is killed after this long.
_LOADING_STATUS_TIMEOUT_SECONDS = 120
_STATUS_INTERVAL_SECONDS = 1
_KILL_REASON_EXPIRY_SECONDS = 90
# An engine with the same timeout can then raise its more specific error first.
_GRACE_SECONDS = 3


@dataclass(frozen=True)
class WorkerStatus:
    """One report from a worker. It has a duration and no timestamp, since nodes' clocks differ."""

    idle_seconds: float = 0.0
    is_loading: bool = False
    progress: TrainingProgress | None = None
    error: Exception | None = None


class Watchdog:
    """Kills a Ray actor that records no activity for `stall_timeout_seconds`.

    It runs in the driver for a persistent actor, and as an actor for Ray Train and Ray Data.
    """

    def __init__(self, stall_timeout_seconds: float) -> None:
        self._stall_timeout_seconds = stall_timeout_seconds
        self._deadlines: dict[Any, float] = {}
        self._last_kill_time = -math.inf
        self._progress: TrainingProgress | None = None
        self._first_error: Exception | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._kill_stalled_workers, daemon=True).start()

    def record_status(self, worker: Any, status: WorkerStatus) -> None:
        """Set the deadline of the actor handle `worker` from its `status`."""
        timeout_seconds = status_timeout_seconds = self._stall_timeout_seconds + _GRACE_SECONDS
        if status.is_loading:
            status_timeout_seconds = max(timeout_seconds, _LOADING_STATUS_TIMEOUT_SECONDS)
            timeout_seconds = LOADING_TIMEOUT_SECONDS
        remaining_seconds = min(timeout_seconds - status.idle_seconds, status_timeout_seconds)
        self._deadlines[worker] = time.monotonic() + remaining_seconds
        self._progress = status.progress or self._progress
        self._first_error = self._first_error or status.error

    def unregister_worker(self, worker: Any) -> None:
        self._deadlines.pop(worker, None)

    def get_combined_status(self) -> WorkerStatus:
        """Return the latest progress and the first error that any worker reported."""
        return WorkerStatus(progress=self._progress, error=self._first_error)

    def get_kill_reason(self) -> str | None:
        # An actor that Ray released long ago also misses its deadline, which explains no failure.
        if time.monotonic() - self._last_kill_time > _KILL_REASON_EXPIRY_SECONDS:
            return None
        seconds = f"{self._stall_timeout_seconds:g}"
        return f"worker sent no heartbeat for {seconds} s (resources.patience={seconds})"

    def close(self) -> None:
        self._closed.set()

    def _kill_stalled_workers(self) -> None:
        import ray

        while not self._closed.wait(_STATUS_INTERVAL_SECONDS):
            for worker, deadline in list(self._deadlines.items()):
                if time.monotonic() > deadline:
                    self.unregister_worker(worker)
                    self._last_kill_time = time.monotonic()
                    ray.kill(worker)


@contextmanager
def start_watchdog_actor(stall_timeout_seconds: float) -> Iterator[Any]:
    """Yield the handle of a `Watchdog` on the driver's node, whose failure ends the run anyway."""
    import ray

    driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    actor_class: Any = ray.remote(num_cpus=0, label_selector=driver_node)(Watchdog)
    actor = actor_class.remote(stall_timeout_seconds)
    try:
        yield actor
    finally:
        if ray.is_initialized():
            ray.kill(actor)


class StatusReporter:
    """Sends the calling actor's status to the `watchdog` actor once a second."""

    def __init__(self, watchdog: Any) -> None:
        import ray

        self._watchdog, self._worker = watchdog, ray.get_runtime_context().current_actor
        # A list, because its append and pop are atomic across the actor's threads.
        self._active_tasks: list[None] = []
        self._progress: TrainingProgress | None = None
        # Synchronous, so that the watchdog knows a worker that freezes immediately.
        ray.get(self._send_status())
        threading.Thread(target=self._send_periodically, daemon=True).start()

    def set_progress(self, progress: TrainingProgress) -> None:
        self._progress = progress

    def send_error(self, error: Exception) -> None:
        """Return once the watchdog has `error`, since Ray Train would wrap it in its own."""
        import ray

        ray.get(self._send_status(error))

    @contextmanager
    def monitor_task(self) -> Iterator[None]:
        """Count idle time during the block. Outside any block, the worker is waiting for work."""
        if not self._active_tasks:
            heartbeat.record_activity()
            # Otherwise a worker that froze before its next report would keep the loading timeout.
            self._send_status()
        self._active_tasks.append(None)
        try:
            yield
        finally:
            heartbeat.record_activity()
            self._active_tasks.pop()

    def _send_periodically(self) -> None:
        while True:
            self._send_status()
            time.sleep(_STATUS_INTERVAL_SECONDS)

    def _send_status(self, error: Exception | None = None) -> Any:
        idle_seconds = heartbeat.get_idle_seconds() if self._active_tasks else 0.0
        status = WorkerStatus(idle_seconds, heartbeat.is_timeout_extended, self._progress, error)
        return self._watchdog.record_status.remote(self._worker, status)
