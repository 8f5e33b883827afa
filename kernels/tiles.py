"""Device functions that the loss and ranking kernels share."""

import triton
import triton.language as tl

TILE_ROWS = tl.constexpr(64)  # packed tables are padded to this, so main loops need no masks


@triton.jit
def load_rows(
    table_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, offs_d: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Columns `offs_d` of `rows` of a contiguous table, as float32. Masked entries are 0."""
    offsets = rows.to(tl.int64)[:, None] * DIM + offs_d[None, :]
    mask = row_mask[:, None] & (offs_d < DIM)[None, :]
    return tl.load(table_ptr + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def compute_scale(max_abs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Powers of two (scale, 1 / scale) that bring `max_abs` into [2^14, 2^15), the top of
    float16's range. Both are normal numbers for any `max_abs`."""
    bits = tl.maximum(max_abs.to(tl.int32, bitcast=True) & 0x7F800000, 15 << 23) - (14 << 23)
    return bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def compute_nan_flag(values: tl.tensor) -> tl.tensor:
    """0, or NaN if any of `values` is not finite. Hinges and maxima would discard such values."""
    return tl.sum(values * 0.0)


@triton.jit
def sum_flags(flags_ptr: tl.tensor, flag_count: tl.tensor) -> tl.tensor:
    """The sum of `flag_count` results of `compute_nan_flag`."""
    flags = tl.zeros([1024], tl.float32)
    for start in range(0, flag_count, 1024):
        offsets = start + tl.arange(0, 1024)
        flags += tl.load(flags_ptr + offsets, offsets < flag_count, other=0.0)
    return tl.sum(flags)


@triton.jit
def find_row_range(
    indptr_ptr: tl.tensor, row: tl.tensor, num_rows: tl.tensor, num_entries: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first entry and the end of a CSR row, and whether it is valid. A row that is out of
    range or has a malformed pointer is empty."""
    exists = (row >= 0) & (row < num_rows)
    start = tl.load(indptr_ptr + row, exists, other=0)
    end = tl.load(indptr_ptr + row + 1, exists, other=0)
    is_valid = exists & (start >= 0) & (start <= end) & (end <= num_entries)
    return tl.where(is_valid, start, 0), tl.where(is_valid, end, 0), is_valid


@triton.jit
def expand_words(words: tl.tensor) -> tl.tensor:
    """(M, W) bitmap words as (M, 32 W) booleans. Each thread tests the bits it owns."""
    is_set = (words[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]) != 0
    return tl.reshape(is_set, [words.shape[0], words.shape[1] * 32])
