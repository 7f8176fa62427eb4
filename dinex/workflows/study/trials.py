"""A study's trials: one job, variant and seed each, planned so that they share stages."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

from dinex.config.loader import apply_overrides
from dinex.config.study import JobVariant, Study, StudyFaithfulnessConfig
from dinex.data.disk_backed import DiskBackedList, filter_items
from dinex.data.schema import Completion, Row
from dinex.data.splits import Splits, load_splits
from dinex.engines.completions import FailedCompletion
from dinex.errors import InputError
from dinex.evaluation.text_metrics import sample_row_predictions
from dinex.inference.schema import RowPrediction
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.faithfulness import FaithfulnessStage
from dinex.pipeline.stages.plan import ExplainPlan


class Trial:
    """One `seed` of `job_variant` on `splits`. `study_context` is shared by all trials."""

    def __init__(
        self,
        study_context: RunContext,
        job_variant: JobVariant,
        seed: int,
        splits: Splits,
        faithfulness: StudyFaithfulnessConfig,
    ) -> None:
        self.job_variant, self.seed = job_variant, seed
        name, variant = job_variant.name, job_variant.variant
        self.directory = f"{name}/{variant}/seed-{seed}"
        self.is_first_seed = seed == job_variant.seeds[0]
        self.has_explanations = job_variant.job.predictor.explanations != "none"
        # Running the trial's saved job then publishes its model, from the study's own artifacts.
        output = f"runs/{name}-{variant}-{seed}"
        # A study compares the generated explanations as they are, and has baselines of its own.
        changes = {"check.model": None, "check.attempts": 1, "predictor.baseline": False}
        job = apply_overrides(job_variant.job, {"seed": seed, "output": output, **changes})
        context = dataclasses.replace(study_context, job=job, title_prefix=f"{self.directory}: ")
        try:
            self.plan = plan = ExplainPlan(context, splits)
        except InputError as error:
            raise InputError(f"{name}/{variant}: {error}") from error
        self.faithfulness: FaithfulnessStage | None = None
        if variant in faithfulness.variants and self.is_first_seed and self.has_explanations:
            self.faithfulness = FaithfulnessStage(
                plan.predict_stage, splits.task, plan.predictor.inputs.config, faithfulness
            )

    @property
    def last_stage(self) -> Stage:
        return self.faithfulness or self.plan.predict_stage

    @property
    def test_rows(self) -> Sequence[Row]:
        return self.plan.splits.rows["test"]

    @functools.cached_property
    def row_predictions(self) -> DiskBackedList[RowPrediction]:
        predictions = self.plan.predict_stage.iter_predictions()
        return DiskBackedList(zip(self.test_rows, predictions, strict=True))

    def sample_explanations(self, max_rows: int) -> list[tuple[Row, str | None]]:
        """Return labelled test rows with their explanation, which is None for an unreadable row."""
        labelled_rows = filter_items(self.row_predictions, lambda pair: pair[0].label is not None)
        sampled_rows = sample_row_predictions(labelled_rows, max_rows)
        return [(row, prediction["explanation"]) for row, prediction in sampled_rows]


def create_trials(study: Study, context: RunContext) -> Iterator[Trial]:
    """Plan every seed of every job variant. Variants with the same data read it once."""
    for job_variant in study.job_variants:
        data = job_variant.job.data
        splits = context.get_or_create(data, functools.partial(load_splits, data))
        if study.config.split == "validation":
            splits = _replace_test_with_validation(splits)
        if all(row.label is None for row in splits.rows["test"]):
            raise InputError(f"{job_variant.name}: a study needs test rows with labels")
        for seed in job_variant.seeds:
            yield Trial(context, job_variant, seed, splits, study.config.faithfulness)


def select_explaining_trials(trials: Sequence[Trial], variant: str, key: str) -> list[Trial]:
    """Return each job's first trial of `variant`, which the study's `key` named."""
    selected_trials = [
        trial for trial in trials if trial.job_variant.variant == variant and trial.is_first_seed
    ]
    if not all(trial.has_explanations for trial in selected_trials):
        raise InputError(f"{key}: {variant} has no explanations")
    return selected_trials


def group_failed_ids(completions: Iterable[tuple[Row, Completion]]) -> dict[str, list[str]]:
    """Return the ids of the rows that got no completion, for each reason."""
    failed_ids: dict[str, set[str]] = {}
    for row, completion in completions:
        if isinstance(completion, FailedCompletion):
            failed_ids.setdefault(completion.reason, set()).add(row.id)
    return {reason: sorted(row_ids) for reason, row_ids in failed_ids.items()}


def _replace_test_with_validation(splits: Splits) -> Splits:
    rows, counts = dict(splits.rows), dict(splits.counts)
    rows["test"], counts["test"] = rows["validation"], counts["validation"]
    return dataclasses.replace(splits, rows=rows, counts=counts)
