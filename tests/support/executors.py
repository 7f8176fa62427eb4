"""Run a job's stages in the test's own process, where real code would start Ray."""

from dinex.runtime.executors import dispatch
from dinex.runtime.executors.in_process import InProcessExecutor


def force_in_process(monkeypatch):
    monkeypatch.setattr(dispatch, "select_executor", lambda *_: InProcessExecutor())
