"""`dinex serve` against FastAPI with plain transformers calls."""

import asyncio
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

import aiohttp
import numpy as np
import psutil
from harness import BenchmarkContext, BenchmarkResult, describe_agreement, sample_validation_pairs
from timing import Timing, monitor_memory

# Each case: the endpoint, the number of concurrent clients, and the total number of requests.
SMALL_CASES = [("explain", 1, 8), ("interpret", 1, 100)]
LARGE_CASES = [("explain", 32, 32), ("interpret", 32, 192)]
COMPARED_COLUMNS = {"explain": "explanation", "interpret": "label"}
# Limits on the baseline's concurrent model calls. Its faster result is reported.
BASELINE_THREAD_COUNTS = (1, 40)


def benchmark_serving(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    models = [context.get_model_directory("esnli"), context.get_model_directory("snli-layers")]
    rows = create_request_rows(context.root)
    cases = list(chain(*context.select_cases(SMALL_CASES, LARGE_CASES)))

    def measure_server(command):
        with start_server(command) as server:
            return asyncio.run(measure_cases(*server, rows, cases))

    def create_baseline_launcher(thread_count):
        return lambda port: context.create_baseline_command(
            "server", models=models, port=port, threads=thread_count
        )

    dinex_timings = measure_server(create_dinex_launcher(models))
    baseline_timings = [
        measure_server(create_baseline_launcher(thread_count))
        for thread_count in BASELINE_THREAD_COUNTS
    ]
    for (endpoint, client_count, request_count), timing, *candidates in zip(
        cases, dinex_timings, *baseline_timings, strict=True
    ):
        baseline_timing = min(candidates, key=lambda candidate: candidate.seconds)
        note = describe_agreement(
            timing.measurements["predictions"],
            baseline_timing.measurements["predictions"],
            COMPARED_COLUMNS[endpoint],
        )
        note += "; p50 {:.2f} s, p99 {:.2f} s".format(*timing.measurements["latencies"])
        case = f"{request_count} requests, {client_count} concurrent"
        yield BenchmarkResult(
            f"/v1/{endpoint}", "HTTP", case, timing, "FastAPI", baseline_timing, note
        )


def create_request_rows(root):
    rows = [
        {field: row[field] for field in ("premise", "hypothesis")}
        for row in sample_validation_pairs(root, 3000)
    ]
    np.random.default_rng(0).shuffle(rows)
    return rows


def create_dinex_launcher(models):
    return lambda port: [sys.executable, "-m", "dinex", "serve", *models, "--port", port]


@contextmanager
def start_server(command):
    """Run `command(port)` on a free loopback port, and yield its URL and process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(list(map(str, command(port))), **discard_output)
    try:
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.terminate()
        process.wait()


def create_session(url):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


async def send_request(client, endpoint, row, **options):
    start_time = time.perf_counter()
    async with client.post(f"/v1/{endpoint}", json=row, **options) as response:
        body = await response.json() if response.ok else None
        return response.status, time.perf_counter() - start_time, body


async def warm_up(client, process, row):
    for endpoint in [*COMPARED_COLUMNS] * 2:
        while process.poll() is None:
            with suppress(aiohttp.ClientConnectionError):
                if (await send_request(client, endpoint, row))[0] == 200:
                    break
            await asyncio.sleep(0.25)


async def run_closed_loop(client, endpoint, client_count, rows):
    """Send `rows` from `client_count` clients, each of which has one request in flight.

    Return the elapsed seconds, the p50 and p99 latencies, and the compared value of each row.
    """
    pending, responses, start_time = iter(enumerate(rows)), {}, time.perf_counter()

    async def run_client():
        for index, row in pending:
            responses[index] = await send_request(client, endpoint, row)

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    elapsed_seconds = time.perf_counter() - start_time
    _, latencies, bodies = zip(*(responses[index] for index in sorted(responses)), strict=True)
    return (
        elapsed_seconds,
        np.percentile(latencies, [50, 99]),
        [body[COMPARED_COLUMNS[endpoint]] for body in bodies],
    )


async def measure_cases(url, process, rows, cases):
    start_time, timings = time.perf_counter(), []
    async with create_session(url) as client:
        await warm_up(client, process, rows[-1])
        startup_seconds = time.perf_counter() - start_time
        for endpoint, client_count, request_count in cases:
            with monitor_memory(process) as memory_samples:
                seconds, latencies, predictions = await run_closed_loop(
                    client, endpoint, client_count, rows[:request_count]
                )
            timings.append(
                Timing(
                    seconds,
                    startup_seconds,
                    max(memory_samples),
                    {"latencies": latencies, "predictions": predictions},
                )
            )
    return timings
