"""Concurrent inference threads: core partitioning, failure, forking and cancellation."""

import multiprocessing
import threading
import time

import pytest
import torch

from dinex.heartbeat import CancellationToken, OperationCancelledError, mark_progress
from dinex.models.ops.thread_pool import get_thread_count, map_in_threads


@pytest.fixture
def set_core_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.mark.parametrize(("core_count", "expected"), [(1, 1), (2, 2), (6, 3), (7, 1), (16, 4)])
def test_thread_count_divides_core_count(set_core_count, core_count, expected):
    set_core_count(core_count)
    assert get_thread_count() == expected


def test_batches_run_concurrently_and_remainder_uses_all_cores(set_core_count):
    set_core_count(2)
    barrier = threading.Barrier(2, timeout=30)

    def run_batch(batch):
        if batch < 4:
            barrier.wait()
        return batch, torch.get_num_threads(), torch.is_inference_mode_enabled()

    assert map_in_threads(run_batch, range(5)) == [
        (batch, 1 if batch < 4 else 2, True) for batch in range(5)
    ]
    new_thread_core_counts = []
    thread = threading.Thread(target=lambda: new_thread_core_counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert new_thread_core_counts == [2]


@pytest.mark.parametrize("failing_batch", [0, 1])
def test_failure_cancels_other_batches_and_pool_stays_usable(set_core_count, failing_batch):
    set_core_count(2)
    finished = []

    def run_batch(batch):
        if batch == failing_batch:
            raise ValueError("broken")
        for _ in range(3000):
            mark_progress()
            time.sleep(0.01)
        finished.append(batch)

    with pytest.raises(ValueError, match="broken"):
        map_in_threads(run_batch, range(6))
    assert not finished
    assert map_in_threads(lambda batch: str(batch), range(2)) == ["0", "1"]


def test_forked_process_creates_new_thread_pool(set_core_count):
    set_core_count(2)
    map_in_threads(lambda batch: batch, range(2))
    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    child = fork.Process(target=lambda: results.put(map_in_threads(lambda batch: -batch, range(2))))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0 and results.get() == [0, -1]


def test_cancellation_propagates_to_all_threads(set_core_count):
    set_core_count(2)
    cancelled = threading.Event()

    def run_batch(_):
        cancelled.set()
        mark_progress()

    with (
        pytest.raises(OperationCancelledError),
        CancellationToken(cancelled.is_set).apply_to_process(),
    ):
        map_in_threads(run_batch, range(2))
