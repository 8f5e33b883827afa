"""`cascade`: the layers, transforms and block sum of `CascadeGCN`, as one op in each direction.

With Pₖ the propagation of block k, and Wₖ the transform after it (or the identity)::

    y₀ = P₀ x,    yₖ = Pₖ (yₖ₋₁ Wₖ₋₁)

The op returns every block as two tensors, users then items, with the sum of all blocks in place of
the last if `sum_blocks`. The transforms' gradients read the blocks, so these are outputs, which
makes the op twice differentiable. The embeddings share one dtype; the transforms are float32, or
float64 if the embeddings are.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.ops.cascade_backward import (
    cascade_backward,
    collect_block_grads,
    compose_backward,
    split_graphs,
)
from fastmb.ops.executor import (
    TensorPair,
    add_pairs,
    allocate_like,
    choose_executor,
    make_contiguous,
)
from fastmb.ops.layers import get_layer_weights, run_layers
from fastmb.ops.linear import apply_linear
from fastmb.ops.propagate import complete_tangents, propagate_op
from fastmb.ops.registration import is_forward_ad_active, register_autograd, register_op


def _cascade_impl(
    user_emb: Tensor,
    item_emb: Tensor,
    user_transforms: Tensor | None,
    item_transforms: Tensor | None,
    graph_arrays: list[Tensor],
    reverse_entries: list[Tensor | None],
    layers: list[int],
    combine: str,
    sum_blocks: bool,
    backend: str,
) -> list[Tensor]:
    """`graph_arrays` holds the `GraphArrays` of each block, concatenated. `reverse_entries` has
    None for each block whose values are symmetric."""
    executor, embeddings = choose_executor(backend, user_emb), (user_emb, item_emb)
    blocks: list[TensorPair] = []
    for k, graph in enumerate(split_graphs(graph_arrays)):
        if k and user_transforms is not None and item_transforms is not None:
            weights = make_contiguous((user_transforms[k - 1], item_transforms[k - 1]))
            embeddings = apply_linear(executor, embeddings, weights)
        addends = blocks if sum_blocks and k == len(layers) - 1 else []
        layer_weights = get_layer_weights(layers[k], combine)
        embeddings = run_layers(executor, graph, embeddings, layer_weights, addends)
        blocks.append(embeddings)
    return [emb for block in blocks for emb in block]


def _cascade_fake(
    user_emb: Tensor,
    item_emb: Tensor,
    user_transforms: Tensor | None,
    item_transforms: Tensor | None,
    graph_arrays: list[Tensor],
    reverse_entries: list[Tensor | None],
    layers: list[int],
    combine: str,
    sum_blocks: bool,
    backend: str,
) -> list[Tensor]:
    return [emb for _ in layers for emb in allocate_like((user_emb, item_emb))]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    user_emb, item_emb, user_transforms, item_transforms, graph_arrays, *options = inputs
    reverse_entries, ctx.layers, ctx.combine, ctx.sum_blocks, ctx.backend = options
    ctx.shapes, ctx.array_count = (user_emb.shape, item_emb.shape), len(graph_arrays)
    is_learned = user_transforms is not None and (
        user_transforms.requires_grad or item_transforms.requires_grad
    )
    tensors = (*graph_arrays, *reverse_entries, *(output[:-2] if is_learned else []))
    ctx.save_for_backward(user_transforms, item_transforms, *tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    user_transforms, item_transforms, *tensors = ctx.saved_tensors
    graph_arrays, tensors = tensors[: ctx.array_count], tensors[ctx.array_count :]
    reverse_entries, blocks = tensors[: len(ctx.layers)], tensors[len(ctx.layers) :]
    constants = (graph_arrays, reverse_entries, ctx.layers, ctx.combine, ctx.backend)
    grads: Sequence[Tensor | None] = ()
    if any(grad is not None for grad in grad_outputs):
        grad_blocks = collect_block_grads(grad_outputs, ctx.shapes, ctx.sum_blocks)
        is_differentiated = torch.is_grad_enabled() or is_forward_ad_active()
        run_backward = compose_backward if is_differentiated else cascade_backward
        grads = run_backward(grad_blocks, blocks, user_transforms, item_transforms, *constants)
    return *grads, *[None] * (4 - len(grads)), *[None] * 6  # 4 operands, then 6 constants


def _compute_jvp(inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Tensor]:
    """dyₖ = Pₖ (dyₖ₋₁ Wₖ₋₁ + yₖ₋₁ dWₖ₋₁)."""
    graph_arrays, reverse_entries, layers, combine, sum_blocks, backend = inputs[4:]
    transforms, transform_tangents, dtype = inputs[2:4], tangents[2:4], inputs[0].dtype
    blocks = cascade(*inputs) if any(t is not None for t in transform_tangents) else []

    def transform_tangent(k: int, side: int, tangent: Tensor) -> Tensor:
        tangent = tangent @ transforms[side][k].to(dtype)
        if transform_tangents[side] is not None:
            tangent = tangent + blocks[2 * k + side] @ transform_tangents[side][k].to(dtype)
        return tangent.to(dtype)  # autocast may have lowered it

    pair, block_tangents = complete_tangents(inputs[:2], tangents[:2]), []
    for k, graph in enumerate(split_graphs(graph_arrays)):
        if k and transforms[0] is not None:
            pair = transform_tangent(k - 1, 0, pair[0]), transform_tangent(k - 1, 1, pair[1])
        layer_weights = get_layer_weights(layers[k], combine)
        pair = propagate_op(*pair, *graph, reverse_entries[k], layer_weights, backend)
        block_tangents.append(pair)
    if sum_blocks:
        block_tangents[-1] = functools.reduce(add_pairs, block_tangents)
    return [tangent for pair in block_tangents for tangent in pair]


cascade: Any = register_autograd(
    register_op("cascade", _cascade_impl, _cascade_fake),
    _cascade_impl,
    _setup_context,
    _backward,
    _compute_jvp,
)
