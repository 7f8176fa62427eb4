"""Do small work in the driver, since Ray would take longer to start than the work does."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dinex.errors import InputError, RunError
from dinex.runtime.executors.base import (
    LOADING_FAILURE,
    SHARD_FAILURE,
    TRAINING_FAILURE,
    MapRequest,
    TrainRequest,
)
from dinex.runtime.failures import format_error
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import process_shard
from dinex.training.context import WorkerContext


@dataclass(frozen=True)
class InProcessExecutor:
    """It has no watchdog, and nothing is restarted. `allocation` selects the device."""

    allocation: WorkerAllocation = WorkerAllocation()

    def run_training(self, request: TrainRequest) -> None:
        _hide_library_progress_bars()
        context = WorkerContext(report_progress=request.show_progress, memory=request.memory)
        with _convert_errors(TRAINING_FAILURE):
            request.function(context)

    def map_shards(self, request: MapRequest) -> Generator[str]:
        if request.resource_request.has_model:
            _hide_library_progress_bars()
        with _convert_errors(LOADING_FAILURE):
            shard_function = request.worker_factory.create_worker(self.allocation)
        for name in request.shard_names:
            with _convert_errors(SHARD_FAILURE):
                process_shard(request.artifact, name, shard_function)
            yield name


@contextmanager
def _convert_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except InputError, RunError:
        raise
    except Exception as error:
        raise RunError(format_error(prefix, error)) from error


def _hide_library_progress_bars() -> None:
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # type: ignore[no-untyped-call]
