"""Linear layers on oneDNN, for inference on an x86 CPU.

torch dispatches fp32 matrix multiplications to MKL, which does not use AVX-512 on AMD processors
and repacks the weight in every call. This module calls the operators that torch.compile uses.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinex.hardware import Hardware
from dinex.models.config import WeightLayout

# oneDNN optimizes a weight's layout for this row count. Other row counts still work.
_TYPICAL_ROW_COUNT = 256
# Without AVX-512, MKL is faster from about this many rows per thread.
_MKL_MIN_ROWS_PER_THREAD = 128


class _Linear(nn.Module):
    # transformers' T5 reads the dtype of `weight` if it is a tensor.
    weight = None

    def __init__(
        self,
        linear: nn.Linear,
        dtype: torch.dtype,
        weight_layout: WeightLayout,
        *,
        force_onednn: bool,
    ) -> None:
        """Without `force_onednn`, the weight keeps the dense layout, which MKL can also read."""
        super().__init__()
        self._weight, self._dtype, self._force_onednn = linear.weight.detach(), dtype, force_onednn
        self._bias = None if linear.bias is None else linear.bias.detach().to(dtype, copy=True)
        if weight_layout != WeightLayout.FEW_ROWS:
            reorder_weight, weight = torch.ops.mkldnn._reorder_linear_weight, self._weight.to(dtype)
            self._weight = (
                reorder_weight(weight, _TYPICAL_ROW_COUNT) if force_onednn else weight.clone()
            )
        self.post_op: tuple[str, list[float], str] = ("none", [], "")

    def forward(self, states: Tensor) -> Tensor:
        if (
            not self._force_onednn
            and states[..., 0].numel() >= _MKL_MIN_ROWS_PER_THREAD * torch.get_num_threads()
        ):
            return functional.linear(states, self._weight, self._bias)
        if len(states) == 1 and states.ndim == 2 and self._dtype != torch.float32:
            # A single row uses another kernel, whose different rounding could change a token.
            return self.forward(states.repeat(2, 1))[:1]
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            states.to(self._dtype), self._weight.to(self._dtype), self._bias, *self.post_op
        )
        return output


def use_onednn(
    network: nn.Module,
    dtype: torch.dtype = torch.float32,
    is_decode_layer: Callable[[str], bool] = lambda _layer: False,
    weight_layout: WeightLayout = WeightLayout.ANY,
) -> None:
    """Replace the linear layers of `network`, which can then be neither trained nor saved.

    In fp32 the results are equal within rounding. `dtype` falls back to fp32 on a CPU without bf16
    instructions, where that is far faster. `is_decode_layer` takes a layer's name, and returns
    whether a decoder runs it for each new token, and so on few rows.
    """
    if dtype != torch.float32 and not Hardware.detect_local(use_gpu=False).has_fast_bf16:
        dtype = torch.float32
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    force_onednn = has_avx512 or dtype != torch.float32 or weight_layout == WeightLayout.REQUESTS
    for name, linear in iter_linear_layers(network):
        network.set_submodule(
            name,
            _Linear(
                linear, dtype, weight_layout, force_onednn=force_onednn or is_decode_layer(name)
            ),
        )
    if is_x86():
        for module in list(network.modules()):
            _optimize_gelu(module, fuse=has_avx512)
    # The other parameters are still memory-mapped from a file that may be overwritten in use.
    if weight_layout != WeightLayout.FEW_ROWS:
        for parameter in network.parameters():
            parameter.data = parameter.data.clone()


def is_x86() -> bool:
    """Whether the CPU is x86 with at least AVX2."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def iter_linear_layers(network: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """Yield the name and module of each layer of `network` that oneDNN can run.

    No references are retained, so each layer is freed once it is replaced.
    """
    if not is_x86():
        return
    names = [name for name, module in network.named_modules() if type(module) is nn.Linear]
    for name in names:
        linear = network.get_submodule(name)
        if isinstance(linear, nn.Linear) and linear.weight.is_cpu:
            yield name, linear


def _optimize_gelu(module: nn.Module, *, fuse: bool) -> None:
    """Replace T5's GELU, whose tanh is slow in torch. On AVX2, oneDNN's is slower still."""
    gate, activation = getattr(module, "wi_0", None), getattr(module, "act", None)
    if gate is None or not isinstance(activation, nn.GELU) or activation.approximate != "tanh":
        return
    if fuse and isinstance(gate, _Linear):
        gate.post_op, module.act = ("gelu", [], "tanh"), nn.Identity()
    else:
        module.act = _SigmoidGelu()


class _SigmoidGelu(nn.Module):
    def forward(self, states: Tensor) -> Tensor:
        """Compute the tanh approximation of GELU, using 1 + tanh(x) = 2 * sigmoid(2x)."""
        inner = states.square().mul_(0.044715).add_(1).mul_(states).mul_(math.sqrt(8 / math.pi))
        return inner.sigmoid_().mul_(states)
