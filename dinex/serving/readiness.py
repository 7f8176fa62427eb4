"""Report whether the replicas are loaded, without queueing behind their work."""

import asyncio
from collections.abc import Collection

from dinex.serving.model_client import ModelClient

_IDLE_TIMEOUT_SECONDS = 2
_BUSY_TIMEOUT_SECONDS = 10
_BUSY_WAIT_SECONDS = 0.25


class ReadinessProbe:
    """Concurrent callers share one probe of each of `models`, so that none adds to their load."""

    def __init__(self, models: Collection[ModelClient]) -> None:
        self._models = models
        self._probe: asyncio.Task[None] | None = None
        self._last_result: bool | None = None

    async def is_ready(self) -> bool:
        """Probe every model. While requests are queued, a slow probe yields the previous result."""
        is_busy = any(model.queued_rows for model in self._models)
        if self._probe is None or self._probe.done():
            timeout = _BUSY_TIMEOUT_SECONDS if is_busy else _IDLE_TIMEOUT_SECONDS
            self._probe = asyncio.create_task(self._probe_models(timeout))
        can_reuse_result = is_busy and self._last_result is not None
        # Unlike a plain await, this leaves the probe running if the caller is cancelled.
        await asyncio.wait([self._probe], timeout=_BUSY_WAIT_SECONDS if can_reuse_result else None)
        return bool(self._last_result)

    async def _probe_models(self, timeout: float) -> None:
        results = await asyncio.gather(*(model.is_ready(timeout) for model in self._models))
        self._last_result = all(results)
