"""A stage that applies a saved model to the rows of a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dinex.data.schema import Row
from dinex.engines.config import EngineConfig, check_precision
from dinex.engines.saved_generator import select_engine
from dinex.inference.output_rows import create_output_row
from dinex.inference.readability import complete_stored_predictions
from dinex.inference.schema import (
    AnyPrediction,
    InferenceOptions,
    is_explanation_supplied,
)
from dinex.models.config import WeightLayout
from dinex.models.manifest import PREDICTOR_DIRECTORY, ModelKind
from dinex.models.model_directory import ModelDirectory
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.executors.selection import JobSize
from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.shards import Shard, create_shards

SHARD_ROWS = 256
_TITLES = {"explain": "Predict", "interpret": "Interpret"}


@dataclass(frozen=True)
class InferenceRequest:
    """What the user asked of the model directory at the location `model`."""

    kind: ModelKind
    model: str
    options: InferenceOptions = InferenceOptions()
    engine: str = "auto"
    precision: str | None = None
    """By default, the one that the model was trained with."""


@dataclass(frozen=True)
class SavedModel:
    """How a worker finds the model directory that the driver opened."""

    location: str
    hash: str

    def open_directory(self) -> ModelDirectory:
        return ModelDirectory.from_location(self.location, self.hash)

    def get_predictor_directory(self) -> Path:
        return self.open_directory().root / PREDICTOR_DIRECTORY


class BatchInferenceStage(MapStage):
    """Predicts or interprets `rows` with `model`, which was opened from `request.model`."""

    def __init__(
        self,
        context: RunContext,
        request: InferenceRequest,
        model: ModelDirectory,
        rows: Sequence[Row],
    ) -> None:
        self._request, self._model, self.rows = request, model, rows
        self.saved_model = SavedModel(model.location, model.hash)
        hardware = context.cluster.hardware
        self._engine = select_engine(model, request.engine, request.precision, hardware)
        artifact = keys.get_inference_artifact(
            context.store, model.hash, request.options, self._engine
        )
        super().__init__(context, _TITLES[request.kind], f"{len(rows):,} rows", artifact)

    def list_local_directories(self) -> Sequence[str]:
        return () if self._model.remote_location else [self.saved_model.location]

    def get_resource_request(self) -> ResourceRequest:
        if self._engine and self._engine.name == "vllm":
            gpu_count = self.context.job.resources.tensor_parallel
            return ResourceRequest(gpu_count=gpu_count, max_concurrent_shards=2)
        return ResourceRequest()

    def iter_shards(self) -> Iterator[Shard]:
        if is_explanation_supplied(self._model.manifest, self._request.options):
            return create_shards(self.rows, SHARD_ROWS)
        return create_shards(map(Row.strip_annotations, self.rows), SHARD_ROWS)

    def create_worker_factory(self) -> _ModelFactory:
        job_size = JobSize(self._request.kind, len(self.rows))
        layout = WeightLayout.FEW_ROWS if job_size.prefers_mapped_weights else WeightLayout.ANY
        return _ModelFactory(self.saved_model, self._engine, self._request.options, layout)

    def iter_predictions(self) -> Iterator[AnyPrediction]:
        """Return the output row for each of `rows`."""
        model, options = self._model, self._request.options
        predictions: Iterator[AnyPrediction] = complete_stored_predictions(
            self.rows,
            self.iter_results(),
            lambda: [model.root / name for name in model.manifest.get_network_directories()[:2]],
        )
        for row, prediction in zip(self.rows, predictions, strict=True):
            yield create_output_row(row, prediction, model.manifest, model.hash, options)


@dataclass(frozen=True)
class _ModelFactory:
    saved_model: SavedModel
    engine: EngineConfig | None
    options: InferenceOptions
    weight_layout: WeightLayout

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.inference.model import Model

        directory = self.saved_model.open_directory()
        name, precision = "auto", None
        if self.engine:
            check_precision(self.engine)
            name, precision = self.engine.name, self.engine.precision
        model = Model(
            directory,
            name,
            precision,
            allocation.device,
            self.weight_layout,
            gpu_count=allocation.gpu_count,
            worker_count=allocation.worker_count,
        )
        return lambda rows: model.predict_batch(list(map(Row.from_dict, rows)), self.options)
