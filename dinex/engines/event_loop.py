"""An event loop in a background thread, on which several callers' requests run concurrently."""

import asyncio
import threading
from collections.abc import Coroutine, Iterable
from typing import Any


class RequestLoop:
    """Runs coroutines for synchronous callers in any thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def gather_requests[Result](
        self, requests: Iterable[Coroutine[Any, Any, Result]]
    ) -> list[Result]:
        """Run `requests` concurrently, and return their results in order.

        The first failure cancels the other requests, and is raised.
        """

        async def run_requests() -> list[Result]:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(request) for request in requests]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            return [task.result() for task in tasks]

        return asyncio.run_coroutine_threadsafe(run_requests(), self._loop).result()
