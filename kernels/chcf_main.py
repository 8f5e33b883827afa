"""The CHCF loss and its four gradients on tensor cores.

    R = P Qᵀ    S_k = H_k G_kᵀ
    loss[u] = Σ_k λ_k (Σ_{v observed in k} g(S_k − R) + w Σ_{other v} g(R − α S_k))

The formula treats (P, H) and (Q, G) alike, so one launch runs two passes side by side. A program
owns BLOCK_M rows of one side, keeps their gradients in registers, and streams tiles of BLOCK_N
rows of the other side past them: a score tile, the penalty, then dR times the streamed tile. The
user pass gives the loss, dP and dH; the item pass gives dQ and dG. Scoring twice is the price of
having no float atomics.

A side with too few blocks to fill the device is split: split s takes every `num_splits`-th tile
and writes its own partial sums. The main loop has no mask or branch, so its loads are pipelined.
"""

import triton
import triton.language as tl

from fastmb.kernels.chcf_prepare import load_metadata, load_observed
from fastmb.kernels.chcf_terms import compute_terms
from fastmb.kernels.packed_rows import (
    accumulate_emb_grads,
    compute_scores,
    load_slices,
    store_slices,
)
from fastmb.kernels.tiles import TILE_ROWS


@triton.jit
def _run_pass(
    parts_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    emb_grad_ptr: tl.tensor,
    bounds_grad_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    program_index: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    num_splits: tl.tensor,
    behavior_weights: tl.tuple,
    negative_weight: tl.tensor,
    grad_scale: tl.tensor,
    IS_USER_PASS: tl.constexpr,
    HAS_ROW_WEIGHTS: tl.constexpr,
    PENALTY: tl.constexpr,
    USE_HINGE: tl.constexpr,
    CLAMP_SCORES: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    NUM_BEHAVIORS: tl.constexpr = len(behavior_weights)
    padded_users = tl.cdiv(M if IS_USER_PASS else N, TILE_ROWS) * TILE_ROWS
    block_count = tl.cdiv(M, BLOCK_M)
    split, first_row = program_index // block_count, program_index % block_count * BLOCK_M

    packed_row = first_row if IS_USER_PASS else padded_users + first_row
    row_slices = load_slices(parts_ptr, packed_row, BLOCK_M, PADDED_DIM, BLOCK_K, NUM_PARTS)
    row_scale, row_weight = load_metadata(
        metadata_ptr, packed_row, NUM_BEHAVIORS, BLOCK_M, NUM_BEHAVIORS
    )
    row_bounds: tl.tuple = ()
    bounds_grads: tl.tuple = ()
    emb_grads: tl.tuple = ()
    for k in tl.static_range(NUM_BEHAVIORS):
        row_bounds += (load_metadata(metadata_ptr, packed_row, k, BLOCK_M, NUM_BEHAVIORS)[0],)
        bounds_grads += (tl.zeros([BLOCK_M], tl.float32),)
    for _ in tl.static_range(len(row_slices)):
        emb_grads += (tl.zeros([BLOCK_M, BLOCK_K], tl.float32),)
    loss = tl.zeros([BLOCK_M], tl.float32)

    for tile in tl.range(split, tl.cdiv(N, BLOCK_N), num_splits, num_stages=NUM_STAGES):
        first_column = tile * BLOCK_N
        packed_column = padded_users + first_column if IS_USER_PASS else first_column
        column_slices = load_slices(
            parts_ptr, packed_column, BLOCK_N, PADDED_DIM, BLOCK_K, NUM_PARTS
        )
        column_scale, column_weight = load_metadata(
            metadata_ptr, packed_column, NUM_BEHAVIORS, BLOCK_N, NUM_BEHAVIORS
        )
        scores = compute_scores(row_slices, column_slices, NUM_PARTS)
        scores *= row_scale[:, None] * column_scale[None, :]
        if CLAMP_SCORES:
            scores = tl.maximum(scores, 0.0)

        updated_grads: tl.tuple = ()
        for k in tl.static_range(NUM_BEHAVIORS):
            # fmt: off
            if IS_USER_PASS:
                is_observed = load_observed(
                    bitmap_ptr, first_row, first_column, padded_users, k, NUM_BEHAVIORS,
                    BLOCK_M, BLOCK_N,
                )
            else:
                is_observed = load_observed(
                    bitmap_ptr, first_column, first_row, padded_users, k, NUM_BEHAVIORS,
                    BLOCK_N, BLOCK_M,
                ).T
            lower, upper = load_metadata(metadata_ptr, packed_column, k, BLOCK_N, NUM_BEHAVIORS)
            column_bound = tl.where(is_observed, lower[None, :], upper[None, :])
            terms, derivative = compute_terms(
                scores, row_bounds[k][:, None] * column_bound, is_observed, behavior_weights[k],
                behavior_weights[k] * negative_weight, PENALTY, USE_HINGE,
            )
            # fmt: on
            if IS_USER_PASS:
                loss += tl.sum(terms, 1)
            elif HAS_ROW_WEIGHTS:
                derivative *= column_weight[None, :]
            if k == 0:
                score_grad = derivative
            else:
                score_grad += derivative
            updated_grads += (bounds_grads[k] - tl.sum(derivative * column_bound, 1),)
        if emb_grad_ptr is not None:
            bounds_grads = updated_grads
            if CLAMP_SCORES:
                score_grad = tl.where(scores > 0, score_grad, 0.0)
            emb_grads = accumulate_emb_grads(
                emb_grads, score_grad * column_scale[None, :], column_slices, NUM_PARTS
            )

    rows = first_row + tl.arange(0, BLOCK_M)
    output_rows, row_mask = split.to(tl.int64) * M + rows, rows < M
    if IS_USER_PASS:
        tl.store(loss_ptr + output_rows, loss, row_mask)
    if emb_grad_ptr is not None:
        output_scale = grad_scale * row_weight
        for k in tl.static_range(NUM_BEHAVIORS):
            bounds_grad = bounds_grads[k] * output_scale
            tl.store(bounds_grad_ptr + output_rows * NUM_BEHAVIORS + k, bounds_grad, row_mask)
        store_slices(emb_grad_ptr, emb_grads, output_scale, output_rows, row_mask, DIM)


@triton.jit(do_not_specialize=["num_users", "num_items", "user_splits", "item_splits"])
def chcf_kernel(
    parts_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    loss_ptr: tl.tensor,  # (user_splits, num_users)
    user_emb_grad_ptr: tl.tensor,  # (user_splits, num_users, DIM); None: no gradients
    user_bounds_grad_ptr: tl.tensor,
    item_emb_grad_ptr: tl.tensor,  # (item_splits, num_items, DIM)
    item_bounds_grad_ptr: tl.tensor,
    num_users: tl.tensor,
    num_items: tl.tensor,
    user_splits: tl.tensor,
    item_splits: tl.tensor,
    behavior_weights: tl.tuple,
    negative_weight: tl.tensor,
    grad_scale: tl.tensor,
    HAS_ROW_WEIGHTS: tl.constexpr,
    PENALTY: tl.constexpr,
    USE_HINGE: tl.constexpr,
    CLAMP_SCORES: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    item_program = tl.program_id(0) - tl.cdiv(num_users, BLOCK_M) * user_splits
    # fmt: off
    if item_program < 0:
        _run_pass(
            parts_ptr, metadata_ptr, bitmap_ptr, user_emb_grad_ptr, user_bounds_grad_ptr, loss_ptr,
            tl.program_id(0), num_users, num_items, user_splits, behavior_weights, negative_weight,
            grad_scale, True, HAS_ROW_WEIGHTS, PENALTY, USE_HINGE, CLAMP_SCORES, DIM, PADDED_DIM,
            NUM_PARTS, BLOCK_M, BLOCK_N, BLOCK_K, NUM_STAGES,
        )
    elif item_emb_grad_ptr is not None:
        _run_pass(
            parts_ptr, metadata_ptr, bitmap_ptr, item_emb_grad_ptr, item_bounds_grad_ptr, None,
            item_program, num_items, num_users, item_splits, behavior_weights, negative_weight,
            grad_scale, False, HAS_ROW_WEIGHTS, PENALTY, USE_HINGE, CLAMP_SCORES, DIM, PADDED_DIM,
            NUM_PARTS, BLOCK_M, BLOCK_N, BLOCK_K, NUM_STAGES,
        )
    # fmt: on
