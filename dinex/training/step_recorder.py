"""Move each step's metrics from the device into the trainer's state."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dinex.errors import RunError
from dinex.models.ops.batching import Example
from dinex.training.context import TrainingProgress, WorkerContext
from dinex.training.state import TrainerState

_GRAPH_FLUSH_STEPS = 16


class _PendingStep(NamedTuple):
    total_loss: Tensor
    gradient_norm: Tensor
    learning_rate: float
    target_count: int
    token_count: int


class StepRecorder:
    """Adds steps to `state`. `start_time` is the `time.perf_counter()` of the run's start.

    Reading a loss waits for the GPU. With CUDA graphs, steps are therefore read in groups, and the
    host prepares the next batches while the GPU computes.
    """

    def __init__(
        self, state: TrainerState, step_count: int, start_time: float, worker: WorkerContext
    ) -> None:
        self._state, self._step_count, self._worker = state, step_count, worker
        self._start_time, self._last_flush_time = start_time, time.perf_counter()
        self._pending_steps: list[_PendingStep] = []

    def add_step(
        self,
        total_loss: Tensor,
        gradient_norm: Tensor,
        learning_rate: float,
        examples: Sequence[Example],
    ) -> None:
        target_count = sum(example.target_count for example in examples)
        token_count = sum(example.token_count for example in examples)
        self._pending_steps.append(
            _PendingStep(total_loss, gradient_norm, learning_rate, target_count, token_count)
        )
        if not self._worker.memory.cuda_graphs or len(self._pending_steps) >= _GRAPH_FLUSH_STEPS:
            self.flush_steps()

    def flush_steps(self) -> None:
        """Record and report the pending steps. Raise RunError if one has diverged."""
        steps, self._pending_steps = self._pending_steps, []
        if not steps:
            return
        losses = [float(step.total_loss) / step.target_count for step in steps]
        state, now = self._state, time.perf_counter()
        tokens_per_second = sum(step.token_count for step in steps) / (now - self._last_flush_time)
        self._last_flush_time, state.seconds = now, now - self._start_time
        for step, loss in zip(steps, losses, strict=True):
            number = len(state.steps) + 1
            description = f"the loss or its gradient at step {number} of {self._step_count}"
            require_finite(loss + float(step.gradient_norm), description)
            state.add_step(loss, step.learning_rate, tokens_per_second)
            self._worker.report_progress(TrainingProgress(number, self._step_count, loss))


def require_finite(value: float, description: str) -> None:
    if not math.isfinite(value):
        raise RunError(
            f"{description} is {value}, so no model was saved; lower training.learning_rate, "
            "or set training.precision=fp32"
        )
