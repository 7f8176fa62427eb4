"""The example and loss types of all trainable models, and batching by token count."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dinex.heartbeat import mark_progress
from dinex.models.ops.packing import copy_to_device
from dinex.models.ops.thread_pool import map_in_threads

INFERENCE_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


class Sized(Protocol):
    """An input whose cost is measured in tokens."""

    @property
    def token_count(self) -> int:
        """The number of tokens in its forward pass."""


class Example(Sized, Protocol):
    """A training example."""

    @property
    def target_count(self) -> int:
        """The number of terms that it adds to the loss."""


class LossOutput(NamedTuple):
    """The result of a model's forward pass. Only classifiers set the counts."""

    loss: Tensor
    """Summed, not averaged, so that any split into micro-batches gives the same gradient."""
    correct_count: Tensor | None = None
    label_counts: Tensor | None = None
    """Shape (3, label): how many rows have it as their label, as their prediction, and as both."""


def compute_classification_loss(logits: Tensor, label_indices: Sequence[int | None]) -> LossOutput:
    """Return the summed cross-entropy of (row, label) `logits`. No label index may be None."""
    targets = copy_to_device(label_indices, logits.device)
    loss = functional.cross_entropy(logits, targets, reduction="sum")
    classes = torch.arange(logits.shape[1], device=logits.device)
    is_label, is_prediction = targets[:, None] == classes, logits.argmax(1, keepdim=True) == classes
    label_counts = torch.stack([is_label, is_prediction, is_label & is_prediction]).sum(1)
    return LossOutput(loss, label_counts[2].sum(), label_counts)


def bucket_by_length(examples: Sequence[Sized], max_tokens: int) -> list[list[int]]:
    """Group indices by similar length. Only a single example may exceed `max_tokens`."""
    buckets: list[list[int]] = []
    token_count = max_tokens
    for index in sorted(range(len(examples)), key=lambda index: -examples[index].token_count):
        token_count += examples[index].token_count
        if token_count > max_tokens:
            buckets.append([])
            token_count = examples[index].token_count
        buckets[-1].append(index)
    return buckets


def run_batched[Input: Sized, Result](
    run_batch: Callable[[list[Input]], Sequence[Result]],
    examples: Sequence[Input],
    device: str,
    budget_divisor: int = 1,
    *,
    reentrant: bool = True,
) -> list[Result]:
    """Apply `run_batch` to length buckets of `examples`, and return the results in input order.

    The token budget of `device` is divided by `budget_divisor`, for models that pad.
    With `reentrant=False`, `run_batch` is never called concurrently.
    """

    def run_indices(indices: list[int]) -> Sequence[Result]:
        mark_progress()
        return run_batch([examples[index] for index in indices])

    batches = bucket_by_length(examples, INFERENCE_BATCH_TOKENS[device] // budget_divisor)
    batch_results = map_in_threads(run_indices, batches, concurrent=reentrant and device == "cpu")
    results = dict(zip(chain(*batches), chain(*batch_results), strict=True))
    return [results[index] for index in range(len(examples))]


def pad_sequences(
    sequences: Sequence[Sequence[int]],
    padding_id: int,
    device: str | torch.device,
    side: str = "right",
) -> tuple[Tensor, Tensor]:
    """Return `sequences` padded with `padding_id` on `side`, and the attention mask."""
    padded_batch = pad_sequence(
        [torch.tensor(sequence) for sequence in sequences], True, -1, side
    ).to(device)
    return padded_batch.where(padded_batch >= 0, padding_id), (padded_batch >= 0).long()
