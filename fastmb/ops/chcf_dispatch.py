"""Registers the two CHCF loss ops with torch, with their autograd, and runs them on a backend.

`fused_loss.py` describes their outputs. `compute_grads` requests every gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import LossOperand, LossOptions, LossProblem, PairArrays
from fastmb.ops import backends, fused_loss, numerics
from fastmb.ops.reference import chcf as reference
from fastmb.ops.registration import register_autograd, register_op


def _chcf_loss_impl(
    user_emb: Tensor,
    item_emb: Tensor,
    user_bounds: Tensor,
    item_bounds: Tensor,
    indptr: Tensor,
    indices: Tensor,
    masks: Tensor,
    rows: Tensor,
    row_weights: Tensor | None,
    compute_grads: bool,
    reduction: str,
    backend: str,
    behavior_weights: list[float],
    alpha: float,
    negative_weight: float,
    penalty: str,
    hinge: bool,
    clamp_scores: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = (user_emb, item_emb, user_bounds, item_bounds)
    pairs = PairArrays.make_contiguous(indptr, indices, masks, rows)
    options = LossOptions(behavior_weights, alpha, negative_weight, penalty, hinge, clamp_scores)
    return _compute_outputs(inputs, pairs, options, row_weights, compute_grads, reduction, backend)


def _chcf_loss_from_scores_impl(
    scores: Tensor,
    user_bounds: Tensor,
    item_bounds: Tensor,
    indptr: Tensor,
    indices: Tensor,
    masks: Tensor,
    rows: Tensor,
    row_weights: Tensor | None,
    compute_grads: bool,
    reduction: str,
    backend: str,
    behavior_weights: list[float],
    alpha: float,
    negative_weight: float,
    penalty: str,
    hinge: bool,
    clamp_scores: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = (scores, user_bounds, item_bounds)
    pairs = PairArrays.make_contiguous(indptr, indices, masks, rows)
    options = LossOptions(behavior_weights, alpha, negative_weight, penalty, hinge, clamp_scores)
    return _compute_outputs(inputs, pairs, options, row_weights, compute_grads, reduction, backend)


def _compute_outputs(
    inputs: Sequence[Tensor],
    pairs: PairArrays,
    options: LossOptions,
    row_weights: Tensor | None,
    compute_grads: bool,
    reduction: str,
    backend: str,
) -> Any:
    """`inputs` are the two embeddings or the scores, then the users' and the items' bounds."""
    loss, nan_flag, *grads = outputs = _allocate_outputs(inputs, compute_grads, reduction)
    has_scores = len(inputs) == 3
    backend = backends.choose(backend, inputs[1 if has_scores else 0], loss.dtype, "triton")
    *operands, user_bounds, item_bounds = _cast_inputs(inputs, loss.dtype, backend)
    *operand_grads, user_bounds_grad, item_bounds_grad = (
        grads if compute_grads else [None] * len(grads)
    )
    user_emb, item_emb, user_grad, item_grad = (
        [None] * 4 if has_scores else operands + operand_grads
    )
    problem = LossProblem(
        LossOperand(user_emb, user_bounds, user_grad, user_bounds_grad),
        LossOperand(item_emb, item_bounds, item_grad, item_bounds_grad),
        pairs,
        options,
        None if row_weights is None else row_weights.to(loss.dtype).contiguous(),
        1 / max(pairs.rows.shape[0], 1) if reduction == "mean" else 1.0,
        loss,
        nan_flag,
    )
    op_name = "chcf_loss_from_scores" if has_scores else "chcf_loss"
    args = (*operands, *operand_grads) if has_scores else ()
    if backend == "triton":
        getattr(backends.load_triton_kernels("chcf"), op_name)(*args, problem)
    else:
        fused_loss.run_per_row_backend(backend, reference, op_name, args, problem, inputs)
    return outputs


def _allocate_outputs(inputs: Sequence[Tensor], compute_grads: bool, reduction: str) -> Any:
    first_input, dtype = inputs[0], numerics.get_compute_dtype(*inputs)
    loss = first_input.new_empty(first_input.shape[:1] if reduction == "none" else (), dtype=dtype)
    grads = [loss.new_empty(tensor.shape if compute_grads else 0) for tensor in inputs]
    return loss, loss.new_empty(()), *grads


def _cast_inputs(inputs: Sequence[Tensor], dtype: torch.dtype, backend: str) -> list[Tensor]:
    """The Triton kernels convert as they load; the other backends need `dtype`."""
    return [(tensor if backend == "triton" else tensor.to(dtype)).contiguous() for tensor in inputs]


def _register_loss(name: str, implementation: Callable[..., Any], input_count: int) -> Any:
    """Register `implementation`, whose first `input_count` parameters are differentiable."""
    tensor_count = input_count + len(PairArrays._fields)
    second_derivative_message = f"{name} has no second derivative"

    def run_fake(*args: Any) -> tuple[Tensor, ...]:
        _row_weights, compute_grads, reduction, *_ = args[tensor_count:]
        return _allocate_outputs(args[:input_count], compute_grads, reduction)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _row_weights, has_grads, ctx.reduction, ctx.backend, *ctx.options = inputs[tensor_count:]
        fused_loss.save_for_backward(ctx, inputs[:tensor_count], output, has_grads)

    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Any, ...]:
        def compute_outputs(*tensors: Tensor | None) -> Any:
            return call_op(*tensors, True, ctx.reduction, ctx.backend, *ctx.options)

        return fused_loss.run_backward(
            ctx, grad_outputs, compute_outputs, second_derivative_message
        )

    def jvp(inputs: Sequence[Any], tangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
        _row_weights, compute_grads, reduction, *options = inputs[tensor_count:]
        if compute_grads:
            raise RuntimeError(second_derivative_message)
        # The kernels sum the items' gradients over the users, so those give no per-user tangent.
        item_tangents = tangents[1:4:2] if input_count == 4 else tangents[2:3]
        if reduction == "none" and any(tangent is not None for tangent in item_tangents):
            raise NotImplementedError(
                f"{name} with reduction='none' has no forward-mode derivative for item_emb or "
                "item_bounds; use reverse mode or another reduction"
            )
        loss, nan_flag, *grads = op(*inputs[:tensor_count], None, True, reduction, *options)
        loss_tangent = torch.zeros_like(loss) + nan_flag
        for grad, tangent in zip(grads, tangents[:input_count], strict=True):
            if tangent is not None:
                product = grad * tangent
                loss_tangent = loss_tangent + product.sum(1 if reduction == "none" else None)
        return loss_tangent, None, *[loss.new_empty(0) for _ in grads]

    op = register_op(name, implementation, run_fake)
    call_op = register_autograd(op, implementation, setup_context, backward, jvp)
    return call_op


CHCF_LOSS = _register_loss("chcf_loss", _chcf_loss_impl, input_count=4)
CHCF_LOSS_FROM_SCORES = _register_loss(
    "chcf_loss_from_scores", _chcf_loss_from_scores_impl, input_count=3
)
