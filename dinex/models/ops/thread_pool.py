"""Run CPU batches concurrently in inference threads that partition the cores.

Within one batch, Python code and small operations leave all cores but one idle.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import torch

from dinex.heartbeat import CancellationToken

# More threads would contend for the GIL.
_MAX_THREAD_COUNT = 4


def get_thread_count() -> int:
    """Return the number of inference threads, a divisor of the calling thread's core count."""
    core_count = torch.get_num_threads()
    return max(
        thread_count
        for thread_count in range(1, _MAX_THREAD_COUNT + 1)
        if core_count % thread_count == 0
    )


def map_in_threads[Batch, Result](
    run_batch: Callable[[Batch], Result], batches: Sequence[Batch], *, concurrent: bool = True
) -> list[Result]:
    """Apply `run_batch` to `batches` in inference mode, and return the results in order.

    Trailing batches that cannot occupy every thread run sequentially on all cores, as all batches
    do with `concurrent=False`. An exception cancels the other batches.
    """
    thread_count = get_thread_count() if concurrent else 1
    run_batch = torch.inference_mode()(run_batch)
    concurrent_batch_count = len(batches) - len(batches) % thread_count if thread_count > 1 else 0
    failed = threading.Event()

    def run_cancellable(batch: Batch) -> Result:
        with CancellationToken(failed.is_set).apply_to_thread():
            return run_batch(batch)

    core_count = torch.get_num_threads()
    futures = [
        _get_thread_pool(thread_count, core_count).submit(run_cancellable, batch)
        for batch in batches[:concurrent_batch_count]
    ]
    try:
        for future in as_completed(futures):
            future.result()
    finally:
        failed.set()
        wait(futures)
    return [future.result() for future in futures] + [
        run_batch(batch) for batch in batches[concurrent_batch_count:]
    ]


@functools.cache
def _get_thread_pool(thread_count: int, core_count: int) -> ThreadPoolExecutor:
    """Return a persistent pool, since oneDNN caches its kernels per thread."""
    barrier = threading.Barrier(thread_count)

    def assign_cores(_: int) -> None:
        # A thread's first query resets its count to the process default, so it must come first.
        torch.get_num_threads()
        torch.set_num_threads(core_count // thread_count)
        barrier.wait()

    pool = ThreadPoolExecutor(thread_count, "dinex-inference")
    list(pool.map(assign_cores, range(thread_count)))
    # set_num_threads also changed the default of future threads, so restore it.
    torch.set_num_threads(core_count)
    return pool


# A forked child inherits none of the pool's threads, and would deadlock waiting for them.
os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
