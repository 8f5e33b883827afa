"""`normalize_edges`: the entries of a graph's normalised adjacency matrix, given edge weights."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fastmb.ops.executor import allocate_reduction_scratch, choose_executor
from fastmb.ops.reference import propagate as reference
from fastmb.ops.registration import register_autograd, register_op


def _normalize_edges_impl(
    edge_weight: Tensor,
    indptr: Tensor,
    indices: Tensor,
    edge_ids: Tensor,
    tasks: Tensor,
    num_users: int,
    backend: str,
) -> Tensor:
    """`edge_weight` is float32 or float64, and so is the result."""
    executor = choose_executor(backend, edge_weight)
    if executor.backend == "reference" or edge_ids.dtype != torch.int32:
        return reference.normalize_edges(indptr, indices, edge_weight[edge_ids], num_users)
    edge_weight, values = edge_weight.contiguous(), edge_weight.new_empty(indices.shape)
    arguments: tuple[Any, ...] = (indptr, indices, edge_ids, edge_weight, values, num_users)
    if executor.backend == "cuda":
        scales = allocate_reduction_scratch(indptr, tasks, num_users)
        arguments = (indices, edge_ids, tasks, edge_weight, values, scales)
    executor.extension.normalize_edges(*arguments, *executor.launch_arguments)
    return values


def _normalize_edges_fake(edge_weight: Tensor, indptr: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return edge_weight.new_empty(indices.shape)


def _reject_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("edge_weight has no derivative; pass it to spmm as values")


normalize_edges = register_autograd(
    register_op("normalize_edges", _normalize_edges_impl, _normalize_edges_fake),
    _normalize_edges_impl,
    lambda ctx, inputs, output: None,
    _reject_derivative,
    _reject_derivative,
)
