"""Background work on daemon threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start_daemon_task[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` on a daemon thread. Ctrl-C would have to wait for a ThreadPoolExecutor."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
