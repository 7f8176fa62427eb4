"""What the commands that apply a saved model to a file have in common."""

import functools
import importlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager

from dinex.config.job import JobConfig
from dinex.config.loader import create_inference_job
from dinex.data.parsing.notices import describe_reading
from dinex.data.parsing.reader import Reader
from dinex.data.sampling import iter_chunks
from dinex.data.schema import Row
from dinex.data.splits import DataConfig
from dinex.inference.schema import get_supplied_explanations
from dinex.models.model_directory import ModelDirectory
from dinex.pipeline.context import RunContext
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.batch_inference import SHARD_ROWS, BatchInferenceStage, InferenceRequest
from dinex.runtime.cluster import Cluster
from dinex.runtime.executors.selection import JobSize
from dinex.runtime.threads import start_daemon_task
from dinex.storage.filesystem import append_path_suffix, remove_if_empty, remove_path
from dinex.storage.garbage_collection import collect_garbage
from dinex.storage.store import ArtifactStore
from dinex.workflows.base import Workflow
from dinex.workflows.job_outputs import expand_local_paths
from dinex.workflows.output_layout import Output

log = logging.getLogger(__name__)

_PARTIAL_STORE_SUFFIX = ".partial"
_PARTIAL_STORE_LOCK = ".dinex-partial-lock"
_SMALL_MODEL_SECONDS = 0.1


class InferenceWorkflow(Workflow):
    """Applies `model`, opened from `request.model`, to the rows of `data.train`.

    A subclass reads those rows, and passes them to `_set_rows`.
    """

    def __init__(
        self,
        job: JobConfig,
        output: Output,
        request: InferenceRequest,
        model: ModelDirectory,
        data: DataConfig,
    ) -> None:
        inputs = (data.train, data.explanations.train, request.model, job.store)
        super().__init__(job, output, expand_local_paths(filter(None, inputs)))
        self._request, self._model = request, model

    def create_stages(self, context: RunContext) -> Sequence[Stage]:
        self._stage = BatchInferenceStage(context, self._request, self._model, self._rows)
        return [self._stage]

    @contextmanager
    def open_store(self, cluster: Cluster) -> Iterator[str]:
        """Unless the user names a store, its shards last only until the output is published."""
        job = self.job
        if job.store != append_path_suffix(job.output, _PARTIAL_STORE_SUFFIX):
            # A store of the user's own asks for Ray, whose watchdog suits long runs.
            self.job_size = None
            yield job.store
        elif self.job_size and self.job_size.is_small(job.resources, cluster.address):
            self.is_resumable = False
            with tempfile.TemporaryDirectory(prefix="dinex-") as temporary_directory:
                yield temporary_directory
        else:
            # One command at a time, since each deletes the store when it has published.
            with self.output.acquire_lock(_PARTIAL_STORE_LOCK):
                yield job.store
                _remove_partial_store(ArtifactStore.from_location(job.store))

    def _set_rows(self, rows: Sequence[Row], reader: Reader) -> None:
        """Log what `reader` skipped, and reject a row that lacks an explanation that it needs."""
        for line in describe_reading(reader):
            log.info("%s", line)
        for chunk in iter_chunks(rows, SHARD_ROWS):
            get_supplied_explanations(self._model.manifest, chunk, self._request.options)
        self._rows, self.job_size = rows, JobSize(self._request.kind, len(rows))


def create_job_for_output(output: str, overrides: Sequence[str]) -> JobConfig:
    """Return a job whose store is next to `output`, unless `overrides` name another."""
    store = append_path_suffix(output, _PARTIAL_STORE_SUFFIX)
    return create_inference_job(output, store, overrides)


def open_model_directory(location: str) -> ModelDirectory:
    """Import torch while a large model's files are hashed, which takes about as long."""
    opening = start_daemon_task(functools.partial(ModelDirectory.from_location, location))
    if not wait([opening], _SMALL_MODEL_SECONDS).done:
        importlib.import_module("torch")
    return opening.result()


def _remove_partial_store(store: ArtifactStore) -> None:
    """Keep the store if it holds any other command's artifacts."""
    kept, _ = collect_garbage(store, lambda usage: usage.name.startswith(("answers-", "probes-")))
    if not kept:
        remove_path(store.filesystem, store.artifacts_path)
        remove_if_empty(store.filesystem, store.root)
