"""AdamW under DeepSpeed ZeRO, which shards optimizer state, gradients and, at stage 3, weights.

The model is loaded unsharded and partitioned afterwards. Loading it sharded would tie Flan-T5's
`lm_head` to its embeddings, which corrupts the model.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinex.models.ops.batching import Example, LossOutput
from dinex.training.config import TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.strategy import (
    MOMENTS,
    Tensors,
    create_adamw,
    get_trainable_parameters,
    set_learning_rate,
    set_weights,
)

# In elements. DeepSpeed's default allocates 2 GB for each of several buffers.
_MAX_BUCKET_SIZE = 50_000_000


class DeepSpeedStrategy:
    """A TrainingStrategy that shards `model` at the ZeRO stage in `worker.memory`."""

    def __init__(self, model: nn.Module, config: TrainingConfig, worker: WorkerContext) -> None:
        device = torch.device(worker.device)
        os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(device.index or 0)}
        import deepspeed

        # Only inference uses this extension, which needs a compiler and about a minute to build.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._model, self._rank = model, worker.rank
        self._has_sharded_weights = worker.memory.zero == 3
        deepspeed_config = _create_deepspeed_config(
            sum(parameter.numel() for parameter in model.parameters()), config, worker
        )
        self._optimizer = create_adamw(model, config)
        if self._has_sharded_weights:
            # This moves one weight at a time to the device, which never holds the whole model.
            deepspeed.init_distributed(dist_init_required=False)
            deepspeed.zero.Init(model, config_dict_or_path=deepspeed_config, dtype=torch.float32)
        model.to(device)
        self._engine: Any = deepspeed.initialize(
            model=model,
            optimizer=self._optimizer,
            config=deepspeed_config,
            dist_init_required=False,
        )[0]
        # Below stage 3, DeepSpeed links AdamW's state once, after only the first group's step.
        # The other groups' state must already exist by then, or it could not be checkpointed.
        if not self._has_sharded_weights:
            for group in self._optimizer.param_groups:
                for partition in group["params"]:
                    zero_moments = {moment: torch.zeros_like(partition) for moment in MOMENTS}
                    self._optimizer.state[partition] = {
                        "step": partition.new_zeros(()),
                        **zero_moments,
                    }

    def accumulate_gradients(
        self, examples: Sequence[Example], scale: float, *, is_last: bool
    ) -> Tensor:
        loss: Tensor = self._engine(examples).loss
        self._engine.backward(loss * scale)
        return loss.detach()

    def update_weights(self, learning_rate_scale: float) -> Tensor:
        set_learning_rate(self._optimizer, learning_rate_scale)
        self._engine.step()
        # DeepSpeed skips a step whose gradient is not finite.
        is_applied = self._engine.was_step_applied()
        return torch.tensor(float(self._engine.get_global_grad_norm()) if is_applied else math.nan)

    @torch.no_grad()
    def evaluate_batch(self, examples: Sequence[Example]) -> LossOutput:
        output: LossOutput = self._engine(examples)
        return output

    def gather_weights(self) -> Tensors:
        return self._gather_to_rank_zero(get_trainable_parameters(self._model), self._gather_weight)

    def gather_moment(self, name: str) -> Tensors:
        from deepspeed.utils import safe_get_full_optimizer_state

        return self._gather_to_rank_zero(
            get_trainable_parameters(self._model),
            lambda parameter: safe_get_full_optimizer_state(parameter, name),
        )

    def restore_optimizer(
        self, step: int, load_tensors: Callable[[str], Tensors], example: Example
    ) -> None:
        # DeepSpeed links AdamW's state to the weights in the first step.
        # A learning rate of zero leaves the weights unchanged.
        self.accumulate_gradients([example], 0.0, is_last=True)
        self.update_weights(0.0)
        for moment in MOMENTS:
            saved_moments = load_tensors(moment)
            for name, parameter in get_trainable_parameters(self._model).items():
                self._set_moment(parameter, saved_moments[name].to(parameter.device), moment)
        for state in self._optimizer.state.values():
            state["step"].fill_(step)

    def finalize_model(self, weights: Tensors) -> None:
        if self._has_sharded_weights:
            parameters = self._model.named_parameters()
            frozen = {
                name: parameter for name, parameter in parameters if not parameter.requires_grad
            }
            weights = self._gather_to_rank_zero(frozen, self._gather_weight) | weights
        self._engine.destroy()
        set_weights(self._model, weights)

    def _gather_weight(self, parameter: nn.Parameter) -> Tensor:
        from deepspeed import zero

        with zero.GatheredParameters([parameter], enabled=self._has_sharded_weights):
            return parameter.detach().clone()

    def _set_moment(self, parameter: nn.Parameter, full_moment: Tensor, moment: str) -> None:
        from deepspeed import utils

        if not self._has_sharded_weights:
            utils.safe_set_full_optimizer_state(parameter, full_moment, moment)
            return
        # At stage 3 that call fails unless the world size divides the tensor's size, so the
        # partition is padded here.
        partition_size = utils.safe_get_local_optimizer_state(parameter, moment).numel()
        partition = full_moment.flatten()[self._rank * partition_size :][:partition_size]
        utils.safe_set_local_optimizer_state(
            parameter, functional.pad(partition, (0, partition_size - len(partition))), moment
        )

    def _gather_to_rank_zero(
        self, parameters: dict[str, nn.Parameter], gather_tensor: Callable[[nn.Parameter], Tensor]
    ) -> Tensors:
        """Gather one tensor at a time, so that no GPU holds a second copy of the model."""
        tensors = ((name, gather_tensor(parameter)) for name, parameter in parameters.items())
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if self._rank == 0}


def _create_deepspeed_config(
    parameter_count: int, config: TrainingConfig, worker: WorkerContext
) -> dict[str, Any]:
    # DeepSpeed requires a multiple of its alignment.
    bucket_size = min(1024 * math.ceil(parameter_count / 1024), _MAX_BUCKET_SIZE)
    zero_config: dict[str, Any] = {
        "stage": worker.memory.zero,
        "reduce_bucket_size": bucket_size,
        "allgather_bucket_size": bucket_size,
        "stage3_prefetch_bucket_size": bucket_size,
        "overlap_comm": worker.device != "cpu",
    }
    if worker.memory.offload_optimizer:
        zero_config["offload_optimizer"] = {"device": "cpu", "pin_memory": worker.device != "cpu"}
    return {
        "zero_optimization": zero_config,
        # The loop builds micro-batches by token count and scales the loss, so DeepSpeed does not
        # manage accumulation.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.max_gradient_norm,
        # Weights stay in fp32, as they do without DeepSpeed.
        "torch_autocast": {
            "enabled": config.precision == "bf16",
            "dtype": "bfloat16",
            "lower_precision_safe_modules": [],
        },
        # torch's fused AdamW runs on a CPU too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
