"""Send a job's parameters, step metrics, final metrics and report to experiment trackers."""

import dataclasses
import importlib.util
import json
import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from dinex.config.job import JobConfig
from dinex.errors import InputError, RunError
from dinex.runtime.failures import summarize_error
from dinex.storage.filesystem import append_path_suffix, resolve_local_path
from dinex.training.context import TrainingProgress
from dinex.workflows.output_layout import METRICS_FILE, Output
from dinex.workflows.run_outputs import get_report_title

log = logging.getLogger(__name__)

_MAX_PARAMETER_CHARACTERS = 500


class _Tracker(Protocol):
    def log_step(self, name: str, progress: TrainingProgress) -> None: ...

    def log_results(self, metrics: dict[str, float], report_path: Path) -> None: ...

    def finish_run(self, *, has_failed: bool) -> None: ...


class _MlflowTracker:
    """MLFLOW_TRACKING_URI selects the server or the store."""

    def __init__(self, module: Any, project: str, name: str, parameters: dict[str, Any]) -> None:
        self._module = module
        module.set_experiment(project)
        self._run_id = module.start_run(run_name=name).info.run_id
        module.log_params(parameters)

    def log_step(self, name: str, progress: TrainingProgress) -> None:
        self._module.log_metric(
            f"{name}/loss", progress.loss, progress.step, synchronous=False, run_id=self._run_id
        )

    def log_results(self, metrics: dict[str, float], report_path: Path) -> None:
        self._module.log_metrics(metrics)
        self._module.log_artifact(str(report_path))

    def finish_run(self, *, has_failed: bool) -> None:
        self._module.flush_async_logging()
        self._module.end_run("FAILED" if has_failed else "FINISHED")


class _WandbTracker:
    """WANDB_API_KEY, WANDB_MODE and wandb's other variables apply."""

    def __init__(self, module: Any, project: str, name: str, parameters: dict[str, Any]) -> None:
        self._module, self._step_names = module, set[str]()
        self._run = module.init(project=project, name=name, config=parameters)

    def log_step(self, name: str, progress: TrainingProgress) -> None:
        if name not in self._step_names:
            # Each model counts its own steps, and wandb's global step cannot decrease.
            self._run.define_metric(f"{name}/loss", step_metric=f"{name}/step")
            self._step_names.add(name)
        self._run.log({f"{name}/loss": progress.loss, f"{name}/step": progress.step})

    def log_results(self, metrics: dict[str, float], report_path: Path) -> None:
        report = self._module.Html(report_path.read_text(encoding="utf-8"), inject=False)
        self._run.log({**metrics, "report": report})

    def finish_run(self, *, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


_TRACKER_CLASSES: dict[str, Callable[..., _Tracker]] = {
    "mlflow": _MlflowTracker,
    "wandb": _WandbTracker,
}


class Tracking:
    """The open runs of a job. A tracker that fails is dropped, and the job continues."""

    def __init__(self) -> None:
        self.trackers: dict[str, _Tracker] = {}
        self._lock = threading.Lock()

    def log_step(self, title: str, progress: TrainingProgress) -> None:
        name = _format_metric_name(title.removeprefix("Train the "))
        self._call_trackers(lambda tracker: tracker.log_step(name, progress))

    def log_results(self, output: Output) -> None:
        """Log the metrics and the report that were published to `output`."""
        if not self.trackers:
            return
        metrics_path, report_path = (
            resolve_local_path(
                append_path_suffix(output.root_location, f"/{output.report_prefix}{name}")
            )
            for name in (METRICS_FILE, "report.html")
        )
        metrics = {
            _format_metric_name(name): value
            for name, value in _flatten_values(json.loads(metrics_path.read_bytes()), "/")
            if type(value) in (int, float)
        }
        self._call_trackers(lambda tracker: tracker.log_results(metrics, report_path))

    def finish_runs(self, *, has_failed: bool) -> None:
        self._call_trackers(lambda tracker: tracker.finish_run(has_failed=has_failed))

    def _call_trackers(self, call: Callable[[_Tracker], None]) -> None:
        with self._lock:
            for name, tracker in list(self.trackers.items()):
                try:
                    call(tracker)
                except Exception as error:
                    log.warning("%s is no longer updated: %s", name, summarize_error(error))
                    del self.trackers[name]


def check_trackers(job: JobConfig) -> None:
    """Raise InputError, which names the extra, if a tracker of `job` is not installed."""
    for name in job.tracking.report_to:
        if not importlib.util.find_spec(name):
            raise InputError(f'tracking.report_to needs the extra {name}: pip install ".[{name}]"')


@contextmanager
def start_tracking(job: JobConfig) -> Iterator[Tracking]:
    """Open a run in each tracker of `job`, and end it with the status of the block."""
    tracking, has_failed = Tracking(), True
    try:
        for name in dict.fromkeys(job.tracking.report_to):
            tracking.trackers[name] = _create_tracker(name, job)
        yield tracking
        has_failed = False
    finally:
        tracking.finish_runs(has_failed=has_failed)


def _create_tracker(name: str, job: JobConfig) -> _Tracker:
    sections = dataclasses.asdict(job)
    sections.pop("source", None)
    parameters = {
        key: value if isinstance(value, int | float) else str(value)[:_MAX_PARAMETER_CHARACTERS]
        for key, value in _flatten_values(sections, ".")
        if value is not None
    }
    parameters = {_format_metric_name(key): value for key, value in parameters.items()}
    run_name = job.tracking.run_name or get_report_title(job.output)
    try:
        module = importlib.import_module(name)
        tracker: _Tracker = _TRACKER_CLASSES[name](
            module, job.tracking.project, run_name, parameters
        )
    except Exception as error:
        raise RunError(f"cannot start a run in {name}: {summarize_error(error)}") from error
    return tracker


def _flatten_values(values: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            for key, item in _flatten_values(value, separator):
                yield f"{name}{separator}{key}", item
        else:
            yield name, value


def _format_metric_name(name: str) -> str:
    """A name can contain a user's label, and MLflow accepts only these characters and no `..`."""
    return re.sub(r"[^\w./-]+|(?<![\w-])[./]|[./](?![\w-])", "_", name)[:250]
