"""Train in a bounded number of shapes, and on a GPU replay a CUDA graph for each.

A replayed backward pass adds directly into the gradients. They must therefore never be replaced,
and the hooks of DeepSpeed and DistributedDataParallel would not run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dinex.errors import RunError
from dinex.heartbeat import mark_progress
from dinex.models.ops.cuda_graphs import GraphPool
from dinex.models.ops.passes import ForwardPass, StaticShape, TokenValues, run_eagerly

_MAX_GRAPHS = 64
# Graphs keep their memory, and a new shape or the validation needs its own.
_MIN_FREE_MEMORY_FRACTION = 0.4
# Of the norm of the outputs. bf16 kernels for different shapes round differently.
_MAX_RELATIVE_ERROR = 0.05


class StaticPassRunner:
    """The `PassRunner` of `network` in training. A pass's backward must precede the next pass."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._pool: GraphPool | None = None
        self._graphs: dict[tuple[StaticShape, ...], _PassGraph | None] = {}
        self.seen_shapes: set[tuple[StaticShape, ...]] = set()

    def __call__(
        self, forward: ForwardPass, inputs: Sequence[TokenValues], device: torch.device
    ) -> Sequence[Tensor]:
        if not torch.is_grad_enabled():
            return run_eagerly(forward, inputs, device)
        shapes = tuple(map(StaticShape.from_values, inputs))
        buffers = [
            shape.create_buffer(values, device)
            for shape, values in zip(shapes, inputs, strict=True)
        ]
        token_count = sum(map(len, inputs[-1][0]))

        def run_padded() -> Sequence[Tensor]:
            return forward(*map(StaticShape.unpack_buffer, shapes, buffers, strict=True))

        if shapes not in self.seen_shapes:
            # This shape's first pass runs without a graph, which also initializes its kernels.
            self.seen_shapes.add(shapes)
            self._check_padding(run_padded, lambda: run_eagerly(forward, inputs, device))
        elif device.type == "cuda" and shapes not in self._graphs:
            self._graphs[shapes] = self._capture_pass(run_padded, buffers)
        graph = self._graphs.get(shapes)
        outputs = graph.replay_forward(buffers) if graph else run_padded()
        return [output[:token_count] for output in outputs]

    def _check_padding(
        self, run_padded: Callable[[], Sequence[Tensor]], run_eager: Callable[[], Sequence[Tensor]]
    ) -> None:
        self._network.eval()
        with torch.no_grad():
            _require_close(run_padded(), run_eager())
        self._network.train()

    def _capture_pass(
        self, run_padded: Callable[[], Sequence[Tensor]], buffers: list[Tensor]
    ) -> _PassGraph | None:
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        if len(self._graphs) >= _MAX_GRAPHS or free_bytes < _MIN_FREE_MEMORY_FRACTION * total_bytes:
            return None
        self._pool = self._pool or GraphPool()
        graph = _PassGraph(self._pool, run_padded, buffers)
        # With the same random state, both draw the same dropout masks.
        with torch.random.fork_rng([buffers[0].device]):
            expected = [output.detach() for output in run_padded()]
        with torch.random.fork_rng([buffers[0].device]):
            _require_close(graph.replay_forward(buffers), expected)
        return graph


def _require_close(outputs: Sequence[Tensor], expected_outputs: Sequence[Tensor]) -> None:
    for output, expected in zip(outputs, expected_outputs, strict=True):
        error = (output.detach()[: len(expected)] - expected).float().norm()
        if not error <= _MAX_RELATIVE_ERROR * expected.float().norm() + 1e-3:
            raise RunError(
                "a pass in a static shape differs from the eager pass; set "
                "resources.cuda_graphs=false"
            )


class _PassGraph:
    """The forward and backward graph of `run_padded`, which reads `buffers`."""

    def __init__(
        self, pool: GraphPool, run_padded: Callable[[], Sequence[Tensor]], buffers: list[Tensor]
    ) -> None:
        self._buffers = buffers
        self.forward_graph, outputs = pool.capture_graph(run_padded)
        self.output_gradients = [torch.empty_like(output) for output in outputs]
        with torch.autocast("cuda", enabled=False):
            self.backward_graph, _ = pool.capture_graph(
                lambda: torch.autograd.backward(outputs, self.output_gradients)
            )
        self.outputs = [output.detach() for output in outputs]

    def replay_forward(self, buffers: Sequence[Tensor]) -> Sequence[Tensor]:
        mark_progress()
        for static_buffer, buffer in zip(self._buffers, buffers, strict=True):
            static_buffer.copy_(buffer)
        # Autograd calls backward only if some input requires a gradient.
        outputs: Sequence[Tensor] = _Replay.apply(self, torch.empty(0, requires_grad=True))
        return outputs


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: _PassGraph, _trigger: Tensor) -> tuple[Tensor, ...]:
        context.graph = graph
        graph.forward_graph()
        return tuple(output.detach() for output in graph.outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        for buffer, gradient in zip(context.graph.output_gradients, gradients, strict=True):
            buffer.copy_(gradient)
        context.graph.backward_graph()
        return None, None
