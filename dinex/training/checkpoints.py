"""Save training checkpoints, and resume from them with any world size and ZeRO stage.

A checkpoint stores unsharded tensors in safetensors files, so loading one executes no code.
"""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed

from dinex.heartbeat import heartbeat
from dinex.storage.store import Artifact
from dinex.training.context import WorkerContext
from dinex.training.state import TrainerState
from dinex.training.strategy import MOMENTS, Tensors, TrainingStrategy

CHECKPOINT_DIRECTORY = "checkpoints"
RETAINED_CHECKPOINT_COUNT = 2
DEFAULT_INTERVAL_SECONDS = 600


@dataclass(frozen=True)
class Checkpoint:
    """A saved trainer `state`, with lazy loaders for its tensors and the best epoch's weights."""

    state: TrainerState
    load: Callable[[str], Tensors]
    """Loads "weights", "random", or one of AdamW's `MOMENTS`."""
    load_best: Callable[[], Tensors]


class CheckpointManager:
    """Saves and loads the checkpoints in `artifact`. Every rank must call each method.

    A checkpoint is due every `interval_steps` steps, or if that is None, every
    DEFAULT_INTERVAL_SECONDS.
    """

    def __init__(
        self, artifact: Artifact, worker: WorkerContext, interval_steps: int | None
    ) -> None:
        self._artifact, self._worker, self._interval_steps = artifact, worker, interval_steps
        self._last_save_time = time.monotonic()

    def load_latest(self) -> Checkpoint | None:
        """Return the latest valid checkpoint, or None. Corrupt checkpoints are deleted."""
        with heartbeat.extend_timeout():
            if self._worker.rank == 0:
                discard_corrupt_checkpoints(self._artifact)
            # Rank 0 decides, since another rank's listing of the store could differ.
            latest_step = max(_list_checkpoints(self._artifact, "step"), default=0)
            step = int(_broadcast_from_rank_zero(latest_step, self._worker))
        if not step:
            return None
        checkpoint = self._get_checkpoint("step", step)
        state = TrainerState(**checkpoint.read_summary())
        return Checkpoint(
            state,
            lambda name: _load_tensors(checkpoint, name),
            lambda: _load_tensors(self._get_checkpoint("best", state.best_epoch), "weights"),
        )

    def is_due(self, step: int) -> bool:
        """Whether to save a checkpoint after `step`. All ranks get the same result."""
        if self._interval_steps:
            return step % self._interval_steps == 0
        return bool(
            _broadcast_from_rank_zero(
                time.monotonic() - self._last_save_time > DEFAULT_INTERVAL_SECONDS, self._worker
            )
        )

    def save_checkpoint(
        self, state: TrainerState, strategy: TrainingStrategy, best_weights: Tensors | None
    ) -> None:
        """Save `state`, the tensors of `strategy` and `best_weights`, then prune checkpoints."""
        is_rank_zero = self._worker.rank == 0
        checkpoint = self._get_checkpoint("step", len(state.steps))
        with heartbeat.extend_timeout():
            with checkpoint.open_model_writer() as directory:
                # Sequentially, so that rank 0 holds only one model-sized copy at a time.
                for name in ("random", "weights", *MOMENTS):
                    tensors = self._gather_tensors(name, strategy)
                    if is_rank_zero:
                        save_file(tensors, directory / f"{name}.safetensors")
            if is_rank_zero:
                self._save_best_weights(state.best_epoch, best_weights)
                checkpoint.mark_complete(dataclasses.asdict(state))
                state.write_tensorboard(self._artifact)
                self._prune_checkpoints(state.best_epoch)
            _broadcast_from_rank_zero(0, self._worker)
        self._last_save_time = time.monotonic()

    def _gather_tensors(self, name: str, strategy: TrainingStrategy) -> Tensors:
        if name == "random":
            return _gather_random_states(self._worker)
        return strategy.gather_weights() if name == "weights" else strategy.gather_moment(name)

    def _save_best_weights(self, epoch: int, weights: Tensors | None) -> None:
        best = self._get_checkpoint("best", epoch)
        if weights and not best.has_marker:
            with best.open_model_writer() as directory:
                save_file(weights, directory / "weights.safetensors")
            best.mark_complete({})

    def _prune_checkpoints(self, best_epoch: int) -> None:
        """Delete all but the latest checkpoints and the best weights that they refer to."""
        steps = sorted(_list_checkpoints(self._artifact, "step"))[-RETAINED_CHECKPOINT_COUNT:]
        retained = [self._get_checkpoint("step", step) for step in steps]
        best_epochs = {checkpoint.read_summary()["best_epoch"] for checkpoint in retained}
        retained += [self._get_checkpoint("best", epoch) for epoch in {best_epoch, *best_epochs}]
        retained_paths = {checkpoint.path for checkpoint in retained}
        file_names = self._artifact.get_subdirectory(CHECKPOINT_DIRECTORY).list_files()
        for name in {file_name.partition("/")[0] for file_name in file_names}:
            checkpoint = self._artifact.get_subdirectory(f"{CHECKPOINT_DIRECTORY}/{name}")
            if checkpoint.path not in retained_paths:
                checkpoint.remove_all()

    def _get_checkpoint(self, kind: str, number: int) -> Artifact:
        return self._artifact.get_subdirectory(f"{CHECKPOINT_DIRECTORY}/{kind}-{number}")


def discard_corrupt_checkpoints(artifact: Artifact) -> None:
    """Delete the corrupt checkpoints in `artifact`, so that training resumes from a valid one."""
    for best in _list_checkpoints(artifact, "best").values():
        if best.find_corruption():
            best.remove_all()
    # A best_epoch of 0 means that no epoch had ended.
    best_epochs = {0, *_list_checkpoints(artifact, "best")}
    for checkpoint in _list_checkpoints(artifact, "step").values():
        if (
            checkpoint.find_corruption()
            or checkpoint.read_summary()["best_epoch"] not in best_epochs
        ):
            checkpoint.remove_all()


def _list_checkpoints(artifact: Artifact, kind: str) -> dict[int, Artifact]:
    """Return the checkpoints of `kind`, "step" or "best", that have a marker, by their number."""
    directories = {
        name.partition("/")[0]
        for name in artifact.get_subdirectory(CHECKPOINT_DIRECTORY).list_files()
    }
    checkpoints = {
        int(name.partition("-")[2]): artifact.get_subdirectory(f"{CHECKPOINT_DIRECTORY}/{name}")
        for name in directories
        if name.startswith(f"{kind}-")
    }
    return {
        number: checkpoint for number, checkpoint in checkpoints.items() if checkpoint.has_marker
    }


def restore_random_state(states: Tensors, worker: WorkerContext) -> None:
    """Restore the RNG states of `worker`. A rank that is absent from `states` is unchanged."""
    if (state := states.get(f"cpu-{worker.rank}")) is not None:
        torch.set_rng_state(state.clone())
    if worker.device != "cpu" and (state := states.get(f"cuda-{worker.rank}")) is not None:
        torch.cuda.set_rng_state(state.clone(), worker.device)


def _gather_random_states(worker: WorkerContext) -> Tensors:
    local_states = {"cpu": torch.get_rng_state()}
    if worker.device != "cpu":
        local_states["cuda"] = torch.cuda.get_rng_state(worker.device)
    return {
        f"{device_type}-{rank}": rank_state
        for device_type, state in local_states.items()
        for rank, rank_state in enumerate(_all_gather_tensor(state, worker))
    }


def _all_gather_tensor(tensor: Tensor, worker: WorkerContext) -> list[Tensor]:
    gathered = [tensor.to(worker.device, copy=True) for _ in range(worker.world_size)]
    if worker.world_size > 1:
        distributed.all_gather(gathered, tensor.to(worker.device))
    return [rank_tensor.cpu() for rank_tensor in gathered]


def _broadcast_from_rank_zero(value: int, worker: WorkerContext) -> Tensor:
    """Broadcast `value` from rank 0. This call is a barrier across all ranks."""
    values = torch.tensor([int(value)])
    # A copy from the GPU would wait for its queued work.
    return _all_gather_tensor(values, worker)[0] if worker.world_size > 1 else values


def _load_tensors(checkpoint: Artifact, name: str) -> Tensors:
    return load_file(checkpoint.get_local_model() / f"{name}.safetensors")
