"""The stage that fine-tunes a predictor."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dinex.data.disk_backed import DiskBackedList
from dinex.data.sampling import create_derangement
from dinex.data.schema import Row
from dinex.data.sources.registry import Split
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.predictor_inputs import PredictorInputs
from dinex.pipeline.stages.warm_start import has_reusable_head
from dinex.pipeline.train_stage import TrainingInputs, TrainStage, create_training_setup
from dinex.training.label_balance import has_rare_labels

_TRAINING_SPLITS: tuple[Split, ...] = ("train", "validation")


class PredictorTrainStage(TrainStage):
    """Fine-tunes a predictor on `inputs`, with the job's `predictor` section."""

    def __init__(self, context: RunContext, inputs: PredictorInputs, title: str) -> None:
        section, rows, explain_stage = context.job.predictor, inputs.rows, inputs.explain_stage
        self.inputs, self._is_validated = inputs, False
        self._is_balanced = section.balance_labels and has_rare_labels(inputs.task, rows["train"])
        model_section = context.job.generator if section.kind == "direct" else section
        setup = create_training_setup(context, str(model_section.model), model_section.training)
        self.source = setup.source
        self._keeps_head = has_reusable_head(context, setup.source, inputs)
        artifact = keys.get_predictor_artifact(
            context.store,
            setup,
            inputs.task,
            inputs.config,
            section.perturbation,
            explain_stage.artifact if explain_stage else None,
            [
                ((inputs.get_row_identity(row), row.label) for row in rows[split])
                for split in _TRAINING_SPLITS
            ],
            is_shuffled=section.shuffle_explanations,
            is_balanced=self._is_balanced,
            keeps_head=self._keeps_head,
        )
        size = f"{len(rows['train']):,} rows"
        dependencies = [explain_stage] if explain_stage else []
        super().__init__(context, title, size, artifact, setup, dependencies)

    def validate_model(self) -> None:
        from dinex.pipeline.stages.preflight import check_direct, check_predictor

        if self._is_validated:
            return
        explanation_count = int(self.inputs.config.explanations != "none")
        explain_stage = self.inputs.explain_stage
        if explain_stage and explain_stage.config.layout != "single":
            explanation_count = len(self.inputs.task.labels)
        source, splits = self.setup.source, list(self.inputs.rows.values())
        if self.inputs.config.kind == "direct":
            check_direct(source, self.inputs.task, self.inputs.config, splits)
        else:
            check_predictor(source, self.inputs.task, self.inputs.config, explanation_count, splits)
        self._is_validated = True

    def create_training_inputs(self) -> TrainingInputs:
        from dinex.training.tasks import create_direct_task, create_predictor_task

        job = self.context.job
        options: dict[str, Any] = {
            "task": self.inputs.task,
            "config": self.inputs.config,
            "balance_labels": self._is_balanced,
        }
        if self.inputs.config.kind == "direct":
            create_task = functools.partial(create_direct_task, **options)
        else:
            perturbation = job.predictor.perturbation
            create_task = functools.partial(
                create_predictor_task,
                perturbation=perturbation,
                keeps_head=self._keeps_head,
                **options,
            )
        train_items, validation_items = map(self._iter_items, _TRAINING_SPLITS)
        if job.predictor.shuffle_explanations:
            train_items = _shuffle_explanations(train_items, job.seed)
        return TrainingInputs(create_task, train_items, validation_items, _decode_item)

    def _iter_items(self, split: Split) -> Iterator[tuple[Row, Sequence[str]]]:
        return (
            (row, explanations.texts)
            for row, explanations in self.inputs.iter_explained_rows(split)
        )


def _shuffle_explanations(
    items: Iterable[tuple[Row, Sequence[str]]], seed: int
) -> Iterator[tuple[Row, Sequence[str]]]:
    """Give each row another row's explanations."""
    stored_items = DiskBackedList(items)
    donors = stored_items.select_indices(create_derangement(len(stored_items), seed))
    return ((row, texts) for (row, _), (_, texts) in zip(stored_items, donors, strict=True))


def _decode_item(item: Any) -> tuple[Row, Sequence[str]]:
    row, texts = item
    return Row.from_dict(row), texts
