"""The float16 screen: bounds on every score from one tensor-core product.

A program owns BLOCK_M queries and every `num_splits`-th tile of BLOCK_N items, and with them those
words of the bitmap. `ranking_prepare.py` has the layout and the error bound.

`top_k` scans twice. `maxima_kernel` keeps the best lower bound of each group of items, and
`threshold_kernel` takes the k-th largest of those: at least k items score that much.
`collect_kernel` then replaces the bitmap with the items whose upper bound reaches the threshold.
Groups are strided, so a catalogue that is sorted by popularity gives as tight a threshold.

`rank_of` scans once. `count_kernel` counts the items whose lower bound reaches the target's score,
and replaces the bitmap with those that the bounds leave undecided.

Only integer atomics are used, so the order of the programs does not matter.
"""

import triton
import triton.language as tl

from fastmb.kernels.ranking_prepare import NEGATIVE_INFINITY_BITS
from fastmb.kernels.ranking_scores import count_bits, decode_ordered, encode_ordered
from fastmb.kernels.tiles import TILE_ROWS, expand_words, sum_flags


@triton.jit
def _load_queries(
    unit_queries_ptr: tl.tensor,
    num_queries: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's queries: their indices, which of them exist, and their unit vectors."""
    queries = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offsets = queries[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    row_mask = queries < num_queries
    return queries, row_mask, tl.load(unit_queries_ptr + offsets, row_mask[:, None], other=0.0)


@triton.jit
def _compute_bounds(
    unit_queries: tl.tensor,
    unit_items_ptr: tl.tensor,
    item_norms_ptr: tl.tensor,
    tile: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lower and upper bounds on a tile of scores."""
    BLOCK_D: tl.constexpr = unit_queries.shape[1]
    first_item = tl.cast(tile, tl.int64) * BLOCK_N
    offsets = tl.arange(0, BLOCK_N)[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    cosines = tl.dot(unit_queries, tl.load(unit_items_ptr + first_item * BLOCK_D + offsets).T)
    norm_offsets = tl.reshape(tl.arange(0, 2 * BLOCK_N), [BLOCK_N, 2])
    norms, margins = tl.split(tl.load(item_norms_ptr + 2 * first_item + norm_offsets))
    norms = tl.broadcast_to(norms[None, :], cosines.shape)
    margins = tl.broadcast_to(margins[None, :], cosines.shape)
    return tl.fma(cosines, norms, -margins), tl.fma(cosines, norms, margins)


@triton.jit
def _get_word_ptrs(
    bitmap_ptr: tl.tensor, queries: tl.tensor, tile_count: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """The queries' bitmap words for tile 0."""
    WORDS: tl.constexpr = BLOCK_N // 32
    return bitmap_ptr + queries[:, None] * tile_count * WORDS + tl.arange(0, WORDS)[None, :]


@triton.jit
def _pack_words(is_set: tl.tensor) -> tl.tensor:
    """The inverse of `expand_words`."""
    # A thread holds 2 of every 8 columns of a tensor-core tile. Summing its own bits first makes
    # their values immediate operands.
    is_set = tl.reshape(is_set, [is_set.shape[0], is_set.shape[1] // 32, 4, 4, 2])
    shifts = 8 * tl.arange(0, 4)[:, None, None] + tl.arange(0, 2)[None, None, :]
    bits = tl.sum(tl.sum(tl.where(is_set, (1 << shifts)[None, None, :, :, :], 0), 4), 2)
    return tl.sum(bits << 2 * tl.arange(0, 4)[None, None, :], 2)


@triton.jit
def _merge_item_flags(item_flags_ptr: tl.tensor, item_count: tl.tensor) -> None:
    """The first program folds the tiles' flags into the first flag, for the next launch."""
    if tl.program_id(0) + tl.program_id(1) == 0:
        flag = sum_flags(item_flags_ptr, item_count // TILE_ROWS)
        tl.store(item_flags_ptr, flag, flag != 0)


@triton.jit(do_not_specialize=["num_queries", "tile_count", "group_count"])
def maxima_kernel(
    unit_items_ptr: tl.tensor,
    item_norms_ptr: tl.tensor,
    item_flags_ptr: tl.tensor,
    unit_queries_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    num_queries: tl.tensor,
    tile_count: tl.tensor,
    maxima_ptr: tl.tensor,
    group_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    _merge_item_flags(item_flags_ptr, tile_count * BLOCK_N)
    queries, row_mask, unit_queries = _load_queries(unit_queries_ptr, num_queries, BLOCK_M, BLOCK_D)
    word_ptrs = _get_word_ptrs(bitmap_ptr, queries, tile_count, BLOCK_N)
    maxima = tl.full([BLOCK_M, BLOCK_N], -float("inf"), tl.float32)
    for tile in tl.range(tl.program_id(1), tile_count, tl.num_programs(1), num_stages=NUM_STAGES):
        lower = _compute_bounds(unit_queries, unit_items_ptr, item_norms_ptr, tile, BLOCK_N)[0]
        excluded = tl.load(word_ptrs + tile * (BLOCK_N // 32), row_mask[:, None], other=0)
        maxima = tl.where(expand_words(excluded), maxima, tl.maximum(maxima, lower))
    groups = tl.program_id(1) * BLOCK_N % group_count + tl.arange(0, BLOCK_N)
    maxima_ptrs = maxima_ptr + queries[:, None] * group_count + groups[None, :]
    tl.atomic_max(maxima_ptrs, encode_ordered(maxima), row_mask[:, None], "relaxed")


@triton.jit(do_not_specialize=["group_count", "k"])
def threshold_kernel(
    maxima_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    group_count: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program finds one query's k-th largest maximum, a bit at a time from the sign down.
    Leaving out the low bits only lowers the threshold."""
    maxima_ptr += tl.program_id(0) * (group_count // BLOCK) * BLOCK
    threshold = tl.full([], -(2**31), tl.int32)
    for bit in range(31, 9, -1):
        candidate = threshold ^ (tl.full([], 1, tl.int32) << bit)
        counts = tl.zeros([BLOCK], tl.int32)
        for start in range(0, group_count, BLOCK):
            counts += (tl.load(maxima_ptr + start + tl.arange(0, BLOCK)) >= candidate).to(tl.int32)
        threshold = tl.where(tl.sum(counts) >= k, candidate, threshold)
    threshold = decode_ordered(tl.maximum(threshold, NEGATIVE_INFINITY_BITS))
    thresholds_ptr += 2 * tl.program_id(0)
    tl.store(thresholds_ptr, tl.load(thresholds_ptr) + threshold)


@triton.jit(do_not_specialize=["num_queries", "tile_count"])
def collect_kernel(
    unit_items_ptr: tl.tensor,
    item_norms_ptr: tl.tensor,
    item_flags_ptr: tl.tensor,
    unit_queries_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    num_queries: tl.tensor,
    tile_count: tl.tensor,
    thresholds_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    queries, row_mask, unit_queries = _load_queries(unit_queries_ptr, num_queries, BLOCK_M, BLOCK_D)
    word_ptrs = _get_word_ptrs(bitmap_ptr, queries, tile_count, BLOCK_N)
    thresholds = tl.load(thresholds_ptr + 2 * queries, row_mask, other=0.0)[:, None]
    for tile in tl.range(tl.program_id(1), tile_count, tl.num_programs(1), num_stages=NUM_STAGES):
        upper = _compute_bounds(unit_queries, unit_items_ptr, item_norms_ptr, tile, BLOCK_N)[1]
        tile_ptrs = word_ptrs + tile * (BLOCK_N // 32)
        excluded = tl.load(tile_ptrs, row_mask[:, None], other=0)
        tl.store(tile_ptrs, _pack_words(upper >= thresholds) & ~excluded, row_mask[:, None])


@triton.jit(
    do_not_specialize=["num_queries", "tile_count"], do_not_specialize_on_alignment=["ranks_ptr"]
)
def count_kernel(
    unit_items_ptr: tl.tensor,
    item_norms_ptr: tl.tensor,
    item_flags_ptr: tl.tensor,
    unit_queries_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    num_queries: tl.tensor,
    tile_count: tl.tensor,
    thresholds_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    _merge_item_flags(item_flags_ptr, tile_count * BLOCK_N)
    queries, row_mask, unit_queries = _load_queries(unit_queries_ptr, num_queries, BLOCK_M, BLOCK_D)
    word_ptrs = _get_word_ptrs(bitmap_ptr, queries, tile_count, BLOCK_N)
    thresholds = tl.load(thresholds_ptr + 2 * queries, row_mask, other=0.0)[:, None]
    high_thresholds = tl.load(thresholds_ptr + 2 * queries + 1, row_mask, other=0.0)[:, None]
    counts = tl.zeros([BLOCK_M, BLOCK_N // 32], tl.int32)
    for tile in tl.range(tl.program_id(1), tile_count, tl.num_programs(1), num_stages=NUM_STAGES):
        lower, upper = _compute_bounds(unit_queries, unit_items_ptr, item_norms_ptr, tile, BLOCK_N)
        tile_ptrs = word_ptrs + tile * (BLOCK_N // 32)
        allowed = ~tl.load(tile_ptrs, row_mask[:, None], other=0)
        outranking = _pack_words(lower >= high_thresholds) & allowed
        counts += count_bits(outranking)
        undecided = _pack_words(upper >= thresholds) & allowed & ~outranking
        tl.store(tile_ptrs, undecided, row_mask[:, None])
    tl.atomic_add(ranks_ptr + queries, tl.sum(counts, 1).to(tl.int64), row_mask, "relaxed")
