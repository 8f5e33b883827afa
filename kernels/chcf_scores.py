"""The CHCF loss of supplied scores and its three gradients, in one pass over the block.

The formula and the splits are those of `chcf_main.py`. Memory bounds the speed, so there is no item
pass: a program owns BLOCK_M users, writes their dR a tile at a time, and with it that tile's
partial sum of dG, one for each block of users.
"""

import triton
import triton.language as tl

from fastmb.kernels.chcf_prepare import load_metadata, load_observed, report_nan_flag
from fastmb.kernels.chcf_terms import compute_terms
from fastmb.kernels.tiles import TILE_ROWS


@triton.jit(do_not_specialize=["num_users", "num_items"])
def chcf_scores_kernel(
    scores_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    loss_ptr: tl.tensor,  # (splits, num_users)
    grad_scores_ptr: tl.tensor,  # None: no gradients
    user_bounds_grad_ptr: tl.tensor,  # (splits, num_users, NUM_BEHAVIORS)
    item_bounds_grad_ptr: tl.tensor,  # (blocks of users, num_items, NUM_BEHAVIORS)
    num_users: tl.tensor,
    num_items: tl.tensor,
    stride_sm: tl.tensor,
    behavior_weights: tl.tuple,
    negative_weight: tl.tensor,
    grad_scale: tl.tensor,
    PENALTY: tl.constexpr,
    USE_HINGE: tl.constexpr,
    CLAMP_SCORES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    NUM_BEHAVIORS: tl.constexpr = len(behavior_weights)
    padded_users = tl.cdiv(num_users, TILE_ROWS) * TILE_ROWS
    first_user, split = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    users = first_user + tl.arange(0, BLOCK_M)
    row_mask = users < num_users
    user_weights = load_metadata(metadata_ptr, first_user, NUM_BEHAVIORS, BLOCK_M, NUM_BEHAVIORS)[1]
    user_weights *= grad_scale
    user_bounds: tl.tuple = ()
    bounds_grads: tl.tuple = ()
    for k in tl.static_range(NUM_BEHAVIORS):
        user_bounds += (load_metadata(metadata_ptr, first_user, k, BLOCK_M, NUM_BEHAVIORS),)
        bounds_grads += (tl.zeros([BLOCK_M], tl.float32),)
    loss, flags = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)

    for tile in tl.range(
        split, tl.cdiv(num_items, BLOCK_N), tl.num_programs(1), num_stages=NUM_STAGES
    ):
        first_item = tile * BLOCK_N
        items = first_item + tl.arange(0, BLOCK_N)
        offsets = users.to(tl.int64)[:, None] * stride_sm + items[None, :]
        mask = row_mask[:, None] & (items < num_items)[None, :]
        scores = tl.load(scores_ptr + offsets, mask, other=0.0).to(tl.float32)
        flags += scores * 0.0
        if CLAMP_SCORES:
            scores = tl.maximum(scores, 0.0)
        score_grad = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        updated_grads: tl.tuple = ()
        for k in tl.static_range(NUM_BEHAVIORS):
            # fmt: off
            is_observed = load_observed(
                bitmap_ptr, first_user, first_item, padded_users, k, NUM_BEHAVIORS, BLOCK_M, BLOCK_N
            )
            lower, upper = load_metadata(
                metadata_ptr, padded_users + first_item, k, BLOCK_N, NUM_BEHAVIORS
            )
            item_bound = tl.where(is_observed, lower[None, :], upper[None, :])
            user_bound, scaled_bound = user_bounds[k][0][:, None], user_bounds[k][1][:, None]
            terms, derivative = compute_terms(
                scores, user_bound * item_bound, is_observed, behavior_weights[k],
                behavior_weights[k] * negative_weight, PENALTY, USE_HINGE,
            )
            # fmt: on
            loss += terms
            derivative *= user_weights[:, None]
            score_grad += derivative
            updated_grads += (bounds_grads[k] - tl.sum(derivative * item_bound, 1),)
            if grad_scores_ptr is not None:
                item_grad = -tl.sum(derivative * tl.where(is_observed, user_bound, scaled_bound), 0)
                item_offsets = (tl.program_id(0).to(tl.int64) * num_items + items) * NUM_BEHAVIORS
                tl.store(item_bounds_grad_ptr + item_offsets + k, item_grad, items < num_items)
        if grad_scores_ptr is not None:
            bounds_grads = updated_grads
            if CLAMP_SCORES:
                score_grad = tl.where(scores > 0, score_grad, 0.0)
            tl.store(grad_scores_ptr + offsets, score_grad, mask)

    report_nan_flag(flags_ptr, flags)
    partial_rows = split.to(tl.int64) * num_users + users
    tl.store(loss_ptr + partial_rows, tl.sum(loss, 1), row_mask)
    if grad_scores_ptr is not None:
        for k in tl.static_range(NUM_BEHAVIORS):
            tl.store(
                user_bounds_grad_ptr + partial_rows * NUM_BEHAVIORS + k, bounds_grads[k], row_mask
            )
