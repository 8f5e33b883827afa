"""What the CHCF and softmax losses share: running a backend, and autograd.

A fused loss op returns the loss, a scalar that is NaN if the loss is not finite and else 0, and a
gradient for each of its leading floating-point inputs, which is empty unless requested. The
gradients are those of the reduced loss, or of `loss @ row_weights` if `reduction` is "none". They
are differentiable outputs whose derivative raises, so every route to a second derivative is an
error.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import LossProblem, SoftmaxProblem
from fastmb.ops import backends, numerics
from fastmb.ops.registration import is_plain_eager, register_constant_op

REDUCTIONS = ("sum", "mean", "none")


def run_per_row_backend(
    backend: str,
    reference: ModuleType,
    op_name: str,
    args: Sequence[Any],
    problem: LossProblem | SoftmaxProblem,
    inputs: Sequence[Tensor],
) -> None:
    """Call `op_name(*args, problem)` of `reference` or of a CPU backend. Those compute a loss for
    each row of `inputs[0]`, so this reduces it and checks that `inputs` are finite."""
    loss, row_weights, batch_size = problem.loss, problem.row_weights, inputs[0].shape[0]
    if row_weights is None:
        row_weights = loss.new_full((batch_size,), problem.scale)
    per_row = problem._replace(row_weights=row_weights, loss=loss.new_empty(batch_size))
    if backend == "reference":
        with torch.autocast(loss.device.type, enabled=False):
            getattr(reference, op_name)(*args, per_row)
    else:
        getattr(backends.load_extension(backend), op_name)(*args, per_row, torch.get_num_threads())
    reduced = per_row.loss if loss.dim() else (per_row.loss * row_weights).sum()
    torch.add(reduced, numerics.compute_nan_flag(loss.dtype, *inputs), out=loss)
    torch.sum(loss * 0, dim=None, out=problem.nan_flag)


def save_for_backward(
    ctx: Any, tensors: Sequence[Tensor | None], output: Sequence[Tensor], has_grads: bool
) -> None:
    """Save the gradients in `output` if `has_grads`, or else the input `tensors`."""
    _loss, nan_flag, *grads = output
    ctx.has_grads = has_grads
    ctx.mark_non_differentiable(nan_flag)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(nan_flag, *(grads if has_grads else tensors))


def run_backward(
    ctx: Any,
    grad_outputs: Sequence[Tensor | None],
    compute_outputs: Callable[..., Sequence[Tensor]],
    second_derivative_message: str,
) -> tuple[Tensor | None, ...]:
    """The gradient of each argument. `ctx` has `reduction` and `backend`. If the forward pass
    saved its input tensors, `compute_outputs(*tensors, row_weights)` runs the op again."""
    grad_output, *other_grads = grad_outputs
    for grad in other_grads:
        if grad is not None:
            grad_output = _raise_error(grad, second_derivative_message)
    needs_grad = ctx.needs_input_grad
    if grad_output is None:
        return (None,) * len(needs_grad)
    nan_flag, *grads = ctx.saved_tensors
    if not ctx.has_grads:
        row_weights = grad_output if ctx.reduction == "none" else None
        _loss, _nan_flag, *grads = compute_outputs(*grads, row_weights)
        grad_output = grad_output if row_weights is None else grad_output.new_ones(())
    indices = [index for index in range(len(grads)) if needs_grad[index]]
    grads = _scale_grads([grads[index] for index in indices], grad_output, nan_flag, ctx.backend)
    return tuple(map(dict(zip(indices, grads, strict=True)).get, range(len(needs_grad))))


def _scale_grads(
    grads: list[Tensor], grad_output: Tensor, nan_flag: Tensor, backend: str
) -> list[Tensor]:
    """Loss scalers inspect gradients, so those of a non-finite loss become NaN."""
    # Scaling in place avoids a (num_items, dim) copy of the items' gradient.
    if not _can_scale_in_place(grad_output):
        scale = grad_output + nan_flag
        return [grad * scale for grad in grads]
    grads = [grad.detach() for grad in grads]
    # The scaling kernel has no limit on the width, so a tensor of width 1 selects it.
    if backends.choose(backend, nan_flag.view(1), nan_flag.dtype, "triton") == "triton":
        backends.load_triton_kernels("chcf").scale_grads(grads, grad_output, nan_flag)
    elif not (scale := grad_output + nan_flag).is_cpu or scale != 1:
        for grad in grads:
            grad.mul_(scale)
    return grads


def _can_scale_in_place(grad_output: Tensor) -> bool:
    """Whether this backward pass is the saved gradients' last use, and is not being traced."""
    keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
    is_last_use = keeps_graph is not None and not keeps_graph() and not torch.is_grad_enabled()
    return is_last_use and is_plain_eager(grad_output)


def _raise_error_impl(grad: Tensor, message: str) -> Tensor:
    raise RuntimeError(message)


# torch.compile traces backward passes that may never run, so the error must wait for run time.
_raise_error = register_constant_op(
    "raise_error", _raise_error_impl, lambda grad, _message: grad.new_empty(())
)
