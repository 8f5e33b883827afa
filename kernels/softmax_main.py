"""The softmax loss and its two gradients on tensor cores.

    S = Q Kᵀ / T    loss[i] = log Σ_v exp(S[i, v]) − S[i, target[i]]
    dS = diag(w) (softmax(S) − onehot(target))    dQ = dS K / T    dK = dSᵀ Q / T

A program owns BLOCK_M packed rows of one side and streams tiles of BLOCK_N rows of the other past
them. Split s takes every `num_splits`-th tile and writes its own partial sums.

    queries_kernel  a running maximum, and the sums of exp and of exp × key, without the target
    combine_kernel  adds the splits and the target: the loss, dQ, and each query's `statistics`
    keys_kernel     scores again, and turns `statistics` into dS and dK

With the target apart, a loss near 0 and its gradients have no cancellation. Maxima are dot
products, subtracted before the division by T, so the largest exponential is exactly 1.
"""

import triton
import triton.language as tl

from fastmb.kernels.chcf_prepare import load_metadata
from fastmb.kernels.packed_rows import (
    accumulate_emb_grads,
    compute_scores,
    load_slices,
    store_slices,
)
from fastmb.kernels.tiles import TILE_ROWS, load_rows

LOG2_E = tl.constexpr(1.4426950408889634)
# The initial maximum. With −∞, a tile that holds only the target would give NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _load_targets(
    targets_ptr: tl.tensor, rows: tl.tensor, num_queries: tl.tensor, num_keys: tl.tensor
) -> tl.tensor:
    """The int32 targets of `rows`, or -1 for padding and for a target that is out of range."""
    targets = tl.load(targets_ptr + rows, rows < num_queries, other=-1)
    return tl.where((targets >= 0) & (targets < num_keys), targets, -1).to(tl.int32)


@triton.jit
def _get_pair_offsets(first_row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return 2 * first_row + tl.reshape(tl.arange(0, 2 * ROWS), [ROWS, 2])


@triton.jit(do_not_specialize=["num_queries", "num_keys"])
def queries_kernel(
    parts_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    targets_ptr: tl.tensor,  # None: no key is masked
    maxima_ptr: tl.tensor,  # (splits, num_queries)
    sums_ptr: tl.tensor,
    key_sums_ptr: tl.tensor,  # (splits, num_queries, DIM); None: no gradient for the queries
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    inverse_temperature: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    first_row, split = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows, offs_n = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    padded_queries = tl.cdiv(num_queries, TILE_ROWS) * TILE_ROWS
    queries = load_slices(parts_ptr, first_row, BLOCK_M, PADDED_DIM, BLOCK_K, NUM_PARTS)
    query_scale = load_metadata(metadata_ptr, first_row, 0, BLOCK_M, 0)[0]
    if targets_ptr is not None:
        targets = _load_targets(targets_ptr, rows, num_queries, num_keys)
    log2_scale = inverse_temperature * LOG2_E
    maximum, total = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    key_sums: tl.tuple = ()
    for _ in tl.static_range(len(queries)):
        key_sums += (tl.zeros([BLOCK_M, BLOCK_K], tl.float32),)

    tile_count = tl.cdiv(num_keys, BLOCK_N)
    for tile in tl.range(split, tile_count, tl.num_programs(1), num_stages=NUM_STAGES):
        first_key = tile * BLOCK_N
        packed_key = padded_queries + first_key
        keys = load_slices(parts_ptr, packed_key, BLOCK_N, PADDED_DIM, BLOCK_K, NUM_PARTS)
        key_scale = load_metadata(metadata_ptr, packed_key, 0, BLOCK_N, 0)[0]
        scores = compute_scores(queries, keys, NUM_PARTS)
        scores *= query_scale[:, None] * key_scale[None, :]
        mask = (offs_n < num_keys - first_key)[None, :]
        if targets_ptr is not None:
            mask = mask & (offs_n[None, :] != (targets - first_key)[:, None])
        scores = tl.where(mask, scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        exponentials = tl.exp2((scores - new_maximum[:, None]) * log2_scale)
        decay = tl.exp2((maximum - new_maximum) * log2_scale)
        maximum, total = new_maximum, total * decay + tl.sum(exponentials, 1)
        if key_sums_ptr is not None:
            decayed_sums: tl.tuple = ()
            for i in tl.static_range(len(keys)):
                decayed_sums += (key_sums[i] * decay[:, None],)
            key_sums = accumulate_emb_grads(
                decayed_sums, exponentials * key_scale[None, :], keys, NUM_PARTS
            )

    output_rows, row_mask = split.to(tl.int64) * num_queries + rows, rows < num_queries
    tl.store(maxima_ptr + output_rows, maximum, row_mask)
    tl.store(sums_ptr + output_rows, total, row_mask)
    if key_sums_ptr is not None:
        ones = tl.full([BLOCK_M], 1.0, tl.float32)
        store_slices(key_sums_ptr, key_sums, ones, output_rows, row_mask, DIM)


@triton.jit(do_not_specialize=["num_queries", "num_keys", "num_splits"])
def combine_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    key_sums_ptr: tl.tensor,
    loss_ptr: tl.tensor,  # (num_queries,)
    queries_grad_ptr: tl.tensor,
    statistics_ptr: tl.tensor,  # (padded queries, 2): dS / T = [1] × exp((score − [0]) / T)
    target_terms_ptr: tl.tensor,  # (padded queries, 2): the target's bits, and dS / T there
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    num_splits: tl.tensor,
    inverse_temperature: tl.tensor,
    grad_scale: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    first_row, offs_d = tl.program_id(0) * BLOCK_ROWS, tl.arange(0, BLOCK_D)
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    row_mask, log2_scale = rows < num_queries, inverse_temperature * LOG2_E
    maximum = tl.full([BLOCK_ROWS], LOWEST, tl.float32)
    if targets_ptr is not None:
        targets = _load_targets(targets_ptr, rows, num_queries, num_keys)
        target_keys = load_rows(keys_ptr, targets, targets >= 0, offs_d, DIM)
        target_scores = tl.sum(load_rows(queries_ptr, rows, row_mask, offs_d, DIM) * target_keys, 1)
        maximum = target_scores

    other_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    key_sum = tl.zeros([BLOCK_ROWS, BLOCK_D], tl.float32)
    for split in tl.range(num_splits, loop_unroll_factor=8):  # overlaps the loads
        split_rows = tl.cast(split, tl.int64) * num_queries + rows
        split_maximum = tl.load(maxima_ptr + split_rows, row_mask, other=0.0)
        new_maximum = tl.maximum(maximum, split_maximum)
        decay = tl.exp2((maximum - new_maximum) * log2_scale)
        factor = tl.exp2((split_maximum - new_maximum) * log2_scale)
        maximum = new_maximum
        other_sum = other_sum * decay + tl.load(sums_ptr + split_rows, row_mask, other=1.0) * factor
        if key_sums_ptr is not None:
            split_sum = load_rows(key_sums_ptr, split_rows, row_mask, offs_d, DIM)
            key_sum = key_sum * decay[:, None] + split_sum * factor[:, None]

    if targets_ptr is None:
        total = other_sum
        loss = tl.log(total) + maximum * inverse_temperature
    else:
        margin = maximum - target_scores
        total = other_sum + tl.exp2(-margin * log2_scale)
        # log1p(other_sum) where the target has the maximum: Kahan's correction for the rounding.
        correction = tl.where(margin == 0, (other_sum - (total - 1)) / total, 0.0)
        loss = tl.log(total) + correction + margin * inverse_temperature
        loss = tl.where(targets >= 0, loss, float("nan"))
        key_sum -= other_sum[:, None] * target_keys
    tl.store(loss_ptr + rows, loss, row_mask)

    coefficient = tl.where(row_mask, grad_scale * inverse_temperature / total, 0.0)
    if row_weights_ptr is not None:
        coefficient *= tl.load(row_weights_ptr + rows, row_mask, other=0.0)
    if queries_grad_ptr is not None:
        store_slices(queries_grad_ptr, (key_sum,), coefficient, rows.to(tl.int64), row_mask, DIM)
    offsets = _get_pair_offsets(first_row, BLOCK_ROWS)
    tl.store(statistics_ptr + offsets, tl.join(maximum, coefficient))
    if targets_ptr is not None:
        target_bits = targets.to(tl.float32, bitcast=True)
        tl.store(target_terms_ptr + offsets, tl.join(target_bits, -coefficient * other_sum))


@triton.jit(do_not_specialize=["num_queries", "num_keys"])
def keys_kernel(
    parts_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    target_terms_ptr: tl.tensor,  # None: there are no targets
    keys_grad_ptr: tl.tensor,  # (splits, num_keys, DIM)
    num_queries: tl.tensor,
    num_keys: tl.tensor,
    inverse_temperature: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    first_row, split = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows = first_row + tl.arange(0, BLOCK_M)
    packed_key = tl.cdiv(num_queries, TILE_ROWS) * TILE_ROWS + first_row
    keys = load_slices(parts_ptr, packed_key, BLOCK_M, PADDED_DIM, BLOCK_K, NUM_PARTS)
    key_scale = load_metadata(metadata_ptr, packed_key, 0, BLOCK_M, 0)[0]
    log2_scale = inverse_temperature * LOG2_E
    grads: tl.tuple = ()
    for _ in tl.static_range(len(keys)):
        grads += (tl.zeros([BLOCK_M, BLOCK_K], tl.float32),)

    tile_count = tl.cdiv(num_queries, BLOCK_N)
    for tile in tl.range(split, tile_count, tl.num_programs(1), num_stages=NUM_STAGES):
        first_query = tile * BLOCK_N
        queries = load_slices(parts_ptr, first_query, BLOCK_N, PADDED_DIM, BLOCK_K, NUM_PARTS)
        query_scale = load_metadata(metadata_ptr, first_query, 0, BLOCK_N, 0)[0]
        offsets = _get_pair_offsets(first_query, BLOCK_N)
        maximum, coefficient = tl.split(tl.load(statistics_ptr + offsets))
        scores = compute_scores(keys, queries, NUM_PARTS, 0)
        scores *= key_scale[:, None] * query_scale[None, :]
        # The score 0 of a padding key can exceed the maximum.
        exponentials = tl.exp2(tl.minimum(scores - maximum[None, :], 0.0) * log2_scale)
        score_grad = exponentials * (coefficient * query_scale)[None, :]
        if target_terms_ptr is not None:
            target_bits, target_grad = tl.split(tl.load(target_terms_ptr + offsets))
            is_target = rows[:, None] == target_bits.to(tl.int32, bitcast=True)[None, :]
            score_grad = tl.where(is_target, (target_grad * query_scale)[None, :], score_grad)
        grads = accumulate_emb_grads(grads, score_grad, queries, NUM_PARTS)

    output_rows, ones = split.to(tl.int64) * num_keys + rows, tl.full([BLOCK_M], 1.0, tl.float32)
    store_slices(keys_grad_ptr, grads, ones, output_rows, rows < num_keys, DIM)
