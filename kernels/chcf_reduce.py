"""The last steps of the CHCF loss: adding the splits' partial sums, and applying `grad_output`.

Partial sums are added in a fixed order, so results are deterministic. Program 0 owns the loss, and
each other program owns BLOCK elements of every gradient.
"""

import triton
import triton.language as tl

from fastmb.kernels.tiles import sum_flags

SPLITS_IN_FLIGHT = tl.constexpr(8)


@triton.jit
def _sum_splits(
    partials_ptr: tl.tensor, offsets: tl.tensor, size: tl.tensor, num_splits: tl.tensor
) -> tl.tensor:
    """Columns `offsets` of the sum over a (num_splits, size) table."""
    total = tl.zeros(offsets.shape, tl.float32)
    for first_split in range(0, num_splits, SPLITS_IN_FLIGHT):
        for i in tl.static_range(SPLITS_IN_FLIGHT):
            mask = offsets < tl.where(first_split + i < num_splits, size, 0)
            split_offset = tl.cast(first_split + i, tl.int64) * size
            total += tl.load(partials_ptr + split_offset + offsets, mask, other=0.0)
    return total


@triton.jit
def _reduce_block(
    partials_ptr: tl.tensor,
    output_ptr: tl.tensor,
    size: tl.tensor,
    num_splits: tl.tensor,
    accumulate: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start = (tl.program_id(0) - 1).to(tl.int64) * BLOCK
    if output_ptr is not None and (start < size) & (num_splits >= 0):
        offsets = start + tl.arange(0, BLOCK)
        total = tl.load(output_ptr + offsets, offsets < tl.where(accumulate, size, 0), other=0.0)
        total += _sum_splits(partials_ptr, offsets, size, num_splits)
        tl.store(output_ptr + offsets, total, offsets < size)


@triton.jit(
    do_not_specialize=[
        "num_users",
        "num_items",
        "user_splits",
        "item_splits",
        "flag_count",
        "first_item",
    ]
)
def reduce_kernel(
    loss_partials_ptr: tl.tensor,
    user_emb_partials_ptr: tl.tensor,
    user_bounds_partials_ptr: tl.tensor,
    item_emb_partials_ptr: tl.tensor,
    item_bounds_partials_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    user_emb_grad_ptr: tl.tensor,  # a gradient is None if it is not computed
    user_bounds_grad_ptr: tl.tensor,
    item_emb_grad_ptr: tl.tensor,
    item_bounds_grad_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    nan_flag_ptr: tl.tensor,
    num_users: tl.tensor,
    num_items: tl.tensor,
    user_splits: tl.tensor,
    item_splits: tl.tensor,  # -1 if the items' gradients are already in the outputs
    flag_count: tl.tensor,
    first_item: tl.tensor,  # not 0: add to the loss and user gradients of earlier chunks
    loss_scale: tl.tensor,
    REDUCE_LOSS: tl.constexpr,
    NUM_BEHAVIORS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    accumulate = first_item != 0
    if tl.program_id(0) == 0:
        flag = sum_flags(flags_ptr, flag_count)
        totals = tl.zeros([BLOCK], tl.float32)
        for start in range(0, num_users, BLOCK):
            users = start + tl.arange(0, BLOCK)
            losses = _sum_splits(loss_partials_ptr, users, num_users, user_splits) + flag
            if REDUCE_LOSS:
                totals += losses * loss_scale
            else:
                losses += tl.load(
                    loss_ptr + users, users < tl.where(accumulate, num_users, 0), other=0.0
                )
                tl.store(loss_ptr + users, losses, users < num_users)
                totals += losses * 0.0
        total = tl.sum(totals)
        if REDUCE_LOSS:
            total += tl.load(loss_ptr, accumulate, other=0.0)
            # Every thread loads the scalar and one stores it.
            tl.debug_barrier()
            tl.store(loss_ptr, total)
        tl.store(nan_flag_ptr, total * 0.0)
    else:
        M, N = num_users.to(tl.int64), num_items.to(tl.int64)
        K: tl.constexpr = NUM_BEHAVIORS
        _reduce_block(
            user_emb_partials_ptr, user_emb_grad_ptr, M * DIM, user_splits, accumulate, BLOCK
        )
        _reduce_block(
            user_bounds_partials_ptr, user_bounds_grad_ptr, M * K, user_splits, accumulate, BLOCK
        )
        _reduce_block(item_emb_partials_ptr, item_emb_grad_ptr, N * DIM, item_splits, False, BLOCK)
        _reduce_block(
            item_bounds_partials_ptr, item_bounds_grad_ptr, N * K, item_splits, False, BLOCK
        )


@triton.jit
def _scale_grad(
    grad_ptr: tl.tensor, size: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> None:
    if grad_ptr is not None:
        for start in range(tl.program_id(0).to(tl.int64) * BLOCK, size, tl.num_programs(0) * BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            grad = tl.load(grad_ptr + offsets, offsets < size)
            tl.store(grad_ptr + offsets, grad * scale, offsets < size)


@triton.jit(
    do_not_specialize=["size_0", "size_1", "size_2", "size_3"],
    do_not_specialize_on_alignment=["grad_output_ptr"],
)
def scale_kernel(
    grad_output_ptr: tl.tensor,
    nan_flag_ptr: tl.tensor,
    grad_0_ptr: tl.tensor,
    size_0: tl.tensor,
    grad_1_ptr: tl.tensor,
    size_1: tl.tensor,
    grad_2_ptr: tl.tensor,
    size_2: tl.tensor,
    grad_3_ptr: tl.tensor,
    size_3: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Multiply each gradient in place by `grad_output` + `nan_flag`, which is usually 1."""
    scale = tl.load(grad_output_ptr) + tl.load(nan_flag_ptr)
    if scale != 1.0:
        _scale_grad(grad_0_ptr, size_0, scale, BLOCK)
        _scale_grad(grad_1_ptr, size_1, scale, BLOCK)
        _scale_grad(grad_2_ptr, size_2, scale, BLOCK)
        _scale_grad(grad_3_ptr, size_3, scale, BLOCK)
