"""A training run's progress and metric history."""

import math
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dinex.storage.store import Artifact

TENSORBOARD_FILE = "tensorboard/events.out.tfevents.dinex"
_MAX_CURVE_POINTS = 200


@dataclass
class TrainerState:
    """The state that resuming requires, besides the weights and AdamW's moments.

    The learning rate and the position in the data both follow from the step count.
    """

    steps: list[dict[str, float]] = field(default_factory=list)
    """Each step's loss, learning rate, tokens per second and timestamp."""
    epochs: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    """1-based, or 0 before the first epoch ends."""
    seconds: float = 0.0
    resumed_at: list[int] = field(default_factory=list)

    def add_step(self, loss: float, learning_rate: float, tokens_per_second: float) -> None:
        """Record one optimizer step's metrics with the current time."""
        metrics = {"learning_rate": learning_rate, "tokens_per_second": tokens_per_second}
        self.steps.append({"loss": loss, **metrics, "time": time.time()})

    def add_epoch(self, metrics: dict[str, float]) -> bool:
        """Record an epoch's validation `metrics`, and return whether it is the best so far.

        Epochs are ranked by macro-F1 or accuracy, and then by loss.
        """
        epoch_steps = self.steps[self.epochs[-1]["step"] if self.epochs else 0 :]
        loss = sum(step["loss"] for step in epoch_steps) / len(epoch_steps)
        epoch = len(self.epochs) + 1
        self.epochs.append({"epoch": epoch, "step": len(self.steps), "loss": loss, **metrics})
        if epoch == 1 or _get_selection_metric(metrics) >= _get_selection_metric(
            self.epochs[self.best_epoch - 1]
        ):
            self.best_epoch = epoch
        return self.best_epoch == epoch

    def create_summary(self) -> dict[str, Any]:
        """Return a summary whose curve has at most 200 points, each the mean of a step window."""
        window_size = math.ceil(len(self.steps) / _MAX_CURVE_POINTS)
        curve = []
        for start in range(0, len(self.steps), window_size):
            window = self.steps[start : start + window_size]
            means = {
                name: sum(step[name] for step in window) / len(window)
                for name in window[0]
                if name != "time"
            }
            curve.append({"step": start + len(window), **means})
        return {
            "steps": len(self.steps),
            "seconds": round(self.seconds, 1),
            "resumed_at": self.resumed_at,
            "best_epoch": self.best_epoch,
            "epochs": self.epochs,
            "curve": curve,
        }

    def write_tensorboard(self, artifact: Artifact) -> None:
        """Rewrite the event file in `artifact`, so it omits steps lost to a worker failure."""
        from tensorboardX import SummaryWriter

        with tempfile.TemporaryDirectory(prefix="dinex-") as temporary_directory:
            with SummaryWriter(temporary_directory) as writer:
                for step, values in enumerate(self.steps, 1):
                    for name in values.keys() - {"time"}:
                        writer.add_scalar(f"train/{name}", values[name], step, values["time"])
                for epoch in self.epochs:
                    for name in epoch.keys() & {"validation_loss", "validation_accuracy"}:
                        writer.add_scalar(name.replace("_", "/"), epoch[name], epoch["step"])
            artifact.upload_file(TENSORBOARD_FILE, next(Path(temporary_directory).iterdir()))


def _get_selection_metric(metrics: dict[str, float]) -> tuple[float, float]:
    # Macro-F1 is measured only on imbalanced labels, where accuracy favours a collapsed model.
    score = metrics.get("validation_macro_f1", metrics.get("validation_accuracy", 0.0))
    return score, -metrics["validation_loss"]
