"""Time a command or function in a new process, and monitor its memory."""

import dataclasses
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_FIRST_PROGRESS_BAR = re.compile(rb"\[00:00(<\?)?, \? (row|step)/s\]")


@dataclass(frozen=True)
class Timing:
    """The wall-clock time and peak resident memory of one process tree."""

    seconds: float
    startup_seconds: float | None
    peak_megabytes: int
    measurements: dict = field(default_factory=dict)
    """Values that the process reported. `start_time` and `end_time` bound its timed section."""

    def exclude_startup(self) -> Timing:
        """Return a copy whose `seconds` covers only the timed section."""
        seconds = self.measurements["end_time"] - self.measurements["start_time"]
        return dataclasses.replace(self, seconds=seconds)


@contextmanager
def monitor_memory(process: psutil.Process) -> Iterator[list[int]]:
    """Yield a growing list of the resident megabytes of `process` and its descendants."""
    memory_samples, stop_event = [0], threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(0.1 if len(memory_samples) < 20 else 1):
            with suppress(psutil.NoSuchProcess):
                processes = [process, *process.children(recursive=True)]
                memory_samples.append(
                    sum(member.memory_info().rss for member in processes) // 10**6
                )

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        yield memory_samples
    finally:
        stop_event.set()


def time_command(
    command: Sequence[object],
    variables: Mapping[str, str] = {},
    measurements_path: Path | None = None,
) -> Timing:
    """Run `command` with extra environment `variables`, and exit if it fails.

    The command may write its measurements as JSON to `measurements_path`. Start-up ends at the
    `start_time` in that file, or else at the first progress bar.
    """
    start_time, output, first_progress_time = time.time(), b"", None
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = psutil.Popen(list(map(str, command)), env=os.environ | variables, **pipes)
    with process, monitor_memory(process) as memory_samples:
        while chunk := process.stdout.read1():
            output += chunk
            if first_progress_time is None and _FIRST_PROGRESS_BAR.search(chunk):
                first_progress_time = time.time()
    seconds = time.time() - start_time
    if process.returncode:
        sys.exit(f"{command} failed:\n{output.decode(errors='replace')[-3000:]}")
    measurements = {}
    if measurements_path and measurements_path.exists():
        measurements = json.loads(measurements_path.read_text())
    ready_time = measurements.get("start_time", first_progress_time)
    startup_seconds = None if ready_time is None else ready_time - start_time
    return Timing(
        seconds, startup_seconds, max(memory_samples), measurements | {"output": output.decode()}
    )


def select_fastest_run(run_count: int, run: Callable[[], Timing]) -> Timing:
    """Call `run` `run_count` times, since the page cache strongly affects short runs."""
    return min((run() for _ in range(run_count)), key=lambda timing: timing.seconds)


def time_function(function: Callable[[], dict], variables: Mapping[str, str] = {}) -> Timing:
    """Time `function` in a new process. It must be picklable and return `Timing.measurements`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        (path := Path(temporary_directory, "call")).write_bytes(pickle.dumps(function))
        return time_command(
            [sys.executable, __file__, path], variables, path.with_name("measurements.json")
        ).exclude_startup()


if __name__ == "__main__":
    function_path = Path(sys.argv[1])
    function_path.with_name("measurements.json").write_text(
        json.dumps(pickle.loads(function_path.read_bytes())())
    )
