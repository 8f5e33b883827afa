"""Runs a training step as a CUDA graph, because kernel launch overhead otherwise dominates it."""

from collections.abc import Callable

import torch
from torch import Tensor


class CUDAGraphRunner:
    """Holds one graph per batch size.

    The first step of each size runs eagerly, which compiles its kernels; the second is captured.
    `generator` yields the same sequence as in eager mode.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None] = {}

    def run(self, step: Callable[[Tensor], Tensor], users: Tensor) -> Tensor:
        """Return `step(users)`. The next call overwrites the returned tensor."""
        batch_size = len(users)
        if batch_size not in self.graphs or not batch_size:
            self.graphs[batch_size] = None
            # Triton specializes on pointer alignment; a clone is aligned like `static_users`.
            return step(users.clone())
        with torch.cuda.device(users.device):
            if (captured := self.graphs[batch_size]) is None:
                graph, static_users = torch.cuda.CUDAGraph(), users.clone()
                graph.register_generator_state(self.generator)
                stream = torch.cuda.Stream()
                # In the default mode, another thread's CUDA call would invalidate the capture.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    captured = self.graphs[batch_size] = graph, static_users, step(static_users)
                # Capture zeroes the generator's offset on `stream`, and replay sets it on this one.
                torch.cuda.current_stream().wait_stream(stream)
            graph, static_users, loss = captured
            static_users.copy_(users)
            graph.replay()
        return loss
