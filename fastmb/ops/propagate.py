"""`propagate`: checks, registration with torch, and autograd."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import GraphArrays
from fastmb.ops import backends, checks, numerics
from fastmb.ops.executor import TensorPair, allocate_like, choose_executor
from fastmb.ops.graph import BipartiteGraph
from fastmb.ops.graph_checks import cast_embeddings, check_graph, restore_dtypes
from fastmb.ops.layers import COMBINE_MODES, get_layer_weights, run_layers, transpose_graph
from fastmb.ops.registration import register_autograd, register_op

DEFAULT_LAYERS = 3


def propagate(
    graph: BipartiteGraph,
    user_emb: Tensor,
    item_emb: Tensor,
    *,
    layers: int | None = None,
    combine: str | None = None,
    layer_weights: Sequence[float] | None = None,
    edge_weight: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """LightGCN: the mean of layers 0 to `layers`, saving none of them for the backward pass.

    With Â[u, v] = A[u, v] / √(degree of u × degree of v), each layer is::

        users, items = Â @ items, Â.T @ users

    Args:
        graph: on the embeddings' device.
        user_emb: (graph.num_users, d).
        item_emb: (graph.num_items, d).
        layers: 0 or more. The default is 3, or one less than the length of `layer_weights`.
        combine: the "mean" of the layers, which is the default, their "sum", or the "last".
        layer_weights: in place of `combine`, the numbers (w0, ..., wL) of a weighted sum.
        edge_weight: the entries of A, not negative, in the order in which the graph was given its
            edges; they multiply those of a weighted graph. As in PyG, an edge index with both
            directions has a weight for each, and a degree is the sum of a node's incoming weights,
            so a random 0/1 mask is edge dropout. It gets no gradient.
        backend: "auto", "reference", "cpp", "avx512", "avx2", "portable" or "cuda".

    Returns:
        (num_users, d) and (num_items, d) embeddings, each in its input's dtype, or in autocast's.
        Sums accumulate in float32 or float64; 16-bit layers are rounded as they are stored, which
        halves the memory traffic.
    """
    checks.check_embeddings(user_emb, item_emb)
    check_graph(graph, user_emb, item_emb, edge_weight)
    layer_weights = _resolve_layer_weights(layers, combine, layer_weights)
    backends.check_backend_name(backend, "cuda")
    embeddings = cast_embeddings(user_emb, item_emb)
    if layer_weights != [1.0]:
        arrays = graph.get_arrays(numerics.get_compute_dtype(*embeddings), edge_weight, backend)
        reverse_entries = graph.get_reverse_entries(edge_weight)
        embeddings = propagate_op(*embeddings, *arrays, reverse_entries, layer_weights, backend)
    return restore_dtypes(embeddings, user_emb, item_emb)


def _resolve_layer_weights(
    layers: int | None, combine: str | None, layer_weights: Sequence[float] | None
) -> list[float]:
    if layers is not None:
        layers = checks.check_integer("layers", layers, minimum=0)
    if layer_weights is None:
        combine = "mean" if combine is None else combine
        checks.check_choice("combine", combine, COMBINE_MODES)
        return get_layer_weights(DEFAULT_LAYERS if layers is None else layers, combine)
    if combine is not None:
        raise ValueError(f"pass combine or layer_weights, not both; got combine={combine!r}")
    if not isinstance(layer_weights, Sequence):
        raise TypeError(
            f"layer_weights must be a sequence of numbers; got {type(layer_weights).__name__}. "
            "Convert constants with .tolist(); for learned weights, combine the results of spmm"
        )
    if not layer_weights or not all(
        isinstance(weight, float | numbers.Real) and abs(weight) <= sys.float_info.max
        for weight in layer_weights
    ):
        raise ValueError(f"layer_weights must be one or more finite numbers; got {layer_weights}")
    if layers not in (None, len(layer_weights) - 1):
        raise ValueError(
            f"layer_weights must have one weight for each of layers 0 to {layers}; "
            f"got {len(layer_weights)}"
        )
    return [float(weight) for weight in layer_weights]


def _propagate_impl(
    user_emb: Tensor,
    item_emb: Tensor,
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    tasks: Tensor,
    long_blocks: Tensor,
    reverse_entries: Tensor | None,
    layer_weights: list[float],
    backend: str,
) -> tuple[Tensor, Tensor]:
    """`reverse_entries` is None if `values` are symmetric."""
    graph = GraphArrays(indptr, indices, values, tasks, long_blocks)
    executor = choose_executor(backend, user_emb)
    return run_layers(executor, graph, (user_emb, item_emb), layer_weights)


def _propagate_fake(user_emb: Tensor, item_emb: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return allocate_like((user_emb, item_emb))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: TensorPair) -> None:
    _user_emb, _item_emb, *arrays, ctx.layer_weights, ctx.backend = inputs
    ctx.save_for_backward(*arrays)


def _backward(ctx: Any, grad_users: Tensor, grad_items: Tensor) -> tuple[Tensor | None, ...]:
    # The op is linear, so its derivative is the op on the transposed matrix, to any order.
    *arrays, reverse_entries = ctx.saved_tensors
    graph = transpose_graph(GraphArrays(*arrays), reverse_entries)
    constants = (*graph, reverse_entries, ctx.layer_weights, ctx.backend)
    return *propagate_op(grad_users, grad_items, *constants), *[None] * len(constants)


def complete_tangents(embeddings: Sequence[Tensor], tangents: Sequence[Any]) -> TensorPair:
    """The tangents of both `embeddings` in their dtype, with zeros for one that is None."""
    users, items = (
        torch.zeros_like(emb) if tangent is None else tangent.to(emb.dtype)
        for emb, tangent in zip(embeddings, tangents, strict=True)
    )
    return users, items


propagate_op: Any = register_autograd(
    register_op("propagate", _propagate_impl, _propagate_fake),
    _propagate_impl,
    _setup_context,
    _backward,
    lambda inputs, tangents: propagate_op(
        *complete_tangents(inputs[:2], tangents[:2]), *inputs[2:]
    ),
)
