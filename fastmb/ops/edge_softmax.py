"""`edge_softmax`, and `broadcast_row_sums`, the linear op that its derivatives are made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.ops import backends, numerics
from fastmb.ops.executor import allocate_reduction_scratch, choose_executor
from fastmb.ops.graph import BipartiteGraph
from fastmb.ops.graph_checks import check_entry_values
from fastmb.ops.reference import propagate as reference
from fastmb.ops.registration import register_autograd, register_op


def edge_softmax(graph: BipartiteGraph, scores: Tensor, *, backend: str = "auto") -> Tensor:
    """The softmax of `scores` over each node's incoming edges.

    With `source, target = graph.edge_index` it equals, without overflow::

        scores.exp() / scores.new_zeros(num_nodes).index_add(0, target, scores.exp())[target]

    Args:
        graph: on the device of `scores`.
        scores: (2E,), in the order of `graph.edge_index`. A score of −inf masks its edge: the
            result is 0, even if all of the node's edges are masked.
        backend: as for `propagate`.

    Returns:
        (2E,) in float32, or float64 if `scores` is, also under autocast.
    """
    check_entry_values(graph, "scores", scores)
    backends.check_backend_name(backend, "cuda")
    scores = scores.to(numerics.get_compute_dtype(scores))
    return _edge_softmax(scores, graph.indptr, graph.tasks, graph.num_users, backend)


def _run_row_kernel(
    name: str,
    reduction_count: int,
    values: Tensor,
    indptr: Tensor,
    tasks: Tensor,
    num_users: int,
    backend: str,
) -> Tensor:
    """Run the function `name` of the backend, which reduces each row `reduction_count` times."""
    executor, values = choose_executor(backend, values), values.contiguous()
    if executor.backend == "reference":
        return getattr(reference, name)(indptr, values)
    output = torch.empty_like(values)
    arguments: list[Any] = [indptr, values, output]
    if executor.backend == "cuda":
        arguments = [tasks, values, output]
        for _ in range(reduction_count):
            arguments.append(allocate_reduction_scratch(indptr, tasks, num_users))
    getattr(executor.extension, name)(*arguments, *executor.launch_arguments)
    return output


def _edge_softmax_impl(
    scores: Tensor, indptr: Tensor, tasks: Tensor, num_users: int, backend: str
) -> Tensor:
    return _run_row_kernel("edge_softmax", 2, scores, indptr, tasks, num_users, backend)


def _row_sums_impl(
    values: Tensor, indptr: Tensor, tasks: Tensor, num_users: int, backend: str
) -> Tensor:
    """For each entry, the sum of `values` over its row."""
    return _run_row_kernel("broadcast_row_sums", 1, values, indptr, tasks, num_users, backend)


def _allocate_output(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _multiply_by_jacobian(probabilities: Tensor, vector: Tensor, *constants: Any) -> Tensor:
    """The softmax's Jacobian is symmetric, so this serves both modes."""
    products = probabilities * vector
    return torch.addcmul(products, probabilities, _row_sums(products, *constants), value=-1)


def _setup_softmax_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _scores, *arrays, ctx.num_users, ctx.backend = inputs
    ctx.save_for_backward(output, *arrays)


def _softmax_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    probabilities, *arrays = ctx.saved_tensors
    constants = (*arrays, ctx.num_users, ctx.backend)
    return _multiply_by_jacobian(probabilities, grad_output, *constants), *[None] * len(constants)


def _softmax_jvp(inputs: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
    return _multiply_by_jacobian(_edge_softmax(*inputs), tangents[0], *inputs[1:])


def _setup_row_sums_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _values, *arrays, ctx.num_users, ctx.backend = inputs
    ctx.save_for_backward(*arrays)


def _row_sums_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    constants = (*ctx.saved_tensors, ctx.num_users, ctx.backend)
    return _row_sums(grad_output, *constants), *[None] * len(constants)


_edge_softmax = register_autograd(
    register_op("edge_softmax", _edge_softmax_impl, _allocate_output),
    _edge_softmax_impl,
    _setup_softmax_context,
    _softmax_backward,
    _softmax_jvp,
)
_row_sums: Any = register_autograd(
    register_op("broadcast_row_sums", _row_sums_impl, _allocate_output),
    _row_sums_impl,
    _setup_row_sums_context,
    _row_sums_backward,
    lambda inputs, tangents: _row_sums(tangents[0], *inputs[1:]),
)
