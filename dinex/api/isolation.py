"""Run a workflow in a child process, which may configure Ray, torch and the allocator as it needs.

As a script, this module is that process.
"""

import codecs
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dinex.errors import InputError, RunError
from dinex.runtime.process_tuning import configure_process, skip_interpreter_teardown

_CALL_FILE, _RESULT_FILE = "call.pickle", "result.pickle"
_SHUTDOWN_TIMEOUT_SECONDS = 30


def call_in_subprocess[**Arguments, Result](
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Return the result of the importable `function`, and copy its progress to `sys.stderr`."""
    with tempfile.TemporaryDirectory(prefix="dinex-") as directory:
        Path(directory, _CALL_FILE).write_bytes(pickle.dumps((function, args, kwargs)))
        status = _run_child(directory)
        result_path = Path(directory, _RESULT_FILE)
        if not result_path.exists():
            raise RunError(f"the job's process ended with status {status}; see its log above")
        result: Result = pickle.loads(result_path.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _run_child(directory: str) -> int:
    # The child imports this same package, even if the caller found it through `sys.path`.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TQDM_MININTERVAL": "1"}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, directory],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # An interrupt then reaches the child once, from this process.
        process_group=0,
    ) as process:
        assert process.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            # A notebook shows only what is written to its `sys.stderr` object.
            while chunk := os.read(process.stdout.fileno(), 1 << 16):
                print(decoder.decode(chunk), end="", file=sys.stderr, flush=True)
        except BaseException:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
            process.kill()
            raise
        return process.wait()


def _exit_with_parent() -> None:
    # The parent never writes, so this returns when it has died.
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)


@skip_interpreter_teardown()
def _run_call(directory: Path) -> None:
    from dinex.runtime.threads import start_daemon_task

    configure_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start_daemon_task(_exit_with_parent)
    function, args, kwargs = pickle.loads((directory / _CALL_FILE).read_bytes())
    result: Any
    try:
        result = function(*args, **kwargs)
    except (InputError, RunError, OSError) as error:
        result = error
    (directory / _RESULT_FILE).write_bytes(pickle.dumps(result))
    sys.exit(0)


if __name__ == "__main__":
    _run_call(Path(sys.argv[1]))
