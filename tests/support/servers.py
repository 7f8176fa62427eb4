"""A running `dinex serve`, for tests and benchmarks of it."""

import signal
from contextlib import contextmanager

import httpx2

from support.commands import start_cli, wait_for_exit


@contextmanager
def start_server(directory, *arguments, **options):
    """Start `dinex serve` in `directory`, and yield an HTTP client with a `.process` attribute."""
    process = start_cli(
        directory, "serve", *map(str, arguments), "--port", "0", isolated=False, **options
    )
    try:
        line = process.stdout.readline()
        assert line.startswith("Serving"), process.stderr.read()
        limits = httpx2.Limits(max_connections=None)
        address = line.split()[-1].replace("0.0.0.0", "127.0.0.1")
        with httpx2.Client(base_url=address, timeout=120, limits=limits) as client:
            client.process = process
            yield client
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGTERM)
            wait_for_exit(process, 0)
