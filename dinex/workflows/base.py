"""The steps that every command with stages shares: plan, validate, run and publish."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from dinex.config.job import JobConfig
from dinex.config.loader import to_yaml
from dinex.pipeline.context import RunContext
from dinex.pipeline.scheduler import collect_stages, run_stages
from dinex.pipeline.stage import Stage
from dinex.pipeline.validation import validate_stages
from dinex.runtime.cluster import Cluster
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.executors.selection import JobSize
from dinex.storage.garbage_collection import pin_artifacts
from dinex.storage.store import ArtifactStore
from dinex.workflows.output_layout import Output
from dinex.workflows.output_ownership import check_output
from dinex.workflows.tracking import check_trackers, start_tracking


class Workflow(ABC):
    """One command's stages and output. `job` gives the store and the resources.

    The constructor rejects an `output` that cannot be replaced, or that holds one of the locations
    `inputs`. A subclass reads its data after that.
    """

    job_size: JobSize | None = None
    """Set by a command that starts no Ray for a small input."""
    is_resumable = True

    def __init__(self, job: JobConfig, output: Output, inputs: Sequence[str]) -> None:
        check_output(output, inputs)
        self.job, self.output = job, output

    def create_prerequisites(self, context: RunContext) -> Sequence[Stage]:
        """Return the stages whose results are among the keys of the other stages.

        If they must run, `create_stages` is called before them for the checks, and again after.
        """
        return ()

    @abstractmethod
    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        """Return the targets of the graph. This may replace `job` with a more resolved one."""

    @abstractmethod
    def publish_results(self) -> str:
        """Write the output from the completed stages, and return the text for the user."""

    @contextmanager
    def open_store(self, cluster: Cluster) -> Iterator[str]:
        """Yield the location of the store. The block ends after the results are published."""
        yield self.job.store

    def describe_plan(self, stages: Sequence[Stage]) -> str:
        """Return what a dry run prints."""
        return "\n".join([*describe_stages(stages), "", to_yaml(self.job).rstrip()])

    def compute_stages(self, targets: Sequence[Stage], dispatcher: Dispatcher) -> None:
        run_stages(targets, dispatcher)


def run_workflow(workflow: Workflow, *, address: str | None = None, dry_run: bool = False) -> str:
    """Run `workflow` on the Ray cluster at `address`, or on an embedded one if any is needed.

    Returns the text for the user. A `dry_run` makes every check, and writes nothing.
    """
    with Cluster(workflow.job.resources, address, dry_run=dry_run) as cluster:
        return run_on_cluster(workflow, cluster, dry_run=dry_run)


def run_on_cluster(workflow: Workflow, cluster: Cluster, *, dry_run: bool = False) -> str:
    """`run_workflow` with a connection that the caller owns."""
    with workflow.open_store(cluster) as store_location:
        store = ArtifactStore.from_location(store_location)
        job = dataclasses.replace(workflow.job, store=store_location)
        context = RunContext(job, store, cluster)
        prerequisites = workflow.create_prerequisites(context)
        targets = workflow.create_stages(context)
        stages = collect_stages([*prerequisites, *targets])
        # Before the store is touched, so that a mistake leaves nothing behind.
        validate_stages(stages, context, workflow.output.root_location, dry_run=dry_run)
        check_trackers(job)
        if dry_run:
            return workflow.describe_plan(stages)
        store.create_root()
        with start_tracking(workflow.job) as tracking, ExitStack() as pins:
            dispatcher = Dispatcher(
                cluster, job.resources, workflow.job_size, workflow.is_resumable, tracking.log_step
            )
            pins.enter_context(pin_artifacts(store))
            if not all(stage.is_cached() for stage in prerequisites):
                run_stages(prerequisites, dispatcher)
                targets = workflow.create_stages(context)
                validate_stages(
                    collect_stages(targets), context, workflow.output.root_location, dry_run=False
                )
                pins.enter_context(pin_artifacts(store))
            workflow.compute_stages(targets, dispatcher)
            summary = workflow.publish_results()
            tracking.log_results(workflow.output)
            return summary


def describe_stages(stages: Sequence[Stage]) -> list[str]:
    """Return a YAML comment for each stage, and another with its resources if it must run."""
    lines = []
    for stage in stages:
        label = f"{stage.title} ({stage.size_description})"
        if stage.is_cached():
            lines.append(f"# cached: {label}")
        else:
            lines += [f"# to run: {label}", f"#     {stage.describe_resources()}"]
    return lines
