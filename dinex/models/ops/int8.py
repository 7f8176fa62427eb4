"""Linear layers with int8 matrix multiplication, for inference on an x86 CPU.

Each input row has a separate scale and accumulation is exact, so no row affects another.

Shapes: B rows, D hidden size, V vocabulary size, K rescored tokens.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinex.models.ops.onednn import iter_linear_layers

# AVX2 sums pairs of products in 16 bits, which full-range weights would overflow.
_MAX_QUANTIZED_WEIGHT, _MAX_QUANTIZED_INPUT = 63, 127
# oneDNN's inputs are unsigned.
_INPUT_ZERO_POINT = 128
_RESCORED_TOKEN_COUNT = 8
_MAX_ROTATION_SIZE, _MAX_ROTATED_INPUT = 64, 2**17
# Stride, padding, dilation and group count.
_CONVOLUTION_GEOMETRY = ([1, 1], [0, 0], [1, 1], 1)


class Int8Linear(nn.Module):
    """A dynamically quantized replacement for `linear`.

    With `rotate`, blocks of input channels and the weights are multiplied by one Hadamard matrix,
    as in QuaRot (Ashkboos et al., 2024). That preserves the product, and spreads over a block the
    outlier activations that would otherwise round a decoder's other channels to zero.
    """

    # transformers' T5 reads the dtype of `weight` if it is a tensor.
    weight = None

    def __init__(self, linear: nn.Linear, *, rotate: bool = False) -> None:
        super().__init__()
        rotation_size = math.gcd(linear.in_features, _MAX_ROTATION_SIZE)
        self._rotation = _create_hadamard_matrix(rotation_size) if rotate else None
        self._output_bias = None if linear.bias is None else linear.bias.detach().float().clone()
        weight = self._rotate_channels(linear.weight.detach().float())
        scales = _compute_scales(weight, _MAX_QUANTIZED_WEIGHT)
        quantized_values = (weight / scales).round_()
        self._scales: Tensor = scales.flatten()
        self._zero_points: Tensor = torch.zeros(len(weight), dtype=torch.int64)
        # If passed the input zero point, oneDNN would sum the weights again in every call.
        self._bias: Tensor = -_INPUT_ZERO_POINT * quantized_values.sum(1) * self._scales
        # With AVX2 alone, oneDNN's matmul repacks its weight in every call, and its convolution
        # does not. That makes a 1x1 convolution several times faster on a few rows.
        self._is_convolution = torch.backends.cpu.get_cpu_capability() == "AVX2"
        if self._is_convolution:
            kernel = quantized_values.char()[:, :, None, None]
            self._weight: Tensor = torch.ops.onednn.qconv_prepack(
                kernel, self._scales, 1.0, 0, *_CONVOLUTION_GEOMETRY, None
            )
        else:
            self._weight = torch.ops.onednn.qlinear_prepack(quantized_values.char(), None)

    def forward(self, states: Tensor) -> Tensor:
        states = self._rotate_channels(states)
        scales = _compute_scales(states, _MAX_QUANTIZED_INPUT)
        # The cast truncates, and is several times faster through int16.
        quantized_values = (states / scales).add_(_INPUT_ZERO_POINT + 0.5).short().byte()
        output = self._multiply_weight(quantized_values).mul_(scales)
        return output if self._output_bias is None else output.add_(self._output_bias)

    def _multiply_weight(self, quantized_values: Tensor) -> Tensor:
        operands = (1.0, 0, self._weight, self._scales, self._zero_points, self._bias)
        output_arguments: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
        if not self._is_convolution:
            output: Tensor = torch.ops.onednn.qlinear_pointwise(
                quantized_values, *operands, *output_arguments
            )
            return output
        # A channels-last image, whose pixels are the rows.
        image = quantized_values.reshape(1, 1, -1, quantized_values.shape[-1]).permute(0, 3, 1, 2)
        output = torch.ops.onednn.qconv_pointwise(
            image, *operands, *_CONVOLUTION_GEOMETRY, *output_arguments
        )
        return torch.permute(output, (0, 2, 3, 1)).reshape(*quantized_values.shape[:-1], -1)

    def _rotate_channels(self, rows: Tensor) -> Tensor:
        if self._rotation is None:
            return rows
        # These integers sum exactly in fp32, so the result does not depend on the matmul's kernel.
        scales = _compute_scales(rows, _MAX_ROTATED_INPUT)
        blocks = (rows / scales).round_().reshape(-1, len(self._rotation))
        rotated_rows: Tensor = (blocks @ self._rotation).view(rows.shape)
        return rotated_rows.mul_(scales.div_(math.sqrt(len(self._rotation))))


class Int8Head(nn.Module):
    """A quantized output layer that rescores the top tokens with the fp32 weights of `linear`.

    Quantization error would otherwise change which token is selected.
    """

    def __init__(self, linear: nn.Linear, *, rotate: bool = False) -> None:
        super().__init__()
        self.quantized, self.weight = Int8Linear(linear, rotate=rotate), linear.weight

    def forward(self, states_BD: Tensor) -> Tensor:
        logits_BV: Tensor = self.quantized(states_BD)
        top_ids_BK = logits_BV.topk(_RESCORED_TOKEN_COUNT, sorted=False).indices
        exact_BK = (functional.embedding(top_ids_BK, self.weight) * states_BD[:, None]).sum(2)
        return logits_BV.scatter_(1, top_ids_BK, exact_BK)


def use_int8(*networks: nn.Module, rotate: bool = False) -> None:
    """Replace the supported linear layers of `networks` with Int8Linear, in place."""
    for network in networks:
        for name, linear in iter_linear_layers(network):
            network.set_submodule(name, Int8Linear(linear, rotate=rotate))


def _compute_scales(rows: Tensor, max_quantized_value: int) -> Tensor:
    """Return each row's scale, which maps its largest magnitude to `max_quantized_value`."""
    # `abs` would copy the tensor.
    max_magnitude = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return max_magnitude.clamp_min_(1e-20).div_(max_quantized_value)


def _create_hadamard_matrix(size: int) -> Tensor:
    """Return the Hadamard matrix of `size`, which must be a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix
