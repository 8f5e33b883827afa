"""Plans an op's launches once per shape, so that a call costs little more than the launches.

Triton specializes and hashes every argument of every launch, and each scratch tensor is a call
into torch: together several times the device time of a typical batch. A plan holds the compiled
kernels and their arguments, with addresses relative to the call's tensors and to one workspace.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastmb.kernels.launch import ceil_div, launch_kernel

MAX_CACHED_PLANS = 1024
_WORKSPACE = -1  # the workspace follows the call's tensors


class Buffer(NamedTuple):
    """A contiguous array in the call's tensor `tensor_index`, `offset` bytes from its start."""

    tensor_index: int
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def advance(self, element_count: int) -> "Buffer":
        return self._replace(offset=self.offset + element_count * self.dtype.itemsize)

    def slice_rows(self, start: int, row_count: int) -> "Buffer":
        """Up to `row_count` rows from `start`."""
        shape = (min(row_count, self.shape[0] - start), *self.shape[1:])
        return self.advance(start * math.prod(shape[1:]))._replace(shape=shape)


class _Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: list[Any]  # one for each of the kernel's parameters
    options: dict[str, Any]


class _CompiledLaunch(NamedTuple):
    launch: Callable[..., None]
    args: list[Any]
    addresses: list[tuple[int, int, int]]  # a position in `args`, a tensor index and an offset


class LaunchPlan:
    """A sequence of launches. Each run allocates its own workspace, so threads and streams can
    share a plan."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._launches: list[_Launch] = []
        self._compiled_launches: list[_CompiledLaunch] = []
        self._allocated_bytes = self._workspace_bytes = 0

    def allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """An uninitialized array in the workspace."""
        buffer = Buffer(_WORKSPACE, self._allocated_bytes, shape, dtype)
        self._allocated_bytes += ceil_div(math.prod(shape) * dtype.itemsize, 256) * 256
        self._workspace_bytes = max(self._workspace_bytes, self._allocated_bytes)
        return buffer

    def release_buffers(self) -> None:
        """Let later launches reuse the whole workspace."""
        self._allocated_bytes = 0

    def add_launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        """As `kernel[grid](*args, **kwargs)`, with a `Buffer` in place of each tensor."""
        named_args = [kwargs.pop(name) for name in kernel.arg_names[len(args) :]]
        if all(grid):
            self._launches.append(_Launch(kernel, (*grid, 1, 1)[:3], [*args, *named_args], kwargs))

    def run(self, tensors: Sequence[Tensor | None], addresses: list[int]) -> None:
        """Launch on the current device and stream. `addresses` are those of `tensors`."""
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self.device)
        if not self._compiled_launches:
            return self._run_through_triton([*tensors, workspace])
        addresses.append(workspace.data_ptr())
        stream = triton.runtime.driver.active.get_current_stream(self.device.index)
        for launch, template, relative_addresses in self._compiled_launches:
            args = template.copy()
            for position, tensor_index, offset in relative_addresses:
                args[position] = addresses[tensor_index] + offset
            launch(*args, stream=stream)

    def _run_through_triton(self, tensors: Sequence[Any]) -> None:
        """Launch in the usual way, and keep the kernels that Triton compiles or finds."""
        compiled_launches = []
        for kernel, grid, template, options in self._launches:
            args, addresses = template.copy(), []
            for position, buffer in enumerate(template):
                if isinstance(buffer, Buffer):
                    data = tensors[buffer.tensor_index].detach().view(-1)
                    args[position] = data[buffer.offset // data.itemsize :].view(buffer.dtype)
                    addresses.append((position, buffer.tensor_index, buffer.offset))
            compiled = launch_kernel(kernel, grid, *args, **options)
            if compiled is not None:  # the interpreter compiles nothing
                compiled_launches.append(_CompiledLaunch(compiled[grid], template, addresses))
        self._compiled_launches = compiled_launches


def cache_plans(build: Callable[..., None]) -> Callable[..., None]:
    """Decorate `build(plan, buffers, *settings)`, which adds an op's launches to `plan`.

    Call the result with a sequence of contiguous tensors or None in place of the buffers, and with
    hashable settings. The first tensor gives the device.
    """

    def run_plan(tensors: Sequence[Any], *settings: Any) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Triton specializes on 16-byte alignment.
        signature = [
            None if tensor is None else (tensor.shape, tensor.dtype, address % 16)
            for tensor, address in zip(tensors, addresses, strict=True)
        ]
        with torch.cuda.device_of(tensors[0]):
            _get_plan(build, tensors[0].device, tuple(signature), settings).run(tensors, addresses)

    return run_plan


def clear_plans() -> None:
    """Make later calls plan again, as they must after a launch setting has changed."""
    _get_plan.cache_clear()


@functools.lru_cache(MAX_CACHED_PLANS)
def _get_plan(
    build: Callable[..., None],
    device: torch.device,
    signature: tuple[Any, ...],
    settings: tuple[Any, ...],
) -> LaunchPlan:
    buffers = [
        None if entry is None else Buffer(index, 0, tuple(entry[0]), entry[1])
        for index, entry in enumerate(signature)
    ]
    plan = LaunchPlan(device)
    build(plan, buffers, *settings)
    return plan
