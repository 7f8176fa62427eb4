"""The HTTP server of `dinex serve`, which runs in Ray's driver and calls the replicas directly.

Through Serve's proxy and an ingress replica, even a rejected request takes several actor calls in
processes that have the model's priority, so an overload starves the model. Here it takes none.
"""

import asyncio
import logging
import socket
import threading
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from dinex.serving.routes import Api

log = logging.getLogger(__name__)

# As in Serve's proxy: longer than the 60 s after which load balancers drop an idle connection.
_KEEP_ALIVE_SECONDS = 90
_FLUSH_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.1


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn's handlers would close the listener before the requests in flight end."""
        return nullcontext()


async def serve_http(
    api: Api, app: ASGIApp, listener: socket.socket, stop_requested: threading.Event
) -> None:
    """Serve `app` on `listener` until `stop_requested` is set, and then drain `api`."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        access_log=False,
        log_config=None,
        log_level="error",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_TIMEOUT_SECONDS,
    )
    server = _Server(config)
    server_task = asyncio.create_task(server.serve([listener]))
    while not (stop_requested.is_set() or server_task.done()):
        await asyncio.sleep(_POLL_SECONDS)
    log.info("Finishing the requests in flight")
    await api.drain_requests()
    server.should_exit = True
    await server_task
