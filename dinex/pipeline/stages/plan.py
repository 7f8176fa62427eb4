"""The stages of an augment job or an explain job, and the rows that each gets."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from dinex.config.job import extract_model_config
from dinex.data.corpus import Corpus, CorpusEntry
from dinex.data.disk_backed import DiskBackedList, ensure_disk_backed, filter_items
from dinex.data.sampling import split_by_group
from dinex.data.schema import Row
from dinex.data.sources.registry import SPLITS, Split
from dinex.data.splits import Splits
from dinex.errors import InputError
from dinex.models.config import PredictorConfig
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.augmentation import AugmentationStage
from dinex.pipeline.stages.defaults import resolve_entailment_precision, resolve_explain_job
from dinex.pipeline.stages.entailment import HeadFitStage, create_head_stage
from dinex.pipeline.stages.explain import ExplainStage
from dinex.pipeline.stages.generator import FinetunedExplainStage, GeneratorInputs
from dinex.pipeline.stages.predict import PredictStage
from dinex.pipeline.stages.predictor import PredictorTrainStage
from dinex.pipeline.stages.predictor_inputs import NO_EXPLANATION_MESSAGE, PredictorInputs
from dinex.pipeline.stages.prompted_generator import PromptedExplainStage
from dinex.pipeline.stages.review import ReviewStage
from dinex.pipeline.stages.rewrite import RewriteStage
from dinex.pipeline.stages.rewrite_methods import REWRITE_METHODS
from dinex.pipeline.stages.sss import SssStage


class ExplainPlan:
    """The graph of an explain job, which ends in `targets`. Creating it runs nothing.

    `self.context` has the job with its defaults resolved.
    """

    def __init__(self, context: RunContext, splits: Splits) -> None:
        self.context = context = replace(context, job=resolve_explain_job(context))
        self.splits, section = splits, context.job.predictor
        self.augmentations: dict[str, AugmentationStage] = {}
        self.explain_stage: ExplainStage | None = None
        rows: dict[Split, Sequence[Row]] = dict(splits.rows.items())
        if section.explanations == "generated":
            self.explain_stage = self._create_explain_stage()
            rows.update(self.explain_stage.rows_to_explain)
        config = extract_model_config(PredictorConfig, section)
        inputs = PredictorInputs(splits.task, config, rows, self.explain_stage)
        self.predictor: PredictorTrainStage | HeadFitStage
        if section.kind == "entailment":
            source = context.resolve_model(str(section.model))
            self.predictor = create_head_stage(context, inputs, source, is_checker=False)
        else:
            self.predictor = PredictorTrainStage(context, inputs, "Train the predictor")
        self.predict_stage = PredictStage(context, self.predictor, "Predict")

    @property
    def targets(self) -> list[Stage]:
        """A study needs only `predict_stage`, and never creates the others."""
        return list(filter(None, (self.predict_stage, self.review_stage, self.baseline_stage)))

    @functools.cached_property
    def review_stage(self) -> ReviewStage | None:
        context, check_model = self.context, self.context.job.check.model
        if not self.explain_stage:
            return None
        if isinstance(self.predictor, HeadFitStage):
            return ReviewStage(context, self.predict_stage, self.explain_stage, self.predictor)
        if not check_model:
            return None
        config = PredictorConfig(
            "entailment", precision=resolve_entailment_precision(context, None)
        )
        inputs = PredictorInputs(self.splits.task, config, self.splits.rows)
        source = context.resolve_model(check_model)
        checker = create_head_stage(context, inputs, source, is_checker=True)
        return ReviewStage(context, self.predict_stage, self.explain_stage, checker)

    @functools.cached_property
    def baseline_stage(self) -> PredictStage | None:
        """Predicts with a fine-tuned predictor that has all training rows and no explanations."""
        job, section = self.context.job, self.context.job.predictor
        if not section.baseline or section.kind == "entailment" or section.explanations == "none":
            return None
        section = replace(
            section,
            kind="bp" if section.kind == "nile" else section.kind,
            explanations="none",
            shuffle_explanations=False,
            calibrate=False,
            target_accuracy=None,
        )
        context = replace(self.context, job=replace(job, predictor=section))
        config = extract_model_config(PredictorConfig, section)
        inputs = PredictorInputs(self.splits.task, config, self.splits.rows)
        predictor = PredictorTrainStage(context, inputs, "Train the no-explanation baseline")
        return PredictStage(context, predictor, "Predict without explanations")

    @property
    def train_stages(self) -> dict[str, Stage]:
        """By the name that each model has in the metrics."""
        stages: dict[str, Stage] = {}
        if isinstance(sss_stage := self.augmentations.get("sss"), SssStage):
            stages["scorer"] = sss_stage.scorer
        if self.explain_stage:
            stages.update(self.explain_stage.generators)
        return stages | {"predictor": self.predictor}

    def _create_explain_stage(self) -> ExplainStage:
        context, job, splits = self.context, self.context.job, self.splits
        if not any(row.explanation for row in splits.rows["train"]):
            raise InputError(NO_EXPLANATION_MESSAGE)
        # An entailment predictor learns from gold explanations.
        explained_splits = SPLITS[1:] if job.predictor.kind == "entailment" else SPLITS
        if job.generator.mode == "prompt":
            return PromptedExplainStage(context, splits.task, splits.rows, explained_splits)
        rows = {split: splits.rows[split] for split in explained_splits}
        generator_fraction = job.generator.share if "train" in rows else 1
        generator_rows, predictor_rows = split_training_rows(
            splits.rows["train"], generator_fraction, job.seed
        )
        if "train" in rows:
            rows["train"] = predictor_rows
        inputs = GeneratorInputs(context, splits.task, generator_rows, rows)
        if job.augment.methods:
            self.augmentations = create_augmentation_stages(
                context,
                inputs.corpus,
                lambda: Corpus(map(CorpusEntry, splits.rows["train"]), job.seed),
            )
        return FinetunedExplainStage(context, inputs, self.augmentations)


def create_augmentation_stages(
    context: RunContext, corpus: Corpus, get_main_corpus: Callable[[], Corpus]
) -> dict[str, AugmentationStage]:
    """Return the last stage of each of the job's methods.

    `corpus` is rewritten, and sets the caps. SSS's scorer learns from `get_main_corpus()`.
    """
    job, row_count = context.job, corpus.explained_row_count
    stages: dict[str, AugmentationStage] = {}
    if "sss" in job.augment.methods:
        # A study's trials share it, since reading the extra corpora is slow.
        stages["sss"] = context.get_or_create(
            ("sss", job.data, job.seed, job.augment.sss, row_count),
            lambda: SssStage(context, get_main_corpus(), row_count),
        )
    for method in REWRITE_METHODS:
        if method in job.augment.methods:
            stages[method] = RewriteStage(context, method, corpus)
    return stages


def split_training_rows(
    rows: Sequence[Row], generator_fraction: float, seed: int
) -> tuple[DiskBackedList[Row], DiskBackedList[Row]]:
    """Return the generators' rows and the predictor's.

    A generator repeats the gold explanations that it was trained on, and a predictor trained on
    those would rely on text that it never gets again. So the two share no context, unless
    `generator_fraction` is 1.
    """
    if generator_fraction == 1:
        return filter_items(rows, lambda row: row.explanation), ensure_disk_backed(rows)
    row_count = round(generator_fraction * len(rows))
    generator_rows, predictor_rows = split_by_group(
        rows, row_count, (seed, "generator"), lambda row: row.explanation
    )
    return filter_items(generator_rows, lambda row: row.explanation), predictor_rows
