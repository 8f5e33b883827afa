"""Registers the softmax op with torch, with its autograd, and runs it on a backend.

`fused_loss.py` describes its outputs. Without `targets` the loss is the log-sum-exp.
"""

from typing import Any

from torch import Tensor

from fastmb.kernels.arguments import SoftmaxProblem
from fastmb.ops import backends, fused_loss, numerics
from fastmb.ops.reference import softmax as reference
from fastmb.ops.registration import register_autograd, register_op

_SECOND_DERIVATIVE_MESSAGE = "softmax_loss and logsumexp_scores have no second derivative"


def _softmax_loss_impl(
    queries: Tensor,
    keys: Tensor,
    targets: Tensor | None,
    row_weights: Tensor | None,
    compute_queries_grad: bool,
    compute_keys_grad: bool,
    reduction: str,
    temperature: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    outputs = _allocate_outputs(
        queries, keys, targets, row_weights, compute_queries_grad, compute_keys_grad, reduction
    )
    loss, nan_flag, queries_grad, keys_grad = outputs
    if targets is not None and targets.is_cpu:
        _check_target_range(targets, len(keys))
    backend = backends.choose(backend, queries, loss.dtype, "triton")
    if backend != "triton":  # its kernels convert as they load
        queries, keys = queries.to(loss.dtype), keys.to(loss.dtype)
    problem = SoftmaxProblem(
        queries.contiguous(),
        keys.contiguous(),
        None if targets is None else targets.contiguous(),
        None if row_weights is None else row_weights.to(loss.dtype).contiguous(),
        queries_grad if compute_queries_grad else None,
        keys_grad if compute_keys_grad else None,
        loss,
        nan_flag,
        1 / temperature,
        1 / max(len(queries), 1) if reduction == "mean" else 1.0,
    )
    if backend == "triton":
        backends.load_triton_kernels("softmax").softmax_loss(problem)
    else:
        fused_loss.run_per_row_backend(backend, reference, "softmax_loss", (), problem, problem[:2])
    return outputs


def _allocate_outputs(queries: Tensor, keys: Tensor, *args: Any) -> Any:
    _targets, _row_weights, compute_queries_grad, compute_keys_grad, reduction, *_ = args
    dtype = numerics.get_compute_dtype(queries, keys)
    loss = queries.new_empty(queries.shape[:1] if reduction == "none" else (), dtype=dtype)
    queries_grad = loss.new_empty(queries.shape if compute_queries_grad else 0)
    keys_grad = loss.new_empty(keys.shape if compute_keys_grad else 0)
    return loss, loss.new_empty(()), queries_grad, keys_grad


def _check_target_range(targets: Tensor, num_keys: int) -> None:
    if (is_invalid := targets.clamp(0, num_keys - 1) != targets).any():
        raise IndexError(
            f"targets has index {targets[is_invalid][0]}, but keys has {num_keys} rows"
        )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.reduction, ctx.temperature, ctx.backend = inputs[6:]
    has_grads = inputs[4:6] == ctx.needs_input_grad[:2]
    fused_loss.save_for_backward(ctx, inputs[:3], output, has_grads)


def _backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Any, ...]:
    def compute_outputs(*tensors: Tensor | None) -> Any:
        options = (ctx.reduction, ctx.temperature, ctx.backend)
        return SOFTMAX_LOSS(*tensors, *ctx.needs_input_grad[:2], *options)

    return fused_loss.run_backward(ctx, grad_outputs, compute_outputs, _SECOND_DERIVATIVE_MESSAGE)


SOFTMAX_LOSS: Any = register_autograd(
    register_op("softmax_loss", _softmax_loss_impl, _allocate_outputs),
    _softmax_loss_impl,
    _setup_context,
    _backward,
)
