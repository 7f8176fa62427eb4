"""Clean up after an embedded Ray whose driver was killed.

The kernel kills Ray's servers with the driver, but not the raylet's two agents, which then retry
the dead GCS for 60 s. The reaper process runs this file as a script, so it imports only the
standard library.
"""

import os
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def run_reaper(ray_directory: Path) -> Iterator[None]:
    """If this process dies inside the block, kill Ray's processes and delete `ray_directory`."""
    command = [sys.executable, "-I", "-S", __file__, str(ray_directory), str(os.getsid(0))]
    # In its own session, it survives a signal to the driver's process group.
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _is_ray_process(pid: int, ray_directory: Path) -> bool:
    # An agent or worker that is still starting has not replaced its arguments with its title.
    arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    if os.fsencode(f"--temp-dir={ray_directory}") in arguments:
        return True
    # A running one has a log open for writing, unlike a user's `tail -f`.
    real_directory = ray_directory.resolve()
    return any(
        descriptor.lstat().st_mode & stat.S_IWUSR
        and descriptor.resolve().is_relative_to(real_directory)
        for descriptor in Path(f"/proc/{pid}/fd").iterdir()
    )


def _kill_ray_processes(ray_directory: Path, driver_session: int) -> None:
    for process_directory in Path("/proc").glob("[0-9]*"):
        pid = int(process_directory.name)
        with suppress(OSError):
            if os.getsid(pid) == driver_session and _is_ray_process(pid, ray_directory):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    # The driver never writes, so this returns when it has died.
    sys.stdin.read()
    _kill_ray_processes(Path(sys.argv[1]), int(sys.argv[2]))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
