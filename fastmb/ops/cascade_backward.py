"""The backward pass of `cascade`: as one op, and composed of differentiable ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import GraphArrays
from fastmb.ops.executor import (
    TensorPair,
    add_pairs,
    allocate_like,
    choose_executor,
    make_contiguous,
)
from fastmb.ops.layers import get_layer_weights, run_layers, transpose_graph
from fastmb.ops.linear import apply_linear
from fastmb.ops.propagate import propagate_op
from fastmb.ops.registration import register_op


def _backpropagate(
    grad_blocks: Sequence[TensorPair | None],
    propagate_block: Callable[[int, TensorPair, list[TensorPair]], TensorPair],
    backpropagate_transform: Callable[[int, TensorPair, TensorPair | None], TensorPair] | None,
) -> TensorPair:
    """The gradient of the cascade's input, from the gradients that reach each block directly.

    `propagate_block(k, grads, addends)` returns Pₖᵀ grads + Σ addends, and
    `backpropagate_transform(k, grads, addends)` returns grads Wₖᵀ + addends.
    """
    grads = grad_blocks[-1]
    assert grads is not None
    for k in reversed(range(len(grad_blocks) - 1)):
        addends = grad_blocks[k]
        if backpropagate_transform:
            grads = backpropagate_transform(k, propagate_block(k + 1, grads, []), addends)
        else:
            grads = propagate_block(k + 1, grads, [addends] if addends else [])
    return propagate_block(0, grads, [])


def _cascade_backward_impl(
    grad_blocks: list[Tensor | None],
    blocks: list[Tensor],
    user_transforms: Tensor | None,
    item_transforms: Tensor | None,
    graph_arrays: list[Tensor],
    reverse_entries: list[Tensor | None],
    layers: list[int],
    combine: str,
    backend: str,
) -> list[Tensor]:
    """The gradients of both embeddings, then of both transforms if `blocks` (the transforms'
    inputs) is not empty. `grad_blocks` are contiguous, and not None for the last block."""
    grad_pairs, graphs = _split_pairs(grad_blocks), _transpose_graphs(graph_arrays, reverse_entries)
    executor = choose_executor(backend, grad_pairs[-1][0])

    def propagate_block(k: int, grads: TensorPair, addends: list[TensorPair]) -> TensorPair:
        return run_layers(
            executor, graphs[k], grads, get_layer_weights(layers[k], combine), addends
        )

    if user_transforms is None or item_transforms is None:
        return list(_backpropagate(grad_pairs, propagate_block, None))
    grad_transforms = list(allocate_like((user_transforms, item_transforms))) if blocks else []

    def backpropagate_transform(
        k: int, grads: TensorPair, addends: TensorPair | None
    ) -> TensorPair:
        return apply_linear(
            executor,
            grads,
            make_contiguous((user_transforms[k], item_transforms[k])),
            transpose_weights=True,
            addends=addends,
            saved_inputs=(blocks[2 * k], blocks[2 * k + 1]) if blocks else None,
            grad_weights=(grad_transforms[0][k], grad_transforms[1][k]) if blocks else None,
        )

    return [*_backpropagate(grad_pairs, propagate_block, backpropagate_transform), *grad_transforms]


def _cascade_backward_fake(
    grad_blocks: list[Tensor | None],
    blocks: list[Tensor],
    user_transforms: Tensor | None,
    item_transforms: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    templates = [*grad_blocks[-2:], *((user_transforms, item_transforms) if blocks else ())]
    return [tensor.new_empty(tensor.shape) for tensor in templates if tensor is not None]


def compose_backward(
    grad_blocks: list[Tensor | None],
    blocks: list[Tensor],
    user_transforms: Tensor | None,
    item_transforms: Tensor | None,
    graph_arrays: list[Tensor],
    reverse_entries: list[Tensor | None],
    layers: list[int],
    combine: str,
    backend: str,
) -> list[Tensor]:
    """`_cascade_backward_impl` from differentiable ops, for a second derivative in either mode."""
    grad_pairs, graphs = _split_pairs(grad_blocks), _transpose_graphs(graph_arrays, reverse_entries)

    def propagate_block(k: int, grads: TensorPair, addends: list[TensorPair]) -> TensorPair:
        layer_weights = get_layer_weights(layers[k], combine)
        grads = propagate_op(*grads, *graphs[k], reverse_entries[k], layer_weights, backend)
        return functools.reduce(add_pairs, addends, grads)

    if user_transforms is None or item_transforms is None:
        return list(_backpropagate(grad_pairs, propagate_block, None))
    grad_weights: tuple[list[Tensor], ...] = ([], []) if blocks else ()

    def backpropagate_transform(
        k: int, grads: TensorPair, addends: TensorPair | None
    ) -> TensorPair:
        for side, side_grads in enumerate(grad_weights):
            side_grads.insert(0, blocks[2 * k + side].T @ grads[side])
        dtype = grads[0].dtype
        grads = grads[0] @ user_transforms[k].T.to(dtype), grads[1] @ item_transforms[k].T.to(dtype)
        return add_pairs(grads, addends) if addends else grads

    grad_embeddings = _backpropagate(grad_pairs, propagate_block, backpropagate_transform)
    return [*grad_embeddings, *map(torch.stack, grad_weights)]


def collect_block_grads(
    grad_outputs: list[Tensor | None], shapes: tuple[torch.Size, torch.Size], sum_blocks: bool
) -> list[Tensor | None]:
    """Each block's direct gradient, contiguous. Only a block before the last can have None, and
    then for both of its tensors."""
    template = next(grad for grad in grad_outputs if grad is not None)

    def complete_pair(grads: list[Tensor | None]) -> TensorPair:
        users, items = (
            template.new_zeros(shape) if grad is None else grad.contiguous()
            for grad, shape in zip(grads, shapes, strict=True)
        )
        return users, items

    last_grads = complete_pair(grad_outputs[-2:])
    grad_blocks: list[Tensor | None] = []
    for index in range(0, len(grad_outputs) - 2, 2):
        grads = grad_outputs[index : index + 2]
        if grads[0] is None and grads[1] is None:
            grad_blocks += last_grads if sum_blocks else grads
        else:
            pair = complete_pair(grads)
            grad_blocks += add_pairs(pair, last_grads) if sum_blocks else pair
    return [*grad_blocks, *last_grads]


def _split_pairs(tensors: list[Tensor | None]) -> list[Any]:
    """Consecutive tensors as pairs, and None for two Nones."""
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return [None if pair[0] is None else pair for pair in pairs]


def split_graphs(graph_arrays: list[Tensor]) -> list[GraphArrays]:
    size = len(GraphArrays._fields)
    return [GraphArrays(*graph_arrays[i : i + size]) for i in range(0, len(graph_arrays), size)]


def _transpose_graphs(
    graph_arrays: list[Tensor], reverse_entries: list[Tensor | None]
) -> list[GraphArrays]:
    return list(map(transpose_graph, split_graphs(graph_arrays), reverse_entries))


cascade_backward = register_op("cascade_backward", _cascade_backward_impl, _cascade_backward_fake)
