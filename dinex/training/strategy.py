"""The TrainingStrategy protocol, which turns losses into weight updates, and its DDP version."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dinex.models.networks.encoder import Encoder, EncoderModel
from dinex.models.networks.generator_base import GeneratorBase
from dinex.models.ops.batching import Example, LossOutput
from dinex.models.ops.passes import run_eagerly
from dinex.training.config import TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.static_passes import StaticPassRunner

MOMENTS = ("exp_avg", "exp_avg_sq")
_MIN_SPARSE_EMBEDDING_SIZE = 1_000_000
Tensors = dict[str, Tensor]


class TrainingStrategy(Protocol):
    """Runs a model's passes and optimizer steps. Every method is a collective over all ranks."""

    def accumulate_gradients(
        self, examples: Sequence[Example], scale: float, *, is_last: bool
    ) -> Tensor:
        """Accumulate the gradient of `scale` times the loss of `examples`, and return the loss.

        `is_last` marks a step's final micro-batch, which averages the gradients across ranks.
        """

    def update_weights(self, learning_rate_scale: float) -> Tensor:
        """Step at `learning_rate_scale` times the peak rate. Return the unclipped gradient norm."""

    def evaluate_batch(self, examples: Sequence[Example]) -> LossOutput:
        """Run a forward pass over `examples` without gradients."""

    def gather_weights(self) -> Tensors:
        """Return an unsharded CPU copy of the trainable weights on rank 0, and none elsewhere."""

    def gather_moment(self, name: str) -> Tensors:
        """Like `gather_weights`, for the AdamW moment `name`, which is one of `MOMENTS`."""

    def restore_optimizer(
        self, step: int, load_tensors: Callable[[str], Tensors], example: Example
    ) -> None:
        """Restore AdamW's state after `step` steps, reading each moment with `load_tensors`.

        `example` is any valid example, for strategies that need a dummy step.
        """

    def finalize_model(self, weights: Tensors) -> None:
        """Leave rank 0's model unsharded, with `weights` unless that is empty."""


class DdpStrategy:
    """A TrainingStrategy that runs AdamW with a full replica of `model` on every rank."""

    def __init__(self, model: nn.Module, config: TrainingConfig, worker: WorkerContext) -> None:
        self._model = model.to(worker.device)
        self._config, self._is_rank_zero = config, worker.rank == 0
        self._ddp_model = DistributedDataParallel(model) if worker.world_size > 1 else None
        self._device_type = torch.device(worker.device).type
        self._optimizer = create_adamw(model, config)
        is_single_cpu_worker = worker.world_size == 1 and self._device_type == "cpu"
        self._persistent_gradients = (
            _preallocate_embedding_gradients(model) if is_single_cpu_worker else {}
        )
        self._static_networks = _list_static_networks(model) if worker.memory.cuda_graphs else []
        for network in self._static_networks:
            network.run_pass = StaticPassRunner(network)
            for weight in get_trainable_parameters(network).values():
                weight.grad = self._persistent_gradients[weight] = torch.zeros_like(weight)
        if is_single_cpu_worker:
            for parameter in get_trainable_parameters(model).values():
                # The first step would otherwise copy a memory-mapped weight page by page.
                parameter.data = parameter.data.clone()

    def accumulate_gradients(
        self, examples: Sequence[Example], scale: float, *, is_last: bool
    ) -> Tensor:
        ddp_model = self._ddp_model
        with ddp_model.no_sync() if ddp_model and not is_last else contextlib.nullcontext():
            with self._create_autocast():
                loss: Tensor = (ddp_model or self._model)(examples).loss
            torch.autograd.backward(loss * scale)
        return loss.detach()

    def update_weights(self, learning_rate_scale: float) -> Tensor:
        gradient_norm = nn.utils.clip_grad_norm_(
            self._model.parameters(), self._config.max_gradient_norm
        )
        set_learning_rate(self._optimizer, learning_rate_scale)
        self._optimizer.step()
        self._optimizer.zero_grad()
        for weight, gradient in self._persistent_gradients.items():
            weight.grad = gradient
        if self._persistent_gradients:
            torch._foreach_zero_(list(self._persistent_gradients.values()))
        return gradient_norm

    def evaluate_batch(self, examples: Sequence[Example]) -> LossOutput:
        with torch.no_grad(), self._create_autocast():
            output: LossOutput = self._model(examples)
        return output

    def gather_weights(self) -> Tensors:
        parameters = get_trainable_parameters(self._model).items() if self._is_rank_zero else ()
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters}

    def gather_moment(self, name: str) -> Tensors:
        parameters = get_trainable_parameters(self._model) if self._is_rank_zero else {}
        return {
            key: self._optimizer.state[parameter][name].cpu()
            for key, parameter in parameters.items()
        }

    def restore_optimizer(
        self, step: int, load_tensors: Callable[[str], Tensors], example: Example
    ) -> None:
        for moment in MOMENTS:
            saved_moments = load_tensors(moment)
            for name, parameter in get_trainable_parameters(self._model).items():
                state = self._optimizer.state[parameter]
                state["step"] = torch.tensor(float(step), device=parameter.device)
                state[moment] = saved_moments[name].to(parameter.device, copy=True)

    def finalize_model(self, weights: Tensors) -> None:
        for network in self._static_networks:
            network.run_pass = run_eagerly
        set_weights(self._model, weights)

    def _create_autocast(self) -> torch.autocast:
        is_bf16 = self._config.precision == "bf16"
        # A graph must contain its own cast of each weight.
        has_cache = not self._static_networks
        return torch.autocast(self._device_type, torch.bfloat16, is_bf16, cache_enabled=has_cache)


def _list_static_networks(model: nn.Module) -> list[Encoder | GeneratorBase]:
    networks = (module for module in model.modules() if isinstance(module, Encoder | GeneratorBase))
    return [
        network
        for network in networks
        if network.supports_packing and get_trainable_parameters(network)
    ]


def _preallocate_embedding_gradients(model: nn.Module) -> dict[Tensor, Tensor]:
    """Give each large embedding a persistent gradient buffer, and return the buffers by weight.

    A backward pass then adds its sparse rows to the buffer instead of allocating a dense gradient.
    """
    gradients: dict[Tensor, Tensor] = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad:
            weight = module.weight
            if weight.numel() >= _MIN_SPARSE_EMBEDDING_SIZE:
                module.sparse = True
                weight.grad = gradients.setdefault(weight, torch.zeros_like(weight))
    return gradients


def create_adamw(model: nn.Module, config: TrainingConfig) -> torch.optim.AdamW:
    """Create AdamW for `model`. Each parameter group stores its peak learning rate as "peak"."""
    new_parameters = set()
    if isinstance(model, EncoderModel | GeneratorBase):
        new_parameters = set(model.get_new_parameters())
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in get_trainable_parameters(model).values():
        peak_rate = (
            config.new_layers_learning_rate
            if parameter in new_parameters
            else config.peak_learning_rate
        )
        # Biases and norms are not decayed.
        weight_decay = config.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((peak_rate, weight_decay), []).append(parameter)
    parameter_groups = [
        {"params": parameters, "peak": peak_rate, "weight_decay": weight_decay}
        for (peak_rate, weight_decay), parameters in groups.items()
    ]
    return torch.optim.AdamW(parameter_groups, fused=True)


def set_learning_rate(optimizer: torch.optim.AdamW, scale: float) -> None:
    """Set each group's learning rate to `scale` times its peak."""
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * scale


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }


def set_weights(model: nn.Module, weights: Tensors) -> None:
    """Assign `weights`, if any, instead of copying them: a sharded parameter has lost its shape."""
    parameters = dict(model.named_parameters())
    for name, tensor in weights.items():
        parameters[name].data = tensor.to(parameters[name].device)
