"""Stages that fine-tune each generator, and then explain every split."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dinex.config.job import extract_model_config
from dinex.data.corpus import Corpus, CorpusEntry
from dinex.data.disk_backed import filter_items
from dinex.data.sampling import sample_rows
from dinex.data.schema import Row, Task
from dinex.data.sources.registry import Split
from dinex.engines.config import EngineConfig, check_precision, resolve_generator_engine
from dinex.errors import InputError
from dinex.inference.explainer import Explainer
from dinex.models.config import GeneratorConfig
from dinex.models.manifest import Manifest
from dinex.models.preprocessing.prompts import check_prompt, get_generator_labels
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.augmentation import AugmentationStage
from dinex.pipeline.stages.explain import ExplainStage
from dinex.pipeline.stages.language_model import SHARD_ROWS
from dinex.pipeline.train_stage import TrainingInputs, TrainStage, create_training_setup
from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.store import Artifact

# A mean over this many rows' tokens is steady enough to select an epoch.
VALIDATION_ROWS = 128


class GeneratorInputs:
    """What all of a job's generator stages share.

    The generators learn from `train_rows`, and explain the splits in `rows_to_explain`.
    """

    def __init__(
        self,
        context: RunContext,
        task: Task,
        train_rows: Sequence[Row],
        rows_to_explain: Mapping[Split, Sequence[Row]],
    ) -> None:
        section = context.job.generator
        self.task, self.train_rows, self.rows_to_explain = task, train_rows, rows_to_explain
        self.config = extract_model_config(GeneratorConfig, section)
        check_prompt(task, self.config)
        self.model_name = str(section.model)
        source, hardware = context.resolve_model(self.model_name), context.cluster.hardware
        precision = None if section.engine.precision == "auto" else section.engine.precision
        self.saved_precision = precision or "fp32"
        model_type = "t5" if source.is_encoder_decoder else source.model_type
        self.engine = resolve_generator_engine(
            section.engine.name, precision, self.saved_precision, model_type, hardware
        )
        if self.engine.name == "vllm" and self.config.layout == "per-label":
            raise InputError(
                "vLLM fills a GPU with one model; use generator.layout=shared, or "
                "generator.engine.name=transformers"
            )
        self._context, self._is_validated = context, False

    @functools.cached_property
    def corpus(self) -> Corpus:
        return Corpus(map(CorpusEntry, self.train_rows), self._context.job.seed)

    def validate_model(self) -> None:
        """Tokenize every prompt, on the first call only."""
        from dinex.pipeline.stages.preflight import check_generator

        if not self._is_validated:
            source = self._context.resolve_model(self.model_name)
            splits = [self.train_rows, *self.rows_to_explain.values()]
            check_generator(source, self.config, splits)
            self._is_validated = True

    def select_rows(self, label: str | None) -> tuple[Sequence[Row], Sequence[Row]]:
        """Return the training and validation rows for `label`, or for all labels if it is None."""
        train, validation = (
            filter_items(rows, lambda row: row.explanation and label in (None, row.label))
            for rows in (self.train_rows, self.rows_to_explain["validation"])
        )
        for split, rows in (("training", train), ("validation", validation)):
            if not rows:
                condition = f" and the label {label!r}" if label else ""
                raise InputError(
                    f"the generator has no {split} row with an explanation{condition}; add some, "
                    "or set predictor.explanations=none"
                )
        return train, sample_rows(validation, VALIDATION_ROWS, self._context.job.data.seed)


class GeneratorTrainStage(TrainStage):
    """Trains the generator for `label`, or the only generator if `label` is None."""

    is_generator = True

    def __init__(
        self,
        context: RunContext,
        inputs: GeneratorInputs,
        label: str | None,
        augmentations: Mapping[str, AugmentationStage],
    ) -> None:
        job = context.job
        self._inputs, self._augmentations = inputs, list(augmentations.values())
        self._train_rows, self._validation_rows = splits = inputs.select_rows(label)
        setup = create_training_setup(context, inputs.model_name, job.generator.training)
        ratios = [
            (stage.artifact, getattr(job.augment, method).ratio)
            for method, stage in augmentations.items()
        ]
        artifact = keys.get_generator_artifact(
            context.store, setup, inputs.config, splits, ratios, job.generator.lora
        )
        title = f"Train the generator for {label}" if label else "Train the generator"
        size = f"{len(self._train_rows):,} rows"
        if augmentations:
            size += " and those added"
        super().__init__(context, title, size, artifact, setup, self._augmentations)
        self.has_adapters = bool(job.generator.lora.rank)

    def validate_model(self) -> None:
        self._inputs.validate_model()

    def create_training_inputs(self) -> TrainingInputs:
        from dinex.training.tasks import create_generator_task

        added_rows = (stage.select_added_rows(self._train_rows) for stage in self._augmentations)
        return TrainingInputs(
            functools.partial(
                create_generator_task,
                config=self._inputs.config,
                lora=self.context.job.generator.lora,
            ),
            itertools.chain(self._train_rows, *added_rows),
            self._validation_rows,
            Row.from_dict,
        )


class FinetunedExplainStage(ExplainStage):
    """Generates the explanations of `inputs.rows_to_explain`. It creates its own dependencies."""

    def __init__(
        self,
        context: RunContext,
        inputs: GeneratorInputs,
        augmentations: Mapping[str, AugmentationStage],
    ) -> None:
        self._inputs = inputs
        if inputs.engine.name in ("static", "vllm"):
            self.shard_rows = SHARD_ROWS[inputs.engine.name]
        generators = {
            name: GeneratorTrainStage(context, inputs, label, augmentations)
            for name, label in get_generator_labels(inputs.task, inputs.config).items()
        }
        stages = list(generators.values())
        untrained_count = sum(not stage.artifact.has_marker for stage in stages)
        for stage in stages:
            stage.peer_count = untrained_count
        artifact = keys.get_explanations_artifact(
            context.store,
            [stage.artifact for stage in stages],
            inputs.task,
            inputs.config,
            inputs.engine,
        )
        super().__init__(context, artifact, inputs.config, inputs.rows_to_explain, generators)

    def validate_inputs(self) -> None:
        self._inputs.validate_model()

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        precision = self._inputs.engine.precision
        return [(stage.setup.source, precision) for stage in self.generators.values()]

    def get_resource_request(self) -> ResourceRequest:
        # vLLM gets a Ray Data actor, since its processes must end with the stage.
        is_vllm = self._inputs.engine.name == "vllm"
        return ResourceRequest(max_concurrent_shards=2 if is_vllm else 1)

    def create_explainer_factory(self) -> _ExplainerFactory:
        artifacts = {name: stage.artifact for name, stage in self.generators.items()}
        inputs = self._inputs
        return _ExplainerFactory(artifacts, inputs.task, inputs.config, inputs.engine)

    def export_generators(self, directory: Path, manifest: Manifest) -> Manifest:
        for name, stage in self.generators.items():
            stage.artifact.copy_model(directory / name)
        precision = self._inputs.saved_precision
        return replace(manifest, generator=self.config, generation_precision=precision)


@dataclass(frozen=True)
class _ExplainerFactory:
    generators: Mapping[str, Artifact]
    task: Task
    config: GeneratorConfig
    engine: EngineConfig

    def create_explainer(self, allocation: WorkerAllocation) -> Explainer:
        from dinex.inference.finetuned_explainer import FinetunedExplainer

        check_precision(self.engine)
        directories = {
            name: artifact.get_local_model() for name, artifact in self.generators.items()
        }
        return FinetunedExplainer(
            directories, self.task, self.config, self.engine, allocation.device
        )
