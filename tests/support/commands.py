"""Run `dinex` in a subprocess, in a loopback-only network namespace where one is available."""

import functools
import ipaddress
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

TRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
_LISTEN_STATE = "0A"
_UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
_NAMESPACE = [*_UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

# A pytest that a shell starts in the background ignores SIGINT, and commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def can_isolate():
    """Whether this user can create a network namespace."""
    return bool(shutil.which("unshare")) and subprocess.run([*_NAMESPACE, "true"]).returncode == 0


def wrap_in_namespace(command):
    return [*_NAMESPACE, *command]


def list_external_addresses(trace):
    """Return the non-loopback addresses in the file `trace`, which `TRACE` wrote."""
    text = trace.read_text(errors="replace")
    matches = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text))
    addresses = {ipaddress.ip_address(match.removeprefix("::ffff:")) for match in matches}
    assert addresses
    external = [
        address for address in addresses if not (address.is_loopback or address.is_unspecified)
    ]
    # A resolver on loopback would forward the query to an external server.
    if "htons(53)" in text:
        external.append("DNS")
    return external


def start_cli(directory, *arguments, wrapper=(), isolated=True):
    """Start `dinex` in `directory`, prefixed by the command `wrapper`.

    A command that must reach a test's server cannot be `isolated` in a network namespace.
    """
    home = directory / "home"
    home.mkdir(exist_ok=True)
    command = [*wrapper, sys.executable, "-m", "dinex", *arguments]
    return subprocess.Popen(
        wrap_in_namespace(command) if isolated and can_isolate() else command,
        cwd=directory,
        env=os.environ | {"HOME": str(home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    )


def run_cli(directory, *arguments, status=0, **options):
    """Run `dinex` in `directory`, and assert that it exits with `status`."""
    return wait_for_exit(start_cli(directory, *map(str, arguments), **options), status)


def wait_for_exit(process, status):
    """Return the output of `process`, and assert that it exits with `status`."""
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def list_leaked_processes(directory):
    """Return the processes in `directory` that are still running after a 10 s grace period."""
    processes = _list_processes_in(directory)
    remaining_processes = psutil.wait_procs(processes, timeout=10)[1]
    return [process for process in remaining_processes if process.status() != psutil.STATUS_ZOMBIE]


def list_listening_addresses(pid):
    """The TCP `(host, port)` pairs of a process and its descendants, in any network namespace."""
    root = psutil.Process(pid)
    links = set()
    for process in [root, *root.children(recursive=True)]:
        with suppress(FileNotFoundError):
            links |= {link.resolve().name for link in Path(f"/proc/{process.pid}/fd").iterdir()}
    addresses = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for columns in map(str.split, table.read_text().splitlines()[1:]):
            if columns[3] == _LISTEN_STATE and f"socket:[{columns[9]}]" in links:
                hex_host, hex_port = columns[1].split(":")
                words = [int(word, 16) for word in re.findall(".{8}", hex_host)]
                host = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                addresses.append((str(host).removeprefix("::ffff:"), int(hex_port, 16)))
    return addresses


def wait_until(predicate, timeout=60, interval=0.02):
    """Poll `predicate`, and fail if it is still false after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(interval)


def list_actors(directory, title="MapWorker"):
    """Return the Ray actors in `directory` with `title` in their process title."""
    return [
        process
        for process in _list_processes_in(directory)
        if title in " ".join(process.info["cmdline"] or ())
    ]


def _list_processes_in(directory):
    """Match by working directory, since Ray's workers overwrite their environment with a title."""
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline", "name"])
        if process.info["cwd"] == str(directory) and process.pid != os.getpid()
    ]
