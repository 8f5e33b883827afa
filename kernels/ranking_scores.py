"""The exact score that the ranking ops share, and the keys that order items by it."""

import triton
import triton.language as tl

from fastmb.kernels.tiles import load_rows

SENTINEL_KEY = tl.constexpr(-(2**63) + 1)  # below the key of every item


@triton.jit
def compute_exact_scores(
    user_ptr: tl.tensor,
    item_emb_ptr: tl.tensor,
    items: tl.tensor,
    item_mask: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """The float32 dot products of one user with `items`.

    The order of every addition is written out, since that of `tl.sum` depends on the layout that
    the compiler picks. So a pair has the same bits in every kernel, and equal items tie.
    """
    COUNT: tl.constexpr = items.shape[0]
    sums = tl.zeros([COUNT, 32], tl.float32)
    for first_column in tl.static_range(0, DIM, 32):
        offs_d = first_column + tl.arange(0, 32)
        user = tl.load(user_ptr + offs_d, offs_d < DIM, other=0.0).to(tl.float32)
        item_rows = load_rows(item_emb_ptr, items, item_mask, offs_d, DIM)
        sums = tl.fma(item_rows, tl.broadcast_to(user[None, :], [COUNT, 32]), sums)
    for level in tl.static_range(5):
        sums = tl.sum(tl.reshape(sums, [COUNT, 16 >> level, 2]), 2)
    return tl.reshape(sums, [COUNT]) + 0.0  # -0 becomes +0


@triton.jit(do_not_specialize=["num_users", "num_items"])
def score_pairs_kernel(
    user_emb_ptr: tl.tensor,
    item_emb_ptr: tl.tensor,
    users_ptr: tl.tensor,
    items_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    num_users: tl.tensor,
    num_items: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """A program scores one pair, or writes NaN if an index is out of range."""
    pair = tl.program_id(0)
    offs_pair = pair + tl.arange(0, 1)
    user, items = tl.load(users_ptr + pair), tl.load(items_ptr + offs_pair)
    scores = tl.full([1], float("nan"), tl.float32)
    if (user >= 0) & (user < num_users):
        item_mask = (items >= 0) & (items < num_items)
        user_ptr = user_emb_ptr + user * DIM
        exact_scores = compute_exact_scores(user_ptr, item_emb_ptr, items, item_mask, DIM)
        scores = tl.where(item_mask, exact_scores, scores)
    tl.store(scores_ptr + offs_pair, scores)


@triton.jit
def encode_ordered(values: tl.tensor) -> tl.tensor:
    """float32 as int32 of the same order."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def decode_ordered(bits: tl.tensor) -> tl.tensor:
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def pack_keys(scores: tl.tensor, items: tl.tensor) -> tl.tensor:
    """Distinct int64 keys that order by score, then by lower index."""
    return encode_ordered(scores).to(tl.int64) << 32 | (0x7FFFFFFF - items).to(tl.int64)


@triton.jit
def unpack_keys(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Scores and items. SENTINEL_KEY gives -inf and -1."""
    scores, items = decode_ordered((keys >> 32).to(tl.int32)), 0x7FFFFFFF - (keys & 0x7FFFFFFF)
    is_sentinel = keys == SENTINEL_KEY
    return tl.where(is_sentinel, -float("inf"), scores), tl.where(is_sentinel, -1, items)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """Population count. The interpreter has no intrinsic; the compiler recognizes this form."""
    words = words.to(tl.uint32, bitcast=True)
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
