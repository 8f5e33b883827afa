"""Runs the propagation kernel for `propagate`, `spmm` and `cascade`. Nothing here has autograd."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import GraphArrays
from fastmb.ops import backends, numerics
from fastmb.ops.executor import (
    Executor,
    TensorPair,
    add_pairs,
    allocate_like,
    cast_pair,
    make_contiguous,
)
from fastmb.ops.reference import propagate as reference

COMBINE_MODES = ("mean", "sum", "last")
MAX_ADDENDS = 3  # kMaxAddends in csrc/propagate.h
_MIN_CPU_BFLOAT16_DIM = 32


def get_layer_weights(layers: int, combine: str) -> list[float]:
    """The weights of layers 0 to `layers` for one of `COMBINE_MODES`."""
    if combine == "last":
        return [0.0] * layers + [1.0]
    return [1 / (layers + 1) if combine == "mean" else 1.0] * (layers + 1)


def transpose_values(values: Tensor, reverse_entries: Tensor | None) -> Tensor:
    """The entries of the transposed matrix. `reverse_entries` is None if it is symmetric."""
    return values if reverse_entries is None else values.index_select(0, reverse_entries)


def transpose_graph(graph: GraphArrays, reverse_entries: Tensor | None) -> GraphArrays:
    return graph._replace(values=transpose_values(graph.values, reverse_entries))


def get_kernel_dtype(executor: Executor, emb: Tensor) -> torch.dtype:
    """The dtype in which the kernel reads and writes embeddings such as `emb`."""
    keeps_dtype = executor.backend == "cuda" or (
        emb.dtype == torch.bfloat16
        and executor.backend in backends.CPU_BACKENDS
        and emb.shape[1] >= _MIN_CPU_BFLOAT16_DIM
    )
    return emb.dtype if keeps_dtype else numerics.get_compute_dtype(emb)


def run_layers(
    executor: Executor,
    graph: GraphArrays,
    embeddings: TensorPair,
    layer_weights: Sequence[float],
    addends: Sequence[TensorPair] = (),
) -> TensorPair:
    """Σ layer_weights[l] × Â^l x + Σ addends, for x = `embeddings`.

    `embeddings` and the contiguous `addends` have one dtype. The results are new and contiguous.
    """
    dtype, kernel_dtype = embeddings[0].dtype, get_kernel_dtype(executor, embeddings[0])
    embeddings = make_contiguous(cast_pair(embeddings, kernel_dtype))
    addends = [cast_pair(addend, kernel_dtype) for addend in addends]
    if len(layer_weights) == 1:
        outputs = layer_weights[0] * embeddings[0], layer_weights[0] * embeddings[1]
        outputs = functools.reduce(add_pairs, addends, outputs)
    elif executor.backend == "reference":
        outputs = reference.propagate(graph, *embeddings, layer_weights)
        outputs = functools.reduce(add_pairs, addends, outputs)
    else:
        while len(addends) > MAX_ADDENDS:
            addends[:2] = [add_pairs(*addends[:2])]
        outputs = allocate_like(embeddings)
        launch_layers(executor, graph, embeddings, outputs, layer_weights, addends)
    return cast_pair(outputs, dtype)


def launch_layers(
    executor: Executor,
    graph: GraphArrays,
    embeddings: TensorPair,
    outputs: TensorPair,
    layer_weights: Sequence[float],
    addends: Sequence[TensorPair] = (),
) -> None:
    """Write the result of `run_layers` to `outputs`, for one layer or more. All tensors are
    contiguous, and all tables have the kernel's dtype."""
    scratch = allocate_like(embeddings) if len(layer_weights) > 2 else None
    arguments: list[Any] = [graph, embeddings, addends, outputs, scratch, layer_weights]
    if executor.backend == "cuda":
        partial_count, dim = graph.long_blocks.shape[0], embeddings[0].shape[1]
        arguments.append(graph.values.new_empty(partial_count, dim) if partial_count else None)
    executor.extension.propagate(*arguments, *executor.launch_arguments)
