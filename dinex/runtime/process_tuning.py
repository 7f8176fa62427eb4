"""Python and glibc tuning for processes that DINEX owns: the command line and its workers."""

import atexit
import ctypes
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_LIBC = ctypes.CDLL(None)


def configure_process() -> None:
    """Set up the log and the allocator of a process that runs one command."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    increase_gc_threshold()
    disable_malloc_trim()
    log = logging.getLogger("dinex")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def increase_gc_threshold() -> None:
    """Collect cycles less often. Scanning torch and transformers takes a third of start-up time."""
    gc.set_threshold(50_000)


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """If the block calls `sys.exit`, exit right after threads and exit handlers have finished.

    Freeing torch's objects takes a second, and if only that is skipped, Triton reports leaks.
    """
    exit_status = None

    @atexit.register
    def exit_immediately() -> None:
        if isinstance(exit_status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    try:
        yield
    except SystemExit as exit_request:
        exit_status = exit_request.code
        raise


def disable_malloc_trim() -> None:
    """Keep freed memory in this process, as `NO_MALLOC_TRIM_ENVIRONMENT` does for a worker."""
    for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
        _call_libc("mallopt", option, value)


def trim_heap() -> None:
    """Collect garbage, and return free heap memory to the operating system."""
    gc.collect()
    _call_libc("malloc_trim", 0)


def _call_libc(name: str, *arguments: int) -> None:
    if function := getattr(_LIBC, name, None):
        function(*arguments)
