"""Stages that train the layer-attention model, fit its probes, and interpret the test rows."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dinex.config.job import extract_model_config
from dinex.data.sampling import sample_rows
from dinex.data.schema import Row, Task
from dinex.data.splits import Splits
from dinex.evaluation.schema import LayerResult
from dinex.inference.readability import complete_stored_predictions
from dinex.models.config import LayerAttentionConfig
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.train_stage import TrainingInputs, TrainStage, create_training_setup
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import Shard, create_shards
from dinex.storage.store import Artifact
from dinex.training.label_balance import has_rare_labels
from dinex.training.learning_rates import resolve_layers_rate

if TYPE_CHECKING:
    from dinex.inference.layer_interpreter import LayerInterpreter

SHARD_ROWS = 1024


class LayersTrainStage(TrainStage):
    """Trains on `splits`. `self.context` has the job with its learning rate resolved."""

    def __init__(self, context: RunContext, splits: Splits) -> None:
        section, rows = context.job.layers, splits.rows
        training = resolve_layers_rate(section.training, context.resolve_model(section.model))
        resolved_job = replace(context.job, layers=replace(section, training=training))
        context = replace(context, job=resolved_job)
        self.splits, self.config = splits, extract_model_config(LayerAttentionConfig, section)
        self._depth_cost = section.depth_cost if section.mixing == "attention" else None
        self._is_balanced = section.balance_labels and has_rare_labels(splits.task, rows["train"])
        setup = create_training_setup(context, section.model, training)
        artifact = keys.get_layers_artifact(
            context.store,
            setup,
            splits.task,
            self.config,
            self._depth_cost,
            [
                ((row.strip_annotations(), row.label) for row in split_rows)
                for split_rows in (rows["train"], rows["validation"])
            ],
            is_balanced=self._is_balanced,
        )
        size = f"{len(rows['train']):,} rows"
        super().__init__(context, "Train the layer model", size, artifact, setup)

    def validate_model(self) -> None:
        from dinex.pipeline.stages.preflight import check_layers

        all_rows = list(self.splits.rows.values())
        check_layers(self.setup.source, self.splits.task, self.config, all_rows)

    def create_training_inputs(self) -> TrainingInputs:
        from dinex.training.tasks import create_layers_task

        create_task = functools.partial(
            create_layers_task,
            task=self.splits.task,
            config=self.config,
            depth_cost=self._depth_cost,
            balance_labels=self._is_balanced,
        )
        rows = self.splits.rows
        return TrainingInputs(create_task, rows["train"], rows["validation"], Row.from_dict)


class LinearProbeStage(MapStage):
    """Fits a linear probe to each layer of `model`, on one shard of training rows."""

    def __init__(self, model: LayersTrainStage) -> None:
        context, self._model = model.context, model
        job = context.job
        rows = sample_rows(model.splits.rows["train"], job.layers.probe_rows, job.data.seed)
        (self.shard,) = create_shards(rows, len(rows))
        artifact = keys.get_linear_probes_artifact(context.store, model.artifact)
        super().__init__(context, "Fit the probes", f"{len(rows):,} rows", artifact, [model])

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return [(self._model.setup.source, "fp32")]

    def iter_shards(self) -> list[Shard]:
        return [self.shard]

    def create_worker_factory(self) -> _ProbeFitterFactory:
        model = self._model
        return _ProbeFitterFactory(model.artifact, model.splits.task, model.config)


class InterpretStage(MapStage):
    """Interprets and probes the test rows of `model`. It creates its `LinearProbeStage`."""

    def __init__(self, model: LayersTrainStage) -> None:
        self._model, self._rows = model, model.splits.rows["test"]
        self._probes = probes = LinearProbeStage(model)
        store = model.context.store
        artifact = keys.get_interpretations_artifact(store, model.artifact, probes.shard.name)
        size = f"{len(self._rows):,} rows"
        super().__init__(model.context, "Interpret", size, artifact, [model, probes])

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return [(self._model.setup.source, "fp32")]

    def iter_shards(self) -> Iterator[Shard]:
        return create_shards(map(Row.strip_annotations, self._rows), SHARD_ROWS)

    def create_worker_factory(self) -> _LayerAnalyzerFactory:
        model, probes = self._model, self._probes
        return _LayerAnalyzerFactory(
            model.artifact, model.splits.task, model.config, probes.artifact, probes.shard.name
        )

    def load_layer_results(self) -> list[LayerResult]:
        """Return what `analyze_layers` gave for each test row."""
        results: list[LayerResult] = list(self.iter_results())
        interpretations = complete_stored_predictions(
            self._rows,
            (result["answer"] for result in results),
            lambda: [self._model.artifact.get_local_model()],
        )
        pairs = zip(results, interpretations, strict=True)
        return [{**result, "answer": interpretation} for result, interpretation in pairs]


@dataclass(frozen=True)
class _InterpreterLoader:
    model: Artifact
    task: Task
    config: LayerAttentionConfig

    def load_interpreter(self, allocation: WorkerAllocation) -> LayerInterpreter:
        from dinex.inference.layer_interpreter import LayerInterpreter

        directory = self.model.get_local_model()
        return LayerInterpreter(directory, self.task, self.config, allocation.device)


class _ProbeFitterFactory(_InterpreterLoader):
    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.evaluation.linear_probes import fit_layer_probes

        return functools.partial(fit_layer_probes, self.load_interpreter(allocation), self.task)


@dataclass(frozen=True)
class _LayerAnalyzerFactory(_InterpreterLoader):
    probes: Artifact
    probe_shard_name: str

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.evaluation.linear_probes import analyze_layers

        probes = self.probes.read_json(self.probe_shard_name)
        return functools.partial(analyze_layers, self.load_interpreter(allocation), probes)
