"""The launch that prepares the float16 screen of `top_k` and `rank_of`.

A query is a user, or for `rank_of` a user with one target. With u and v as float16 unit vectors,

    |user · item / |user| − (u · v) |item||  ≤  ERROR_BOUND |item| + UNDERFLOW_BOUND / |user|

for the float32 score of `ranking_scores.py`. Thresholds are in these units, score / |user|.

    unit_items    (padded items, BLOCK_D) float16
    item_norms    (padded items, 2) float32: |item|, and ERROR_BOUND |item|
    item_flags    (tiles,) float32: 0, or NaN if a norm in the tile is not finite
    unit_queries  (queries, BLOCK_D) float16
    query_norms   (queries,) float32: |user|, or NaN if the query cannot be ranked
    thresholds    (queries, 2) float32: the target's score (0 for `top_k`, whose screen adds its
                  own) minus and plus twice the bound's last term
    bitmap        (queries, padded items / 32) int32: excluded items, padding and the target

A program owns one tile of items or one query.
"""

import triton
import triton.language as tl

from fastmb.kernels.ranking_scores import compute_exact_scores
from fastmb.kernels.tiles import (
    TILE_ROWS,
    compute_nan_flag,
    compute_scale,
    find_row_range,
    load_rows,
)

# Two roundings of 2^-11. The rest covers float16's subnormals and the sums' roundings: at most
# 2^-20 and 2^-15 + 2^-19 at 256 columns.
ERROR_BOUND = tl.constexpr(2**-10 + 2**-14)
UNDERFLOW_BOUND = tl.constexpr(2.0**-126)
NEGATIVE_INFINITY_BITS = tl.constexpr(-0x7F800001)  # encode_ordered(-inf)


@triton.jit
def _normalize_rows(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Float16 unit vectors and their norms. Scaling first keeps the squares in range."""
    scale, inverse_scale = compute_scale(tl.max(tl.abs(values), 1))
    values *= inverse_scale[:, None]
    norms = tl.sqrt(tl.sum(values * values, 1))
    return (values * (1 / tl.where(norms > 0, norms, 1.0))[:, None]).to(tl.float16), norms * scale


@triton.jit
def compute_target_score(
    user_ptr: tl.tensor,
    item_emb_ptr: tl.tensor,
    target: tl.tensor,
    num_items: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """The exact score of `target`, or NaN if it is out of range."""
    targets = tl.zeros([1], tl.int64) + target
    exists = (targets >= 0) & (targets < num_items)
    scores = compute_exact_scores(user_ptr, item_emb_ptr, targets, exists, DIM)
    return tl.sum(tl.where(exists, scores, float("nan")))


@triton.jit
def _mark_exclusions(
    words_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    target: tl.tensor,
    num_items: tl.tensor,
    word_count: tl.tensor,
) -> tl.tensor:
    """Write one query's bitmap. Returns 0, or NaN if an item is out of range."""
    for first_word in range(0, word_count, 1024):
        offsets = first_word + tl.arange(0, 1024)
        item_counts = tl.maximum(num_items - offsets * 32, 0)
        words = tl.where(item_counts >= 32, 0, -1 << (item_counts & 31))
        words |= tl.where(offsets == target >> 5, 1 << (target & 31), 0)
        tl.store(words_ptr + offsets, words, offsets < word_count)
    tl.debug_barrier()  # other threads set bits in the words that this one stored
    flags = tl.zeros([128], tl.float32)
    for first_entry in range(start, end, 128):
        entries = first_entry + tl.arange(0, 128)
        items = tl.load(indices_ptr + entries, entries < end, other=0)
        is_excluded = tl.load(masks_ptr + entries, entries < end, other=0) != 0
        exists = (items >= 0) & (items < num_items)
        flags = tl.where(is_excluded & ~exists, float("nan"), flags)
        tl.atomic_or(words_ptr + (items >> 5), 1 << (items & 31), is_excluded & exists, "relaxed")
    return compute_nan_flag(flags)


@triton.jit(
    do_not_specialize=[
        "num_rows",
        "num_entries",
        "num_items",
        "item_tiles",
        "word_count",
        "group_count",
        "first_query",
        "targets_per_user",
    ],
    do_not_specialize_on_alignment=[
        "user_emb_ptr",
        "indptr_ptr",
        "indices_ptr",
        "masks_ptr",
        "rows_ptr",
        "targets_ptr",
        "ranks_ptr",
    ],
)
def prepare_kernel(
    user_emb_ptr: tl.tensor,
    item_emb_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    unit_items_ptr: tl.tensor,
    item_norms_ptr: tl.tensor,
    item_flags_ptr: tl.tensor,
    unit_queries_ptr: tl.tensor,
    query_norms_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    maxima_ptr: tl.tensor,  # None for `rank_of`
    targets_ptr: tl.tensor,  # this and `ranks_ptr` are None for `top_k`
    ranks_ptr: tl.tensor,
    num_rows: tl.tensor,
    num_entries: tl.tensor,
    num_items: tl.tensor,
    item_tiles: tl.tensor,  # 0 if an earlier chunk of queries has packed the items
    word_count: tl.tensor,
    group_count: tl.tensor,
    first_query: tl.tensor,
    targets_per_user: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    offs_d = tl.arange(0, BLOCK_D)
    if tl.program_id(0) < item_tiles:
        items = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        unit_items, norms = _normalize_rows(
            load_rows(item_emb_ptr, items, items < num_items, offs_d, DIM)
        )
        tl.store(unit_items_ptr + items[:, None] * BLOCK_D + offs_d[None, :], unit_items)
        norm_offsets = 2 * items[:, None] + tl.arange(0, 2)[None, :]
        tl.store(item_norms_ptr + norm_offsets, tl.join(norms, norms * ERROR_BOUND))
        tl.store(item_flags_ptr + tl.program_id(0), compute_nan_flag(norms))
    else:
        query = (tl.program_id(0) - item_tiles).to(tl.int64)
        user = (first_query + query) // targets_per_user
        user_ptr = user_emb_ptr + user * DIM
        vector = tl.load(user_ptr + offs_d, offs_d < DIM, other=0.0).to(tl.float32)
        unit_query, user_norms = _normalize_rows(vector[None, :])
        tl.store(unit_queries_ptr + query * BLOCK_D + offs_d[None, :], unit_query)
        norm = tl.sum(user_norms)
        start, end, is_valid = find_row_range(
            indptr_ptr, tl.load(rows_ptr + user), num_rows, num_entries
        )
        flag = tl.where(is_valid, norm * 0.0, float("nan"))

        target, threshold = tl.full([], -1, tl.int32), tl.zeros([], tl.float32)
        divisor = tl.where(norm == 0, 1.0, norm)
        if targets_ptr is not None:
            target_index = tl.load(targets_ptr + first_query + query)
            score = compute_target_score(user_ptr, item_emb_ptr, target_index, num_items, DIM)
            flag += score * 0.0
            target = target_index.to(tl.int32)
            # Every item ties for a zero user. A NaN threshold passes no item.
            threshold = tl.where(norm == 0, -float("inf"), score / divisor) + flag
            tl.store(ranks_ptr + first_query + query, 1)
        else:
            for first_group in range(0, group_count, 512):
                groups = first_group + tl.arange(0, 512)
                tl.store(
                    maxima_ptr + query * group_count + groups,
                    NEGATIVE_INFINITY_BITS,
                    groups < group_count,
                )
        margin = tl.full([], UNDERFLOW_BOUND, tl.float32) * 2 / divisor
        tl.store(thresholds_ptr + 2 * query, threshold - margin)
        tl.store(thresholds_ptr + 2 * query + 1, threshold + margin)
        words_ptr = bitmap_ptr + query * word_count
        flag += _mark_exclusions(
            words_ptr, indices_ptr, masks_ptr, start, end, target, num_items, word_count
        )
        tl.store(query_norms_ptr + query, norm + flag)
