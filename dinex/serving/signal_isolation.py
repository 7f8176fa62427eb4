"""Isolate an embedded Ray from signals, so that requests in flight can drain before it stops.

A shell, `timeout` or a supervisor may signal the whole process group, and Ray's own processes
would then exit immediately.
"""

import os
import signal
import threading
from collections.abc import Callable

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_in_new_process_group(function: Callable[[Callable[[], threading.Event]], None]) -> int:
    """Fork, and run `function` in the child, in a new session. Both return the exit status.

    `function` receives a callback to call once it has started. The callback returns an event that
    is set when the parent is signalled or dies. Before that call, either interrupts `function`.
    """
    read_descriptor, write_descriptor = os.pipe()
    child_pid = os.fork()
    if child_pid:
        with os.fdopen(write_descriptor) as parent_pipe:
            for signal_number in _STOP_SIGNALS:
                signal.signal(signal_number, lambda *_: parent_pipe.close())
            return min(abs(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])), 255)
    os.setsid()
    os.close(write_descriptor)
    has_started, stop_requested = threading.Event(), threading.Event()

    def wait_for_parent_pipe() -> None:
        os.read(read_descriptor, 1)
        stop_requested.set()
        if not has_started.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def mark_started() -> threading.Event:
        has_started.set()
        # Replace Ray's handler, for a SIGTERM that is sent directly to the child.
        signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
        return stop_requested

    threading.Thread(target=wait_for_parent_pipe, daemon=True).start()
    function(mark_started)
    return 0
