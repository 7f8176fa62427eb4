"""The worker environment that a launcher passes to the training loop."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingProgress:
    """The `loss` of the 1-based `step`, out of `step_count`."""

    step: int
    step_count: int
    loss: float


@dataclass(frozen=True)
class MemoryConfig:
    """Options that trade memory for speed. None of them changes the gradient."""

    micro_batch_tokens: int = 4096
    """The maximum number of tokens in one forward pass."""
    zero: int = 0
    """DeepSpeed's ZeRO stage. At 0 DeepSpeed is not used."""
    offload_optimizer: bool = False
    activation_checkpointing: bool = False
    cuda_graphs: bool = False
    """Pad batches to static shapes, which a GPU replays as graphs. It needs one worker."""


@dataclass(frozen=True)
class WorkerContext:
    """One training process. The default is a single CPU process with no launcher.

    If `world_size` exceeds 1, torch.distributed must be initialized. `report_progress` is called
    after every step.
    """

    rank: int = 0
    world_size: int = 1
    device: str = "cpu"
    report_progress: Callable[[TrainingProgress], None] = lambda _progress: None
    memory: MemoryConfig = MemoryConfig()
