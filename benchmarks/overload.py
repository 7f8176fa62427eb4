"""Measure `dinex serve` at its capacity, and then under five times that request rate.

The server is started here, on loopback. The load is bounded by --seconds and MAX_REQUEST_COUNT.
"""

import asyncio
import itertools
import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from harness import BenchmarkContext, create_argument_parser, read_jsonl
from serving import create_dinex_launcher, create_request_rows, create_session, start_server

OVERLOAD_FACTOR = 5
# One full batch, which is the concurrency at which the server is most efficient.
CLIENT_COUNT = 64
MAX_REQUEST_COUNT = 50_000
HEALTH_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class Sample:
    status: int
    latency: float
    end_time: float


async def send_request(client, path, row=None):
    """POST `row` to `path`, or send a GET request if `row` is None."""
    start_time = time.perf_counter()
    async with client.request("POST" if row else "GET", path, json=row) as response:
        await response.read()
    end_time = time.perf_counter()
    return Sample(response.status, end_time - start_time, end_time)


async def wait_until_ready(client, process):
    while process.poll() is None:
        with suppress(aiohttp.ClientConnectionError):
            if (await send_request(client, "/healthz")).status == 200:
                return
        await asyncio.sleep(0.25)
    raise SystemExit(f"dinex serve exited with status {process.returncode}")


async def run_closed_loop(client, path, rows, seconds):
    """Each of CLIENT_COUNT clients sends its next request when it has a response."""
    deadline, samples = time.perf_counter() + seconds, []

    async def run_client():
        while time.perf_counter() < deadline and len(samples) < MAX_REQUEST_COUNT:
            samples.append(await send_request(client, path, next(rows)))

    await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))
    return samples


async def run_open_loop(client, path, rows, rate, seconds):
    """Send `rate` requests per second, whatever the server's latency."""
    start_time, tasks = time.perf_counter(), []
    for index in range(min(int(rate * seconds), MAX_REQUEST_COUNT)):
        await asyncio.sleep(start_time + index / rate - time.perf_counter())
        tasks.append(asyncio.create_task(send_request(client, path, next(rows))))
    return await asyncio.gather(*tasks)


def compute_goodput(samples, seconds):
    """Return HTTP 200 responses per second, up to the last batch that ended within `seconds`."""
    start_time = min(sample.end_time - sample.latency for sample in samples)
    offsets = [sample.end_time - start_time for sample in samples if sample.status == 200]
    offsets = [offset for offset in offsets if offset <= seconds]
    return len(offsets) / max(offsets, default=seconds)


def format_latencies(samples):
    if not samples:
        return "no responses"
    percentiles = np.percentile([sample.latency for sample in samples], [50, 99, 100])
    return "p50 {:.3f} s, p99 {:.3f} s, max {:.3f} s".format(*percentiles)


def get_cpu_seconds(processes):
    """Sum CPU time by process title, which for a Ray actor is its class or deployment name."""
    cpu_seconds = Counter()
    for process in processes:
        with suppress(psutil.Error):
            title = Path(process.cmdline()[0]).name[:48]
            cpu_seconds[title] += sum(process.cpu_times()[:2])
    return cpu_seconds


async def measure_overload(url, process, rows, seconds):
    async with create_session(url) as client:
        await wait_until_ready(client, process)
        async with client.get("/v1/models") as response:
            path = json.loads(await response.read())["models"][0]["endpoint"]
        await run_closed_loop(client, path, rows, 2)
        capacity = compute_goodput(await run_closed_loop(client, path, rows, seconds), seconds)
        print(f"Capacity of {path}: {capacity:.1f} requests/s with {CLIENT_COUNT} clients")

        rate, processes = OVERLOAD_FACTOR * capacity, [process, *process.children(recursive=True)]
        cpu_seconds_before = get_cpu_seconds(processes)
        samples, health_samples = await asyncio.gather(
            run_open_loop(client, path, rows, rate, seconds),
            run_open_loop(
                client, "/healthz", itertools.repeat(None), 1 / HEALTH_INTERVAL_SECONDS, seconds
            ),
        )
        cpu_seconds = get_cpu_seconds(processes) - cpu_seconds_before
        memory_bytes = sum(
            member.memory_full_info().uss for member in processes if member.is_running()
        )

    goodput = compute_goodput(samples, seconds)
    print(f"Load: {rate:.0f} requests/s for {seconds:g} s")
    print(f"Goodput: {goodput:.1f} requests/s, {goodput / capacity:.0%} of capacity")
    for name, path_samples in ((path, samples), ("/healthz", health_samples)):
        for status in sorted({sample.status for sample in path_samples}):
            matches = [sample for sample in path_samples if sample.status == status]
            print(f"{name} {status}: {len(matches):,} responses, {format_latencies(matches)}")
    busiest = (f"{title} {used_seconds:.1f}" for title, used_seconds in cpu_seconds.most_common(6))
    print(f"CPU seconds: {', '.join(busiest)}")
    print(f"Memory: {memory_bytes / 1e6:,.0f} MB")


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", help="by default, jobs/esnli.yaml trained on 400 rows")
    parser.add_argument("--rows", type=Path, help="a JSON Lines file; by default e-SNLI pairs")
    parser.add_argument("--seconds", type=float, default=30, help="of each of the two phases")
    options = parser.parse_args()
    directory = Path("runs/bench").absolute()
    model = options.model
    if not model:
        model = BenchmarkContext(options.root, directory, directory, "", ()).get_model_directory(
            "esnli"
        )
    rows = read_jsonl(options.rows) if options.rows else create_request_rows(options.root)
    with start_server(create_dinex_launcher([model])) as (url, process):
        asyncio.run(measure_overload(url, process, itertools.cycle(rows), options.seconds))


if __name__ == "__main__":
    main()
