"""Fast CPU dropout. torch samples its CPU mask element by element on one thread."""

import functools

import torch
from torch import Tensor, nn

_MIN_POOL_SIZE = 1 << 22


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Drop `values` with `probability`, masking by a random window of a cached Bernoulli pool."""
    element_count = values.numel()
    pool_size = max(_MIN_POOL_SIZE, 2 << element_count.bit_length())
    offset = int(torch.randint(pool_size - element_count, ()))
    return values * _get_mask_pool(pool_size, probability, values.dtype)[
        offset : offset + element_count
    ].view_as(values)


@functools.cache
def _get_mask_pool(pool_size: int, probability: float, dtype: torch.dtype) -> Tensor:
    # A separate generator, so that a cache miss does not change the caller's random stream.
    uniform_samples = torch.rand(pool_size, generator=torch.Generator().manual_seed(pool_size))
    return ((uniform_samples >= probability) / (1 - probability)).to(dtype)


class _PooledDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.p and input.is_cpu:
            return apply_dropout(input, self.p)
        return super().forward(input)


def use_pooled_dropout(model: nn.Module) -> None:
    """Replace every nn.Dropout in `model` with one that calls `apply_dropout` on a CPU."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, _PooledDropout(module.p).train(module.training))
