import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, threading
from dinex.runtime.process_tuning import skip_interpreter_teardown

class Heavy:
    def __del__(self, write=sys.stderr.write):
        write("freed")

with skip_interpreter_teardown():
    heavy = Heavy()
    atexit.register(print, "handler", end="")
    threading.Timer(0.1, print, ["thread"]).start()
    {last_statement}
"""


def run_program(last_statement):
    command = [sys.executable, "-c", PROGRAM.format(last_statement=last_statement)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("status", [0, 2, 130])
def test_fast_exit_preserves_status_threads_handlers_and_output(status):
    result = run_program(f"sys.exit({status})")
    assert (result.returncode, result.stdout, result.stderr) == (status, "thread\nhandler", "")


def test_uncaught_exception_prints_traceback_and_exits_with_status_1():
    result = run_program("1 / 0")
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr
