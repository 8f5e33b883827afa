"""Tensor-core products of the float16 rows that `chcf_prepare.pack_kernel` writes.

A block of rows is a tuple of slices of BLOCK_K columns each, which bounds the live registers.
"""

import triton
import triton.language as tl

from fastmb.kernels.tiles import compute_scale


@triton.jit
def load_slices(
    parts_ptr: tl.tensor,
    first_row: tl.tensor,
    ROWS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_PARTS: tl.constexpr,
) -> tl.tuple:
    """Packed rows as a (high, low) pair for every BLOCK_K columns. One part fills both."""
    parts_ptr += first_row.to(tl.int64) * (NUM_PARTS * PADDED_DIM)
    offsets = (
        tl.arange(0, ROWS)[:, None] * (NUM_PARTS * PADDED_DIM) + tl.arange(0, BLOCK_K)[None, :]
    )
    slices: tl.tuple = ()
    for first_column in tl.static_range(0, PADDED_DIM, BLOCK_K):
        high = tl.load(parts_ptr + first_column + offsets)
        low = high
        if NUM_PARTS == 2:
            low = tl.load(parts_ptr + (PADDED_DIM + first_column) + offsets)
        slices += ((high, low),)
    return slices


@triton.jit
def compute_scores(
    row_slices: tl.tuple,
    column_slices: tl.tuple,
    NUM_PARTS: tl.constexpr,
    FIRST_PART: tl.constexpr = 1,
) -> tl.tensor:
    """The products of packed rows. Tensor cores truncate their sums, so small terms go first.

    Exchanging the operands and passing FIRST_PART=0 adds the same terms in the same order.
    """
    scores = tl.zeros([row_slices[0][0].shape[0], column_slices[0][0].shape[0]], tl.float32)
    if NUM_PARTS == 2:
        for i in tl.static_range(len(row_slices)):
            scores = tl.dot(row_slices[i][FIRST_PART], column_slices[i][1 - FIRST_PART].T, scores)
            scores = tl.dot(row_slices[i][1 - FIRST_PART], column_slices[i][FIRST_PART].T, scores)
    for i in tl.static_range(len(row_slices)):
        scores = tl.dot(row_slices[i][0], column_slices[i][0].T, scores)
    return scores


@triton.jit
def accumulate_emb_grads(
    emb_grads: tl.tuple, score_grad: tl.tensor, column_slices: tl.tuple, NUM_PARTS: tl.constexpr
) -> tl.tuple:
    """`emb_grads` + `score_grad` @ the packed rows, a slice at a time to bound the registers."""
    # Scaling each row of the tile keeps it in float16's range whatever its magnitude.
    scale, inverse_scale = compute_scale(tl.max(tl.abs(score_grad), 1))
    score_grad *= inverse_scale[:, None]
    high = score_grad.to(tl.float16)
    low = (score_grad - high.to(tl.float32)).to(tl.float16)
    updated_grads: tl.tuple = ()
    for i in tl.static_range(len(column_slices)):
        product = tl.zeros(emb_grads[i].shape, tl.float32)
        if NUM_PARTS == 2:
            product = tl.dot(high, column_slices[i][1], tl.dot(low, column_slices[i][0], product))
        product = tl.dot(high, column_slices[i][0], product)
        updated_grads += (emb_grads[i] + product * scale[:, None],)
    return updated_grads


@triton.jit
def store_slices(
    table_ptr: tl.tensor,
    slices: tl.tuple,
    row_scale: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Write float32 `slices` × `row_scale` to the int64 `rows` of a contiguous table."""
    BLOCK_K: tl.constexpr = slices[0].shape[1]
    for i in tl.static_range(len(slices)):
        offs_d = i * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        values, mask = slices[i] * row_scale[:, None], row_mask[:, None] & (offs_d < DIM)
        tl.store(table_ptr + rows[:, None] * DIM + offs_d, values, mask)
