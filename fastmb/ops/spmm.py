"""`spmm` and `edge_dot`: two bilinear ops whose derivatives are made of each other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import GraphArrays
from fastmb.ops import backends, numerics
from fastmb.ops.executor import TensorPair, cast_pair, choose_executor, make_contiguous
from fastmb.ops.graph import BipartiteGraph
from fastmb.ops.graph_checks import check_entry_values, check_node_table, get_autocast_dtype
from fastmb.ops.layers import get_kernel_dtype, launch_layers, transpose_values
from fastmb.ops.reference import propagate as reference
from fastmb.ops.registration import register_autograd, register_op


def spmm(
    graph: BipartiteGraph, x: Tensor, values: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """One hop: each node's weighted sum of its neighbours' rows, and exactly 0 if it has none.

    Nothing of size edges × d is stored. With `source, target = graph.edge_index`, it equals::

        torch.zeros_like(x).index_add(0, target, values[:, None] * x[source])

    Args:
        graph: on the device of `x`.
        x: (num_users + num_items, d), users first.
        values: (2E,), in the order of `graph.edge_index`. They are used as given, with no
            normalisation, and get a gradient. The default is `graph.values`: a LightGCN layer.
        backend: as for `propagate`.

    Returns:
        The shape of `x`, in its dtype or in autocast's. Sums accumulate in float32 or float64.
    """
    check_node_table(graph, "x", x)
    backends.check_backend_name(backend, "cuda")
    dtype = numerics.get_compute_dtype(x)
    if values is None:
        values, reverse_entries = graph.get_arrays(dtype, None, backend).values, None
    else:
        check_entry_values(graph, "values", values)
        values, reverse_entries = values.to(dtype), graph.reverse_entries
    constants = _get_constants(graph, reverse_entries, backend)
    return _spmm(x.to(get_autocast_dtype(x)), values, *constants)


def edge_dot(graph: BipartiteGraph, x: Tensor, y: Tensor, *, backend: str = "auto") -> Tensor:
    """A dot product for each direction of each edge.

    Nothing of size edges × d is stored. With `source, target = graph.edge_index`, it equals::

        (x[target] * y[source]).sum(1)

    Args:
        graph: on the device of `x`.
        x: (num_users + num_items, d), users first: attention's queries.
        y: the same shape: attention's keys. It may be `x`.
        backend: as for `propagate`.

    Returns:
        (2E,) in float32, or float64 if an input is, also under autocast.
    """
    check_node_table(graph, "x", x)
    check_node_table(graph, "y", y)
    if y.shape[1] != x.shape[1]:
        raise ValueError(f"y has dim {y.shape[1]}, but x has dim {x.shape[1]}")
    backends.check_backend_name(backend, "cuda")
    if x.dtype != y.dtype:
        x, y = cast_pair((x, y), numerics.get_compute_dtype(x, y))
    return _edge_dot(x, y, *_get_constants(graph, graph.reverse_entries, backend))


def _get_constants(
    graph: BipartiteGraph, reverse_entries: Tensor | None, backend: str
) -> tuple[Any, ...]:
    """The arguments of both ops after their two operands."""
    arrays = (graph.indptr, graph.indices, graph.tasks, graph.long_blocks)
    return reverse_entries, *arrays, graph.num_users, backend


def _split_nodes(x: Tensor, num_users: int) -> TensorPair:
    return x[:num_users], x[num_users:]


def _spmm_impl(
    x: Tensor,
    values: Tensor,
    reverse_entries: Tensor | None,
    indptr: Tensor,
    indices: Tensor,
    tasks: Tensor,
    long_blocks: Tensor,
    num_users: int,
    backend: str,
) -> Tensor:
    """`reverse_entries` is None if `values` are symmetric constants."""
    executor = choose_executor(backend, x)
    graph = GraphArrays(indptr, indices, values.contiguous(), tasks, long_blocks)
    table = x.to(get_kernel_dtype(executor, x)).contiguous()
    if executor.backend == "reference":
        return reference.spmm(graph, table, num_users).to(x.dtype)
    output = torch.empty_like(table)
    inputs, outputs = _split_nodes(table, num_users), _split_nodes(output, num_users)
    launch_layers(executor, graph, inputs, outputs, (0.0, 1.0))
    return output.to(x.dtype)


def _edge_dot_impl(
    x: Tensor,
    y: Tensor,
    reverse_entries: Tensor,
    indptr: Tensor,
    indices: Tensor,
    tasks: Tensor,
    long_blocks: Tensor,
    num_users: int,
    backend: str,
) -> Tensor:
    executor, dtype = choose_executor(backend, x), numerics.get_compute_dtype(x)
    is_cuda = executor.backend == "cuda"
    x, y = make_contiguous(cast_pair((x, y), x.dtype if is_cuda else dtype))
    if executor.backend == "reference":
        return reference.edge_dot(indptr, indices, x, y, num_users)
    output = x.new_empty(indices.shape, dtype=dtype)
    arguments = [indptr, indices, _split_nodes(x, num_users), _split_nodes(y, num_users), output]
    if is_cuda:
        arguments.append(tasks)
    executor.extension.edge_dot(*arguments, *executor.launch_arguments)
    return output


def _spmm_fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _edge_dot_fake(x: Tensor, y: Tensor, reverse_entries: Tensor, *_: Any) -> Tensor:
    return x.new_empty(reverse_entries.shape, dtype=numerics.get_compute_dtype(x))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, *arrays, ctx.num_users, ctx.backend = inputs
    # Each operand is read only by the gradient of the other.
    ctx.save_for_backward(
        left if right.requires_grad else None, right if left.requires_grad else None, *arrays
    )


def _spmm_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, values, *arrays = ctx.saved_tensors
    constants, grad_x, grad_values = (*arrays, ctx.num_users, ctx.backend), None, None
    if values is not None:
        grad_x = _spmm(grad_output, transpose_values(values, arrays[0]), *constants)
    if x is not None:
        grad_values = _edge_dot(grad_output, x, *constants)
    return grad_x, grad_values, *[None] * len(constants)


def _edge_dot_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, y, *arrays = ctx.saved_tensors
    constants, grad_x, grad_y = (*arrays, ctx.num_users, ctx.backend), None, None
    if y is not None:
        grad_x = _spmm(y, grad_output, *constants)
    if x is not None:
        grad_y = _spmm(x, transpose_values(grad_output, arrays[0]), *constants)
    return grad_x, grad_y, *[None] * len(constants)


def _register_bilinear_op(
    name: str,
    implementation: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    backward: Callable[..., Any],
) -> Callable[..., Tensor]:
    def compute_jvp(inputs: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
        left, right, *constants = inputs
        terms = [
            call_op(first.to(left.dtype), second.to(right.dtype), *constants)
            for first, second in ((tangents[0], right), (left, tangents[1]))
            if first is not None and second is not None
        ]
        return sum(terms[1:], terms[0])

    op = register_op(name, implementation, fake)
    call_op = register_autograd(op, implementation, _setup_context, backward, compute_jvp)
    return call_op


_spmm = _register_bilinear_op("spmm", _spmm_impl, _spmm_fake, _spmm_backward)
_edge_dot = _register_bilinear_op("edge_dot", _edge_dot_impl, _edge_dot_fake, _edge_dot_backward)
