"""One Adagrad step on all of a model's parameters, in one launch.

    second_moment += grad²        value −= learning_rate × grad / (√second_moment + eps)

A program owns BLOCK elements of one gradient. A sparse gradient's rows must be distinct.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from fastmb.kernels.arguments import AdagradUpdate
from fastmb.kernels.launch import ceil_div, launch_kernel

_BLOCK = 1024


@triton.jit
def adagrad_kernel(
    value_ptrs: tl.tuple,
    second_moment_ptrs: tl.tuple,
    grad_ptrs: tl.tuple,
    rows_ptrs: tl.tuple,
    learning_rates: tl.tuple,
    grad_sizes: tl.tuple,
    row_sizes: tl.tuple,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    for i in tl.static_range(len(value_ptrs)):
        if (block >= 0) & (block * BLOCK < grad_sizes[i]):
            offsets = block * BLOCK + tl.arange(0, BLOCK)
            mask = offsets < grad_sizes[i]
            grad = tl.load(grad_ptrs[i] + offsets, mask, other=0.0)
            if rows_ptrs[i] is not None:
                rows = tl.load(rows_ptrs[i] + offsets // row_sizes[i], mask, other=0)
                offsets = rows * row_sizes[i] + offsets % row_sizes[i]
            second_moment = tl.load(second_moment_ptrs[i] + offsets, mask, other=0.0) + grad * grad
            value = tl.load(value_ptrs[i] + offsets, mask, other=0.0)
            value -= learning_rates[i] * tl.div_rn(grad, tl.sqrt_rn(second_moment) + eps)
            tl.store(second_moment_ptrs[i] + offsets, second_moment, mask)
            tl.store(value_ptrs[i] + offsets, value, mask)
        block -= (grad_sizes[i] + BLOCK - 1) // BLOCK


def apply_adagrad(updates: Sequence[AdagradUpdate], eps: float) -> None:
    """Apply `updates`, whose tensors are contiguous and float32."""
    grad_sizes = tuple(update.grad.numel() for update in updates)
    row_sizes = tuple(update.grad.shape[1:].numel() for update in updates)
    grid = (sum(ceil_div(size, _BLOCK) for size in grad_sizes),)
    launch_kernel(
        adagrad_kernel, grid, *zip(*updates, strict=True), grad_sizes, row_sizes, eps, _BLOCK
    )
