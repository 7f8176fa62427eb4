"""Capture a function's kernels once, and replay them with one call.

On short texts a GPU otherwise waits for Python, which launches each small kernel in turn.
"""

import threading
from collections.abc import Callable

import torch

# torch allows one capture at a time in a process.
_CAPTURE_LOCK = threading.Lock()


class GraphPool:
    """CUDA graphs that share their memory, so replaying one overwrites the others' results."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # The shared memory exists only while one of its graphs does.
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def capture_graph[Result](
        self, function: Callable[[], Result]
    ) -> tuple[Callable[[], None], Result]:
        """Return a function that replays `function`, and the tensors that each replay fills.

        Nothing is computed yet. `torch.cuda.graph` would also release all cached memory.
        """
        graph = torch.cuda.CUDAGraph()
        pool = self._last_graph.pool() if self._last_graph else None
        self._stream.wait_stream(torch.cuda.current_stream())
        with _CAPTURE_LOCK, torch.cuda.stream(self._stream):
            # This creates random state that later captures write to, in any mode.
            with torch.inference_mode(False):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._last_graph = graph
        return graph.replay, result
