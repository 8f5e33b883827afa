"""The backend of the graph ops, resolved once for all kernels of a call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmb.ops import backends

TensorPair = tuple[Tensor, Tensor]  # the users' tensor, then the items'


class Executor(NamedTuple):
    backend: str
    extension: Any  # None for the reference
    # The last arguments of every extension function: (device_index, stream) or (num_threads,).
    launch_arguments: tuple[int, ...]


def choose_executor(backend: str, tensor: Tensor) -> Executor:
    """Resolve `backend` for embeddings with the device and dtype of `tensor`."""
    backend = backends.choose(backend, tensor, tensor.dtype, "cuda")
    if backend == "reference":
        return Executor(backend, None, ())
    if backend != "cuda":
        return Executor(backend, backends.load_extension(backend), (torch.get_num_threads(),))
    device_index = tensor.get_device()
    stream = torch.cuda.current_stream(device_index).cuda_stream
    return Executor(backend, backends.load_extension(backend), (device_index, stream))


def allocate_like(embeddings: TensorPair) -> TensorPair:
    """Uninitialised contiguous tensors with the shapes and dtypes of `embeddings`."""
    return (
        torch.empty_like(embeddings[0], memory_format=torch.contiguous_format),
        torch.empty_like(embeddings[1], memory_format=torch.contiguous_format),
    )


def allocate_reduction_scratch(
    indptr: Tensor, tasks: Tensor, num_users: int
) -> tuple[Tensor, TensorPair]:
    """The `ReductionScratch` of csrc/cuda/row_reduction.cuh: a float per task and per node."""
    sizes = (tasks.shape[:2], (num_users,), (indptr.shape[0] - 1 - num_users,))
    task_totals, users, items = (indptr.new_empty(size, dtype=torch.float32) for size in sizes)
    return task_totals, (users, items)


def cast_pair(embeddings: TensorPair, dtype: torch.dtype) -> TensorPair:
    """`embeddings` as `dtype`. Comparing first is faster than a `.to()` that does nothing."""
    if embeddings[0].dtype == embeddings[1].dtype == dtype:
        return embeddings
    return embeddings[0].to(dtype), embeddings[1].to(dtype)


def make_contiguous(embeddings: TensorPair) -> TensorPair:
    return embeddings[0].contiguous(), embeddings[1].contiguous()


def add_pairs(left: TensorPair, right: TensorPair) -> TensorPair:
    return left[0] + right[0], left[1] + right[1]
