"""Measure this machine's peak GFLOP/s in matrix multiplication, and the rate of a workload."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# The shape of an encoder's feed-forward layer on a typical batch.
_TOKEN_COUNT, _INPUT_SIZE, _OUTPUT_SIZE = 2048, 768, 3072
_REPEAT_COUNT = 12


def measure_peak_gflops(precision: str) -> float:
    """Return the best GFLOP/s at `precision` over both torch's default backend and oneDNN."""
    import torch

    from dinex.hardware import Hardware
    from dinex.models.ops.onednn import use_onednn

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    device = Hardware.detect_local().device
    layers = [
        torch.nn.Sequential(torch.nn.Linear(_INPUT_SIZE, _OUTPUT_SIZE, False)) for _ in range(2)
    ]
    use_onednn(layers[1].to(device, dtype), dtype, lambda _layer: True)
    states, durations = torch.randn(_TOKEN_COUNT, _INPUT_SIZE).to(device, dtype), []
    with torch.inference_mode():
        for layer in [layers[0].to(device, dtype), layers[1]] * _REPEAT_COUNT:
            start_time = time.perf_counter()
            layer(states)[0, 0].item()
            durations.append(time.perf_counter() - start_time)
    return 2 * _TOKEN_COUNT * _INPUT_SIZE * _OUTPUT_SIZE / min(durations) / 1e9


@contextmanager
def measure_gflops(precision: str = "fp32") -> Iterator[dict]:
    """Time a block, and count the FLOPs of its linear layers, which receive no padding tokens.

    The yielded dict is filled on exit. `precision` selects the peak rate to compare with.
    """
    import torch

    from dinex.models.ops.onednn import _Linear

    measurements, flop_counts = {}, []

    def count_flops(module: torch.nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        if isinstance(module, torch.nn.Linear | _Linear):
            # The backward pass adds one matrix multiplication each for weight and input.
            matmul_count = 3 if output.requires_grad else 1
            flop_counts.append(2 * matmul_count * output.numel() * inputs[0].shape[-1])

    with torch.nn.modules.module.register_module_forward_hook(count_flops):
        measurements["start_time"] = time.time()
        yield measurements
        measurements["end_time"] = time.time()
    gflops = sum(flop_counts) / (measurements["end_time"] - measurements["start_time"]) / 1e9
    measurements |= {
        "gflops": gflops,
        "peak_gflops": measure_peak_gflops(precision),
        "precision": precision,
    }
