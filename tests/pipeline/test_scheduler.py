import logging
import threading

import pytest

from dinex.config.job import JobConfig
from dinex.errors import RunError
from dinex.pipeline.context import RunContext
from dinex.pipeline.scheduler import run_stages
from dinex.pipeline.stage import Stage
from dinex.storage.store import ArtifactStore


class RecordingStage(Stage):
    """Appends its title to `events` when it starts, then calls `action` and completes."""

    def __init__(self, context, events, title, dependencies=(), *, key=None, action=None, limit=1):
        artifact = context.store.get_artifact("test", key or title)
        super().__init__(context, title, "1 rows", artifact, dependencies)
        self._events, self._action, self._limit = events, action, limit

    def compute_max_concurrency(self, dispatcher):
        return self._limit

    def compute_artifact(self, dispatcher):
        self._events.append(self.title)
        if self._action:
            self._action()
        self.artifact.mark_complete({})


@pytest.fixture
def events():
    return []


@pytest.fixture
def create_stage(tmp_path, events):
    store = ArtifactStore.from_location(str(tmp_path))
    store.create_root()
    context = RunContext(JobConfig(output="output"), store, cluster=None)
    return lambda *arguments, **options: RecordingStage(context, events, *arguments, **options)


def test_stages_run_once_in_dependency_order_and_cached_ones_are_logged(
    create_stage, events, caplog
):
    root = create_stage("root")
    left, right = create_stage("left", [root]), create_stage("right", [root])
    left.artifact.mark_complete({})
    with caplog.at_level(logging.INFO, "dinex"):
        run_stages([create_stage("target", [left, right])], dispatcher=None)
    assert events == ["root", "right", "target"]
    assert "[2/4] left (1 rows): cached" in caplog.messages


def test_stage_with_a_busy_artifact_yields_its_slot_and_is_not_recomputed(create_stage, events):
    barrier = threading.Barrier(2, timeout=10)
    first = create_stage("first", key="shared", action=barrier.wait)
    duplicate = create_stage("duplicate", key="shared")
    other = create_stage("other", action=barrier.wait)
    run_stages([create_stage("last", [first]), duplicate, other], None, max_concurrency=2)
    assert (set(events[:2]), events[2:]) == ({"first", "other"}, ["last"])


def test_stages_that_divide_resources_run_only_with_each_other(create_stage, events):
    barrier = threading.Barrier(2, timeout=10)

    def wait_for_peer():
        barrier.wait()
        events.append("finished")

    peers = [create_stage(f"peer {index}", action=wait_for_peer, limit=3) for index in range(2)]
    run_stages([*peers, create_stage("exclusive")], dispatcher=None)
    assert events[2:] == ["finished", "finished", "exclusive"]


@pytest.mark.parametrize("max_concurrency", [1, 2])
def test_failure_stops_dependent_stages(create_stage, events, max_concurrency):
    def raise_error():
        raise RunError("stage failed")

    target = create_stage("target", [create_stage("failing", action=raise_error)])
    with pytest.raises(RunError, match="stage failed"):
        run_stages([target], None, max_concurrency)
    assert events == ["failing"]
