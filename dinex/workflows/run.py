"""Run a job of any kind."""

from collections.abc import Callable

from dinex.config.job import JobConfig
from dinex.workflows.annotate_job import AnnotateWorkflow
from dinex.workflows.augment_job import AugmentWorkflow
from dinex.workflows.base import Workflow, run_workflow
from dinex.workflows.explain_job import ExplainWorkflow
from dinex.workflows.layers_job import LayersWorkflow

_WORKFLOWS: dict[str, Callable[[JobConfig], Workflow]] = {
    "explain": ExplainWorkflow,
    "layers": LayersWorkflow,
    "augment": AugmentWorkflow,
    "annotate": AnnotateWorkflow,
}


def run_job(job: JobConfig, *, address: str | None = None, dry_run: bool = False) -> str:
    """Run the workflow for `job.kind`. See `run_workflow` for the options and the result."""
    return run_workflow(_WORKFLOWS[job.kind](job), address=address, dry_run=dry_run)
