"""The training loop that all models share."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor, distributed, nn

from dinex.data.sampling import iter_chunks
from dinex.heartbeat import heartbeat, mark_progress
from dinex.models.networks.encoder import EncoderModel
from dinex.models.networks.generator_base import GeneratorBase
from dinex.models.ops.batching import Example, bucket_by_length
from dinex.training.checkpoints import CheckpointManager, restore_random_state
from dinex.training.config import TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.deepspeed_strategy import DeepSpeedStrategy
from dinex.training.state import TrainerState
from dinex.training.step_recorder import StepRecorder, require_finite
from dinex.training.strategy import DdpStrategy, Tensors, TrainingStrategy, set_weights

VALIDATION_CHUNK_SIZE = 512


@dataclass(frozen=True)
class NoiseContext:
    """A training batch's 0-based `epoch`, and the `random` generator of its input noise."""

    epoch: int
    random: Random


@dataclass(frozen=True)
class TrainingTask[Item]:
    """A model and its training and validation items. `model(examples)` returns a LossOutput."""

    model: GeneratorBase | EncoderModel
    train: Sequence[Item]
    validation: Sequence[Item]
    build_examples: Callable[[Sequence[Item], NoiseContext | None], Sequence[Example]]
    """Converts items to examples. Validation passes None, which disables noise."""
    epoch_indices: Sequence[int] | None = None
    """Indices into `train` that repeat the items of rare labels. By default each occurs once.

    With these, validation measures macro-F1, which then decides the best epoch.
    """


def train_model[Item](
    task: TrainingTask[Item],
    config: TrainingConfig,
    seed: int,
    worker: WorkerContext,
    checkpoints: CheckpointManager | None = None,
) -> TrainerState:
    """Train `task.model` on `worker`, and leave the best epoch's weights in rank 0's model.

    `seed` determines the batch order, dropout and input noise. With `checkpoints`, training resumes
    from the latest checkpoint and saves new ones.
    """
    torch.manual_seed(Random(f"{seed}:dropout:{worker.rank}").getrandbits(63))
    with heartbeat.extend_timeout():
        strategy, state, best_weights = _initialize_training(task, config, worker, checkpoints)
    epoch_indices = task.epoch_indices or range(len(task.train))
    steps_per_epoch = math.ceil(len(epoch_indices) / config.batch_size)
    step_count = config.epochs * steps_per_epoch
    start_time = time.perf_counter() - state.seconds
    for epoch in range(len(state.epochs), config.epochs):
        task.model.train()
        recorder = StepRecorder(state, step_count, start_time, worker)
        batches = plan_batches(len(epoch_indices), config.batch_size, seed, epoch)
        remaining_batches = itertools.islice(
            batches, len(state.steps) - epoch * steps_per_epoch, None
        )
        for step, indices in enumerate(remaining_batches, len(state.steps) + 1):
            noise = NoiseContext(epoch, Random(f"{seed}:noise:{step - 1}"))
            items = [task.train[epoch_indices[index]] for index in indices]
            examples = task.build_examples(items, noise)
            loss = _accumulate_gradients(strategy, examples, worker)
            learning_rate_scale = compute_learning_rate_scale(step - 1, step_count, config.warmup)
            gradient_norm = strategy.update_weights(learning_rate_scale)
            learning_rate = config.peak_learning_rate * learning_rate_scale
            recorder.add_step(loss, gradient_norm, learning_rate, examples)
            if checkpoints and step < step_count and checkpoints.is_due(step):
                recorder.flush_steps()
                checkpoints.save_checkpoint(state, strategy, best_weights)
        recorder.flush_steps()

        if state.add_epoch(_compute_validation_metrics(task, strategy, worker)):
            # Release the previous copy first, so that two are never held. The last epoch needs a
            # copy only under ZeRO.
            best_weights = None
            if epoch + 1 < config.epochs or worker.memory.zero:
                best_weights = strategy.gather_weights()
    strategy.finalize_model(best_weights or {})
    state.seconds = time.perf_counter() - start_time
    return state


def _initialize_training[Item](
    task: TrainingTask[Item],
    config: TrainingConfig,
    worker: WorkerContext,
    checkpoints: CheckpointManager | None,
) -> tuple[TrainingStrategy, TrainerState, Tensors | None]:
    """Return the strategy, state and best weights, restored from the latest checkpoint if any."""
    model, checkpoint = task.model, checkpoints.load_latest() if checkpoints else None
    if checkpoint:
        set_weights(
            model, {name: tensor.clone() for name, tensor in checkpoint.load("weights").items()}
        )
    if worker.memory.activation_checkpointing:
        model.checkpoint_activations()
    _register_heartbeat_hooks(model)
    strategy_class = DeepSpeedStrategy if worker.memory.zero else DdpStrategy
    strategy: TrainingStrategy = strategy_class(model, config, worker)
    if not checkpoint:
        return strategy, TrainerState(), None
    state = checkpoint.state
    model.train()
    strategy.restore_optimizer(
        len(state.steps), checkpoint.load, task.build_examples(task.train[:1], None)[0]
    )
    restore_random_state(checkpoint.load("random"), worker)
    state.resumed_at.append(len(state.steps))
    best_weights = checkpoint.load_best() if state.epochs and worker.rank == 0 else None
    return strategy, state, best_weights


def _register_heartbeat_hooks(model: nn.Module) -> None:
    """Report progress per layer, since a large model's CPU pass can exceed the stall timeout."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(mark_progress)
            if module.weight.requires_grad:
                module.weight.register_hook(mark_progress)  # type: ignore[no-untyped-call]


def plan_batches(row_count: int, batch_size: int, seed: int, epoch: int) -> Iterator[list[int]]:
    """Return the row indices of each batch of `epoch`. They do not depend on the world size."""
    order = list(range(row_count))
    Random(f"{seed}:order:{epoch}").shuffle(order)
    return iter_chunks(order, batch_size)


def compute_learning_rate_scale(step: int, step_count: int, warmup: float) -> float:
    """Return the 0-based `step`'s multiplier: linear warmup, then linear decay, and never zero.

    `warmup` is a fraction of `step_count`.
    """
    warmup_step_count = int(warmup * step_count)
    if step < warmup_step_count:
        return (step + 1) / (warmup_step_count + 1)
    return (step_count - step) / (step_count - warmup_step_count)


def _get_local_micro_batches(
    examples: Sequence[Example], worker: WorkerContext
) -> list[tuple[list[Example], int]]:
    """Return this rank's micro-batches of `examples`, each with a loss weight of 1 or 0.

    Ranks synchronize in every pass, so one with fewer micro-batches repeats an example at weight 0.
    """
    ordered = sorted(examples, key=lambda example: -example.token_count)
    partitions = [ordered[rank :: worker.world_size] for rank in range(worker.world_size)]
    max_tokens = worker.memory.micro_batch_tokens
    buckets_by_rank = [bucket_by_length(partition, max_tokens) for partition in partitions]
    local_examples = partitions[worker.rank]
    micro_batches = [
        ([local_examples[index] for index in bucket], 1) for bucket in buckets_by_rank[worker.rank]
    ]
    padding_count = max(map(len, buckets_by_rank)) - len(micro_batches)
    return micro_batches + [(ordered[-1:], 0)] * padding_count


def _accumulate_gradients(
    strategy: TrainingStrategy, examples: Sequence[Example], worker: WorkerContext
) -> Tensor:
    """Accumulate the gradient of the global batch `examples`, and return its summed loss."""
    target_count = sum(example.target_count for example in examples)
    micro_batches = _get_local_micro_batches(examples, worker)
    total_loss = torch.zeros((), device=worker.device)
    for number, (batch, loss_weight) in enumerate(micro_batches, 1):
        scale = loss_weight * worker.world_size / target_count
        is_last = number == len(micro_batches)
        total_loss += loss_weight * strategy.accumulate_gradients(batch, scale, is_last=is_last)
    return _all_reduce_sum(total_loss, worker)


def _compute_validation_metrics[Item](
    task: TrainingTask[Item], strategy: TrainingStrategy, worker: WorkerContext
) -> dict[str, float]:
    task.model.eval()
    totals = torch.zeros(2, device=worker.device)
    target_count, is_classifier = 0, False
    label_counts = torch.zeros((), device=worker.device)
    for items in iter_chunks(task.validation, VALIDATION_CHUNK_SIZE):
        examples = task.build_examples(items, None)
        target_count += sum(example.target_count for example in examples)
        for batch, loss_weight in _get_local_micro_batches(examples, worker):
            output = strategy.evaluate_batch(batch)
            totals[0] += loss_weight * output.loss
            if output.correct_count is not None:
                totals[1] += loss_weight * output.correct_count
                is_classifier = True
            if task.epoch_indices and output.label_counts is not None:
                label_counts = label_counts + loss_weight * output.label_counts
    loss, accuracy = (total / target_count for total in _all_reduce_sum(totals, worker).tolist())
    require_finite(loss, "the validation loss")
    metrics = {"validation_loss": loss}
    if is_classifier:
        metrics["validation_accuracy"] = accuracy
    if task.epoch_indices:
        labelled, predicted, correct = _all_reduce_sum(label_counts, worker)
        # A label that is neither present nor predicted gives NaN, and is left out.
        metrics["validation_macro_f1"] = float((2 * correct / (labelled + predicted)).nanmean())
    return metrics


def _all_reduce_sum(values: Tensor, worker: WorkerContext) -> Tensor:
    if worker.world_size > 1:
        distributed.all_reduce(values)
    return values
