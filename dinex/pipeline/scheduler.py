"""Run a graph of stages in dependency order."""

import functools
import logging
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from graphlib import TopologicalSorter

from dinex.pipeline.stage import Stage
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.threads import start_daemon_task

log = logging.getLogger(__name__)


def collect_stages(targets: Iterable[Stage]) -> list[Stage]:
    """Return `targets` and all their dependencies, each once and after its own dependencies."""
    stages: dict[Stage, None] = {}

    def visit_stage(stage: Stage) -> None:
        if stage not in stages:
            for dependency in stage.dependencies:
                visit_stage(dependency)
            stages[stage] = None

    for target in targets:
        visit_stage(target)
    return list(stages)


def run_stages(
    targets: Sequence[Stage],
    dispatcher: Dispatcher,
    max_concurrency: int = 1,
    *,
    log_cached: bool = True,
) -> None:
    """Compute each stage of the graph of `targets` that is not cached.

    Up to `max_concurrency` stages run concurrently, each with the resources of `dispatcher`.
    Stages that divide those resources among themselves may exceed that number. Among the ready
    stages, the first in the order of `collect_stages` goes first.
    """
    stages = collect_stages(targets)
    cached_stages = {stage for stage in stages if stage.is_cached()}
    logged_count = len(stages) if log_cached else len(stages) - len(cached_stages)
    priorities = {stage: index for index, stage in enumerate(stages)}
    sorter = TopologicalSorter({stage: stage.dependencies for stage in stages})
    sorter.prepare()
    ready_stages: list[Stage] = []
    running_stages: dict[Future[None], Stage] = {}
    started_count = 0

    @functools.cache
    def get_concurrency_limit(stage: Stage) -> int:
        return max(max_concurrency, stage.compute_max_concurrency(dispatcher))

    def is_startable(stage: Stage) -> bool:
        if stage in cached_stages:
            return True
        group = [stage, *running_stages.values()]
        return _has_distinct_artifacts(group) and len(group) <= min(
            map(get_concurrency_limit, group)
        )

    while sorter.is_active():
        ready_stages = sorted([*ready_stages, *sorter.get_ready()], key=priorities.__getitem__)
        stage = next(filter(is_startable, ready_stages), None)
        if stage is None:
            for future in wait(running_stages, return_when=FIRST_COMPLETED).done:
                future.result()
                sorter.done(running_stages.pop(future))
            continue
        ready_stages.remove(stage)
        if stage in cached_stages and not log_cached:
            sorter.done(stage)
            continue
        started_count += 1
        label = f"[{started_count}/{logged_count}] {stage.title} ({stage.size_description})"
        if stage in cached_stages:
            log.info("%s: cached", label)
            sorter.done(stage)
        elif get_concurrency_limit(stage) == 1:
            # On the main thread, so that Ctrl-C interrupts the stage itself.
            _run_stage(stage, dispatcher, label)
            sorter.done(stage)
        else:
            task = functools.partial(_run_stage, stage, dispatcher, label)
            running_stages[start_daemon_task(task)] = stage


def _has_distinct_artifacts(stages: Collection[Stage]) -> bool:
    return len({stage.artifact.path for stage in stages}) == len(stages)


def _run_stage(stage: Stage, dispatcher: Dispatcher, label: str) -> None:
    start_time = time.perf_counter()
    with stage.artifact.acquire_lock(stage.title):
        # Another stage or another command may have computed it meanwhile.
        if not stage.artifact.is_complete:
            stage.compute_artifact(dispatcher)
    log.info("%s: %.0f s", label, time.perf_counter() - start_time)
