"""The command `study`: run every trial, then the judge and the reader, and publish one report."""

import dataclasses
import logging
from collections.abc import Sequence

from dinex.errors import InputError
from dinex.pipeline.context import RunContext
from dinex.pipeline.scheduler import collect_stages, run_stages
from dinex.pipeline.stage import Stage
from dinex.pipeline.train_stage import TrainStage
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.memory_estimates import ModelDimensions, estimate_training_bytes
from dinex.runtime.resources import ResourceRequest, divide_resources
from dinex.storage.filesystem import resolve_local_path
from dinex.workflows.base import Workflow, describe_stages, run_workflow
from dinex.workflows.job_files import LoadedStudy
from dinex.workflows.job_outputs import create_study_output, list_job_inputs
from dinex.workflows.study.llm_judge import create_judge_stages
from dinex.workflows.study.llm_reader import create_reader_stages
from dinex.workflows.study.results import publish_study
from dinex.workflows.study.trials import create_trials

log = logging.getLogger(__name__)


def run_study(study: LoadedStudy, *, address: str | None = None, dry_run: bool = False) -> str:
    """See `run_workflow` for the options and the result."""
    return run_workflow(StudyWorkflow(study), address=address, dry_run=dry_run)


class StudyWorkflow(Workflow):
    """All its jobs have the same store and resources, so the first stands for them."""

    def __init__(self, study: LoadedStudy) -> None:
        self._study, self._config = study, study.config
        jobs = [job_variant.job for job_variant in study.job_variants]
        inputs = {location for job in jobs for location in list_job_inputs(job)}
        annotation_files = study.config.judge.sheets
        output = create_study_output(study.config.output, study.source)
        super().__init__(jobs[0], output, [*inputs, *annotation_files])
        for location in annotation_files:
            if not resolve_local_path(location).is_file():
                raise InputError(f"judge.sheets: there is no file {location}")

    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        self._trials = list(create_trials(self._study, context))
        self._judge_stages = create_judge_stages(context, self._config.judge, self._trials)
        self._reader_stages = create_reader_stages(context, self._config.reader, self._trials)
        trial_stages = [trial.last_stage for trial in self._trials]
        return [*trial_stages, *self._judge_stages, *self._reader_stages]

    def describe_plan(self, stages: Sequence[Stage]) -> str:
        stages_by_work: dict[object, Stage] = {}
        for stage in stages:
            stages_by_work.setdefault(stage.work_id, stage)
        distinct_stages = list(stages_by_work.values())
        pending_count = sum(not stage.is_cached() for stage in distinct_stages)
        summary = (
            f"# {len(self._trials)} runs share {len(distinct_stages)} stages, "
            f"of which {pending_count} are to run"
        )
        return "\n".join([*describe_stages(distinct_stages), summary])

    def compute_stages(self, targets: Sequence[Stage], dispatcher: Dispatcher) -> None:
        trial_stages = [trial.last_stage for trial in self._trials]
        run_stages(trial_stages, *self._divide_among_trials(dispatcher), log_cached=False)
        # One at a time and with all resources, since a language model may be far larger than any
        # model that the trials train.
        run_stages([*self._judge_stages, *self._reader_stages], dispatcher, log_cached=False)

    def publish_results(self) -> str:
        return publish_study(
            self._config, self.output, self._trials, self._judge_stages, self._reader_stages
        )

    def _divide_among_trials(self, dispatcher: Dispatcher) -> tuple[Dispatcher, int]:
        """Return a dispatcher with one trial's resources, and the number of concurrent trials."""
        max_concurrency = self._config.at_once
        pending_count = sum(
            not all(stage.is_cached() for stage in collect_stages([trial.last_stage]))
            for trial in self._trials
        )
        if pending_count < 2 or max_concurrency == 1:
            return dispatcher, 1
        cluster, resources = dispatcher.cluster, dispatcher.resources
        use_gpu = cluster.hardware.device == "cuda"
        # On CPUs, concurrent models with a core each do more work than one with all the cores.
        request = ResourceRequest(has_model=use_gpu, gpu_count=resources.tensor_parallel)
        trial_resources, concurrency = divide_resources(
            cluster.nodes,
            resources,
            request,
            use_gpu,
            min(pending_count, max_concurrency or pending_count),
            None if max_concurrency else self._estimate_worker_bytes(dispatcher),
        )
        log.info("%d runs have work left, and %d run concurrently", pending_count, concurrency)
        return dataclasses.replace(dispatcher, resources=trial_resources), concurrency

    def _estimate_worker_bytes(self, dispatcher: Dispatcher) -> float:
        memory = dispatcher.resources.resolve_memory_config(dispatcher.cluster.hardware)
        plans = [trial.plan for trial in self._trials]
        sources = {plan.predictor.source for plan in plans}
        for plan in plans:
            stages = plan.train_stages.values()
            sources.update(stage.setup.source for stage in stages if isinstance(stage, TrainStage))
            if plan.explain_stage:
                sources.update(plan.explain_stage.list_pretrained_models())
        return max(
            estimate_training_bytes(ModelDimensions.from_source(source), memory, 1)
            for source in sources
        )
