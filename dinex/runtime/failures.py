"""Classify a worker's failure, and report its message without Ray's exception wrappers.

Only `WorkerLostError` is retried. An exception that is not known to be transient is treated as
deterministic, since a restart would repeat it after redoing the work since the last checkpoint.
"""

import errno
import logging
import re
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from dinex.errors import InputError, RunError, WorkerLostError

log = logging.getLogger(__name__)

_MAX_SUMMARY_CHARACTERS = 600
_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
}
# By name, since the driver of a cached run imports none of torch, Ray and httpx2.
_TRANSIENT_CLASS_NAMES = {
    # torch.distributed, for NCCL and for the rendezvous.
    "DistError",
    # Ray.
    "ObjectLostError",
    "RayActorError",
    # httpx2, which the model hub's client uses.
    "NetworkError",
    "RemoteProtocolError",
    "TimeoutException",
}
# These libraries raise a plain RuntimeError or OSError, and give the cause only as text.
_TRANSIENT_MESSAGE = re.compile(
    # Gloo, when a peer has exited.
    r"gloo/transport/"
    # pyarrow, for S3 and for GCS.
    r"|AWS Error (NETWORK_CONNECTION|INTERNAL_FAILURE|REQUEST_TIMEOUT|SERVICE_UNAVAILABLE"
    r"|SLOW_DOWN|THROTTLING|UNKNOWN \(HTTP status (429|5\d\d))"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
    # safetensors.
    rf"|\(os error ({errno.EIO}|{errno.ESTALE})\)"
)
_IMPORT_ERROR = re.compile(r"^(ModuleNotFoundError|ImportError): .*", re.MULTILINE)


def capture_error[**Arguments, Result](
    error_prefix: str,
    function: Callable[Arguments, Result],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> Result | InputError | RunError:
    """Call `function`, and return any exception as a value for the driver to raise.

    An unexpected exception's message starts with `error_prefix`, and its traceback goes to Ray's
    logs.
    """
    try:
        return function(*args, **kwargs)
    except (InputError, RunError) as error:
        return error
    except Exception as error:
        traceback.print_exc()
        error_class = WorkerLostError if is_transient(error) else RunError
        return error_class(format_error(error_prefix, error))


def is_transient(error: BaseException) -> bool:
    """Whether `error`, or its cause, is a failed peer or a network or storage fault."""
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
        return True
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return True
    if any(base.__name__ in _TRANSIENT_CLASS_NAMES for base in type(error).__mro__):
        return True
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if status == 429 or status in range(500, 600) or _TRANSIENT_MESSAGE.search(str(error)):
        return True
    return error.__cause__ is not None and is_transient(error.__cause__)


def format_error(error_prefix: str, error: Exception) -> str:
    """Return one line with `error_prefix` and the type and message of `error`."""
    return f"{error_prefix}: {type(error).__name__}: {summarize_error(error)}"


def create_worker_error(error: BaseException, kill_reason: str | None) -> RunError:
    """Classify an `error` that Ray raised. With the watchdog's `kill_reason`, it is not retried."""
    if kill_reason:
        return RunError(kill_reason)
    # Ray imports a task's modules before `capture_error` runs, and reports only a traceback.
    if match := _IMPORT_ERROR.search(str(error)):
        return RunError(f"a worker failed: {summarize_error(match[0])}")
    return WorkerLostError(f"a worker was lost: {summarize_error(error)}")


def summarize_error(error: object) -> str:
    """Return the message of `error` as one truncated line."""
    text = " ".join(str(error).split())
    # Ray puts a dead worker's class, id and address before the cause.
    return (
        text.partition("Worker exit detail: ")[2][:_MAX_SUMMARY_CHARACTERS]
        or text[:_MAX_SUMMARY_CHARACTERS]
    )


def iter_attempts(max_restarts: int) -> Iterator[AbstractContextManager[None]]:
    """Retry a block that raises WorkerLostError, at most `max_restarts` times.

    Usage: `for attempt in iter_attempts(3): with attempt: ...`
    """
    has_succeeded = False

    @contextmanager
    def run_attempt(restart_count: int) -> Iterator[None]:
        nonlocal has_succeeded
        try:
            yield
            has_succeeded = True
        except WorkerLostError as error:
            if restart_count < max_restarts:
                log.info("Restart %d of %d, since %s", restart_count + 1, max_restarts, error)
            elif restart_count:
                raise RunError(f"{error} (after {restart_count} restarts)") from error
            else:
                raise RunError(str(error)) from error

    for restart_count in range(max_restarts + 1):
        if not has_succeeded:
            yield run_attempt(restart_count)
