"""A stage that trains one model."""

import dataclasses
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dinex.data.disk_backed import DiskBackedList
from dinex.errors import DeviceMemoryError
from dinex.heartbeat import heartbeat
from dinex.models.sources import ModelSource
from dinex.pipeline.context import RunContext
from dinex.pipeline.keys import TrainingSetup
from dinex.pipeline.stage import Stage
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.failures import summarize_error
from dinex.runtime.memory_estimates import describe_training_resources
from dinex.runtime.resources import (
    TRAINING_REQUEST,
    Node,
    ResourceRequest,
    ResourcesConfig,
    compute_allocation,
    divide_resources,
)
from dinex.storage.store import Artifact
from dinex.training.config import TrainingConfig
from dinex.training.context import WorkerContext

if TYPE_CHECKING:
    from dinex.training.loop import TrainingTask

_ROWS_DIRECTORY = "rows"


@dataclass(frozen=True)
class TrainingInputs:
    """The items reach the workers through the store, so that no process holds them all."""

    create_task: Callable[[Path, Sequence[Any], Sequence[Any]], TrainingTask[Any]]
    """Takes the pretrained model's directory, and the training and validation items."""
    train: Iterable[object]
    validation: Iterable[object]
    decode_item: Callable[[Any], object]
    """Restores an item from its JSON form."""


def create_training_setup(context: RunContext, model: str, config: TrainingConfig) -> TrainingSetup:
    """Resolve the name `model`, and the precision in `config`, for the job in `context`."""
    resolved_config = config.resolve_defaults(context.cluster.hardware)
    return TrainingSetup(context.resolve_model(model), resolved_config, context.job.seed)


class TrainStage(Stage):
    """Fine-tunes `setup.source`, and saves the result in the artifact's `model/` directory."""

    is_encoder_frozen = False
    is_generator = has_adapters = False
    peer_count = 1
    """The number of untrained models, including this one, that may train concurrently."""

    def __init__(
        self,
        context: RunContext,
        title: str,
        size_description: str,
        artifact: Artifact,
        setup: TrainingSetup,
        dependencies: Sequence[Stage] = (),
    ) -> None:
        super().__init__(context, title, size_description, artifact, dependencies)
        self.setup = setup

    @abstractmethod
    def validate_model(self) -> None:
        """Raise InputError if the pretrained model does not suit the task or its rows."""

    @abstractmethod
    def create_training_inputs(self) -> TrainingInputs:
        """Called in the driver, once the dependencies are complete."""

    def validate_inputs(self) -> None:
        from dinex.pipeline.stages.preflight import check_trainable

        memory = self.context.job.resources.resolve_memory_config(self.context.cluster.hardware)
        self._validate_worker_count()
        self.validate_model()
        check_trainable(
            self.setup.source, memory, frozen=self.is_encoder_frozen, is_generator=self.is_generator
        )

    def describe_resources(self) -> str:
        resources, hardware = self.context.job.resources, self.context.cluster.hardware
        return describe_training_resources(
            self.setup.source,
            resources,
            hardware,
            frozen=self.is_encoder_frozen,
            has_adapters=self.has_adapters,
        )

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        return [self.setup.source]

    def compute_max_concurrency(self, dispatcher: Dispatcher) -> int:
        return self._divide_among_peers(dispatcher)[1]

    def compute_artifact(self, dispatcher: Dispatcher) -> None:
        from dinex.training.checkpoints import discard_corrupt_checkpoints

        resources, _ = self._divide_among_peers(dispatcher)
        inputs = self.create_training_inputs()
        rows_directory = self.artifact.get_subdirectory(_ROWS_DIRECTORY)
        rows_directory.write_lines("train.jsonl", inputs.train)
        rows_directory.write_lines("validation.jsonl", inputs.validation)
        # Workers do this too, but the user does not see their logs.
        discard_corrupt_checkpoints(self.artifact)
        function = _TrainFunction(
            self.artifact,
            self.setup,
            inputs.create_task,
            inputs.decode_item,
            resources.checkpoint_steps,
        )
        dispatcher = dataclasses.replace(dispatcher, resources=resources)
        dispatcher.run_training(self.title, self.artifact, function)

    def _divide_among_peers(self, dispatcher: Dispatcher) -> tuple[ResourcesConfig, int]:
        if self.peer_count <= 1:
            return dispatcher.resources, 1
        cluster = dispatcher.cluster
        use_gpu = cluster.hardware.device == "cuda"
        return divide_resources(
            cluster.nodes, dispatcher.resources, ResourceRequest(), use_gpu, self.peer_count
        )

    def _validate_worker_count(self) -> None:
        """Raise InputError if `resources.workers` cannot be scheduled. Start no embedded Ray."""
        cluster, resources = self.context.cluster, self.context.job.resources
        use_gpu = cluster.hardware.device == "cuda"
        if cluster.address:
            compute_allocation(cluster.nodes, resources, TRAINING_REQUEST, use_gpu)
        elif not use_gpu:
            node = Node(cpu_count=resources.cpus or os.process_cpu_count() or 1)
            compute_allocation([node], resources, TRAINING_REQUEST, use_gpu)


@dataclass(frozen=True)
class _TrainFunction:
    """What each worker runs."""

    artifact: Artifact
    setup: TrainingSetup
    create_task: Callable[[Path, Sequence[Any], Sequence[Any]], TrainingTask[Any]]
    decode_item: Callable[[Any], object]
    checkpoint_steps: int | None

    def __call__(self, worker: WorkerContext) -> None:
        artifact, setup = self.artifact, self.setup
        with heartbeat.extend_timeout():
            import torch

            from dinex.models.preprocessing.tokenizer import Tokenizer
            from dinex.training.checkpoints import CHECKPOINT_DIRECTORY, CheckpointManager
            from dinex.training.loop import train_model

            # The previous attempt may have lost its worker after it wrote the completion marker.
            if artifact.is_complete:
                return
            pretrained_directory = setup.source.fetch_files()
            train_items, validation_items = map(self._read_items, ("train", "validation"))
            torch.manual_seed(setup.seed)
            task = self.create_task(pretrained_directory, train_items, validation_items)
        checkpoints = CheckpointManager(artifact, worker, self.checkpoint_steps)
        try:
            state = train_model(task, setup.config, setup.seed, worker, checkpoints)
        except torch.OutOfMemoryError as error:
            raise DeviceMemoryError(f"a GPU is out of memory: {summarize_error(error)}") from None
        if worker.rank != 0:
            return
        with heartbeat.extend_timeout():
            with artifact.open_model_writer() as model_directory:
                task.model.save_weights(model_directory)
                Tokenizer(pretrained_directory).save_files(model_directory)
            state.write_tensorboard(artifact)
            summary = {
                "rows": len(task.train),
                "precision": setup.config.precision,
                "workers": worker.world_size,
                "zero": worker.memory.zero,
            }
            artifact.mark_complete(summary | state.create_summary())
            for name in (CHECKPOINT_DIRECTORY, _ROWS_DIRECTORY):
                artifact.get_subdirectory(name).remove_all()

    def _read_items(self, split: str) -> Sequence[Any]:
        values = self.artifact.read_lines(f"{_ROWS_DIRECTORY}/{split}.jsonl")
        return DiskBackedList(map(self.decode_item, values))
