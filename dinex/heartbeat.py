"""The liveness signal of a worker, and cooperative cancellation of its work."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class OperationCancelledError(Exception):
    """Raised inside work whose result is no longer needed."""


class Heartbeat:
    """The time of this process's last activity, which distinguishes slow work from a hang."""

    def __init__(self) -> None:
        self._last_activity_time = time.monotonic()
        self.is_timeout_extended = False

    def record_activity(self) -> None:
        self._last_activity_time = time.monotonic()

    def get_idle_seconds(self) -> float:
        return time.monotonic() - self._last_activity_time

    @contextmanager
    def extend_timeout(self) -> Iterator[None]:
        """Mark a block that cannot record activity, such as loading or saving a model."""
        was_extended, self.is_timeout_extended = self.is_timeout_extended, True
        try:
            yield
        finally:
            self.record_activity()
            self.is_timeout_extended = was_extended


heartbeat = Heartbeat()


@dataclass(frozen=True)
class CancellationToken:
    """Ends work at its next `mark_progress` call after `is_cancelled` returns True."""

    is_cancelled: Callable[[], bool]

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled():
            raise OperationCancelledError

    @contextmanager
    def apply_to_process(self) -> Iterator[None]:
        """Apply this token to every thread during the block, including an engine's own."""
        with self._register_in(_process_tokens):
            yield

    @contextmanager
    def apply_to_thread(self) -> Iterator[None]:
        """Apply this token to the calling thread during the block."""
        with self._register_in(_thread_state.tokens):
            yield

    @contextmanager
    def _register_in(self, tokens: list[CancellationToken]) -> Iterator[None]:
        tokens.append(self)
        try:
            mark_progress()
            yield
        finally:
            tokens.remove(self)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.tokens: list[CancellationToken] = []


_process_tokens: list[CancellationToken] = []
_thread_state = _ThreadState()


def mark_progress(*_: object) -> None:
    """Record a heartbeat and check for cancellation. Call it for each token or batch.

    It ignores its arguments, so that it can be a library's callback.
    """
    heartbeat.record_activity()
    for token in (*_process_tokens, *_thread_state.tokens):
        token.raise_if_cancelled()
