"""The exact step of `top_k` and `rank_of`: rescoring the items that the screen left in the bitmap.

A program owns one query and its scratch rows. It takes the candidates in index order, a window at
a time, so any number of near ties costs linear time and bounded memory. Its threads pass data
through the scratch rows, with a barrier between each write and the reads that follow, and again
before the next write.
"""

import triton
import triton.language as tl

from fastmb.kernels.ranking_prepare import compute_target_score
from fastmb.kernels.ranking_scores import (
    SENTINEL_KEY,
    compute_exact_scores,
    count_bits,
    pack_keys,
    unpack_keys,
)
from fastmb.kernels.tiles import TILE_ROWS, sum_flags


@triton.jit
def _extract_candidates(
    words_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    first_word: tl.tensor,
    word_count: tl.tensor,
    window_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write the items of the next `window_size` set bits from `first_word` on. Returns their
    number and the word to resume from, whose block is left with the bits that did not fit."""
    count = tl.full([], 0, tl.int32)
    while (first_word < word_count) & (count < window_size):
        offsets = first_word + tl.arange(0, BLOCK)
        words = tl.load(words_ptr + offsets, offsets < word_count, other=0)
        bit_counts = count_bits(words)
        positions = count + tl.cumsum(bit_counts, 0) - bit_counts
        count += tl.sum(bit_counts)
        for _ in range(tl.max(bit_counts)):
            is_taken = (words != 0) & (positions < window_size)
            lowest_bit = count_bits(~words & words - 1)
            tl.store(candidates_ptr + positions, offsets * 32 + lowest_bit, is_taken)
            words = tl.where(is_taken, words & words - 1, words)
            positions += 1
        if count > window_size:
            tl.store(words_ptr + offsets, words, offsets < word_count)
        else:
            first_word += BLOCK
    tl.debug_barrier()
    return tl.minimum(count, window_size), first_word


@triton.jit
def _write_top_keys(
    keys_ptr: tl.tensor,
    output_ptr: tl.tensor,
    key_count: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the k largest keys in order. A key's position is the number of larger ones: unlike a
    sorting network, that serves every k with one compiled kernel."""
    for start in range(0, key_count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        keys = tl.load(keys_ptr + offsets, offsets < key_count, other=SENTINEL_KEY)
        positions = tl.zeros([BLOCK], tl.int32)
        for other in tl.range(0, key_count, loop_unroll_factor=8):
            positions += (tl.load(keys_ptr + other) > keys).to(tl.int32)
        tl.store(output_ptr + positions, keys, (offsets < key_count) & (positions < k))
    tl.debug_barrier()


@triton.jit
def _write_results(
    keys_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    key_count: tl.tensor,
    k: tl.tensor,
    flag: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One query's k results from its sorted keys. If `flag` is NaN, so are the scores."""
    for start in range(0, k, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        keys = tl.load(keys_ptr + offsets, offsets < key_count, other=SENTINEL_KEY)
        scores, items = unpack_keys(keys)
        tl.store(scores_ptr + offsets, scores + flag, offsets < k)
        tl.store(indices_ptr + offsets, items, offsets < k)


@triton.jit(
    do_not_specialize=["word_count", "window_size", "k"],
    do_not_specialize_on_alignment=["user_emb_ptr", "scores_ptr", "indices_ptr"],
)
def select_kernel(
    user_emb_ptr: tl.tensor,
    item_emb_ptr: tl.tensor,
    item_flags_ptr: tl.tensor,
    query_norms_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    scratch_ptr: tl.tensor,  # (queries, 2 × (window_size + k)) int64
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    word_count: tl.tensor,
    window_size: tl.tensor,
    k: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    user_ptr, words_ptr = user_emb_ptr + query * DIM, bitmap_ptr + query * word_count
    candidates_ptr = scratch_ptr + query * 2 * (window_size + k)
    top_keys_ptr = candidates_ptr + window_size  # the best so far, sorted
    keys_ptr = top_keys_ptr + k  # a copy of those, then the window's keys
    norm = tl.load(query_norms_ptr + query)
    flag = tl.load(item_flags_ptr) + norm * 0.0
    first_word = tl.where(flag == 0, 0, word_count)
    top_count, kth_key = tl.full([], 0, tl.int32), tl.full([], SENTINEL_KEY, tl.int64)

    while first_word < word_count:
        count, first_word = _extract_candidates(
            words_ptr, candidates_ptr, first_word, word_count, window_size, BLOCK
        )
        best_keys = tl.full([BLOCK_ITEMS], SENTINEL_KEY, tl.int64)
        for start in range(0, count, BLOCK_ITEMS):
            offsets = start + tl.arange(0, BLOCK_ITEMS)
            items = tl.load(candidates_ptr + offsets, offsets < count, other=0).to(tl.int32)
            scores = compute_exact_scores(user_ptr, item_emb_ptr, items, offsets < count, DIM)
            keys = tl.where(offsets < count, pack_keys(scores, items), SENTINEL_KEY)
            tl.store(keys_ptr + top_count + offsets, keys, offsets < count)
            best_keys = tl.maximum(best_keys, keys)
        tl.debug_barrier()
        # Later items lose ties, so a window of ties needs no merge.
        if tl.max(best_keys) > kth_key:
            for first_key in range(0, top_count, BLOCK):
                positions = first_key + tl.arange(0, BLOCK)
                top_keys = tl.load(top_keys_ptr + positions, positions < top_count)
                tl.store(keys_ptr + positions, top_keys, positions < top_count)
            tl.debug_barrier()
            _write_top_keys(keys_ptr, top_keys_ptr, top_count + count, k, BLOCK)
            top_count = tl.minimum(top_count + count, k)
            kth_key = tl.load(top_keys_ptr + k - 1, top_count == k, other=SENTINEL_KEY)
        if (norm == 0) & (top_count == k):  # every item ties for a zero user
            first_word = word_count
    _write_results(
        top_keys_ptr, scores_ptr + query * k, indices_ptr + query * k, top_count, k, flag, BLOCK
    )


@triton.jit(
    do_not_specialize=["num_items", "word_count", "window_size", "first_query", "targets_per_user"],
    do_not_specialize_on_alignment=["user_emb_ptr", "targets_ptr", "ranks_ptr"],
)
def resolve_ranks_kernel(
    user_emb_ptr: tl.tensor,
    item_emb_ptr: tl.tensor,
    item_flags_ptr: tl.tensor,
    query_norms_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    scratch_ptr: tl.tensor,  # (queries, window_size) int64
    targets_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    num_items: tl.tensor,
    word_count: tl.tensor,
    window_size: tl.tensor,
    first_query: tl.tensor,
    targets_per_user: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
) -> None:
    """Add the undecided items that score at least as much as the target to the screen's count."""
    query = tl.program_id(0).to(tl.int64)
    user_ptr = user_emb_ptr + (first_query + query) // targets_per_user * DIM
    words_ptr, candidates_ptr = bitmap_ptr + query * word_count, scratch_ptr + query * window_size
    target, rank = (
        tl.load(targets_ptr + first_query + query),
        tl.load(ranks_ptr + first_query + query),
    )
    target_score = compute_target_score(user_ptr, item_emb_ptr, target, num_items, DIM)
    is_valid = tl.load(item_flags_ptr) + tl.load(query_norms_ptr + query) * 0.0 == 0
    first_word = tl.where(is_valid, 0, word_count)
    counts = tl.zeros([BLOCK_ITEMS], tl.int32)
    while first_word < word_count:
        count, first_word = _extract_candidates(
            words_ptr, candidates_ptr, first_word, word_count, window_size, BLOCK
        )
        for start in range(0, count, BLOCK_ITEMS):
            offsets = start + tl.arange(0, BLOCK_ITEMS)
            items = tl.load(candidates_ptr + offsets, offsets < count, other=0)
            scores = compute_exact_scores(user_ptr, item_emb_ptr, items, offsets < count, DIM)
            counts += ((scores >= target_score) & (offsets < count)).to(tl.int32)
        tl.debug_barrier()
    # Raising would need a sync, so a query that cannot be ranked comes after every item.
    rank = tl.where(is_valid, rank + tl.sum(counts), num_items + 1)
    tl.debug_barrier()  # every thread loaded the rank that one of them now stores
    tl.store(ranks_ptr + first_query + query, tl.where(target == -1, -1, rank))


@triton.jit(
    do_not_specialize=["num_items", "word_count"],
    do_not_specialize_on_alignment=["user_emb_ptr", "keys_ptr", "flags_ptr"],
)
def all_keys_kernel(
    user_emb_ptr: tl.tensor,
    item_emb_ptr: tl.tensor,
    item_flags_ptr: tl.tensor,
    query_norms_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    flags_ptr: tl.tensor,  # for each query: 0, or NaN if it cannot be ranked
    num_items: tl.tensor,
    word_count: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """The key of every item, for a k too large to screen. A program owns a tile of one query."""
    tile_count = tl.cdiv(num_items, TILE_ROWS)
    query, tile = (tl.program_id(0) // tile_count).to(tl.int64), tl.program_id(0) % tile_count
    items = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    words = tl.load(bitmap_ptr + query * word_count + (items >> 5))
    is_allowed = (words >> (items & 31) & 1) == 0
    scores = compute_exact_scores(user_emb_ptr + query * DIM, item_emb_ptr, items, is_allowed, DIM)
    keys = tl.where(is_allowed, pack_keys(scores, items), SENTINEL_KEY)
    tl.store(keys_ptr + query * num_items + items, keys, items < num_items)
    if tile == 0:
        flag = sum_flags(item_flags_ptr, tile_count) + tl.load(query_norms_ptr + query) * 0.0
        tl.store(flags_ptr + query, flag)


@triton.jit(
    do_not_specialize=["key_count", "k"],
    do_not_specialize_on_alignment=["scores_ptr", "indices_ptr"],
)
def unpack_kernel(
    keys_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    key_count: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The results of each query's `key_count` sorted keys."""
    query = tl.program_id(0).to(tl.int64)
    flag = tl.load(flags_ptr + query)
    keys_ptr += query * key_count
    key_count = tl.where(flag == 0, key_count, 0)
    _write_results(
        keys_ptr, scores_ptr + query * k, indices_ptr + query * k, key_count, k, flag, BLOCK
    )
