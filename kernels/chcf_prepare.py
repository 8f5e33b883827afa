"""The two launches that put a chunk of the CHCF loss into the layout of its main loop.

Users, then items, are numbered as one table, each side padded with zeros to TILE_ROWS. A padding
row has zero scores and zero bounds, so it adds nothing.

    parts     (rows, NUM_PARTS, PADDED_DIM) float16. A row is scale × (high + low) to 22 bits,
              or scale × high to TF32's 11. Each row has its own power-of-two scale.
    metadata  (tiles, NUM_BEHAVIORS + 1, TILE_ROWS, 2) float32: (bound, α × bound) for each
              behaviour, then (scale, row weight).
    bitmap    (items / 32, NUM_BEHAVIORS, users) int32: one bit per observed pair.
    flags     (tiles,) float32: 0, or NaN if an input is not finite or an index is out of range.

A program of `pack_kernel` owns one tile, and one of `mark_kernel` owns one user's bits.
The softmax packs its queries and keys with NUM_BEHAVIORS = 0.
"""

import triton
import triton.language as tl

from fastmb.kernels.tiles import (
    TILE_ROWS,
    compute_nan_flag,
    compute_scale,
    expand_words,
    find_row_range,
    load_rows,
)


@triton.jit
def _get_metadata_offsets(
    first_row: tl.tensor, field: tl.constexpr, ROWS: tl.constexpr, NUM_BEHAVIORS: tl.constexpr
) -> tl.tensor:
    start = (
        first_row // TILE_ROWS * (NUM_BEHAVIORS + 1) + field
    ) * TILE_ROWS + first_row % TILE_ROWS
    return 2 * start + tl.reshape(tl.arange(0, 2 * ROWS), [ROWS, 2])


@triton.jit
def load_metadata(
    metadata_ptr: tl.tensor,
    first_row: tl.tensor,
    field: tl.constexpr,
    ROWS: tl.constexpr,
    NUM_BEHAVIORS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two values of `field` for ROWS packed rows within a tile."""
    offsets = _get_metadata_offsets(first_row, field, ROWS, NUM_BEHAVIORS)
    return tl.split(tl.load(metadata_ptr + offsets))


@triton.jit
def load_observed(
    bitmap_ptr: tl.tensor,
    first_user: tl.tensor,
    first_item: tl.tensor,
    padded_users: tl.tensor,
    behavior: tl.constexpr,
    NUM_BEHAVIORS: tl.constexpr,
    BLOCK_USERS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
) -> tl.tensor:
    """(BLOCK_USERS, BLOCK_ITEMS) booleans: the pairs that are observed under `behavior`."""
    bitmap_ptr += (first_item // 32 * NUM_BEHAVIORS + behavior).to(tl.int64) * padded_users
    word_offsets = tl.arange(0, BLOCK_ITEMS // 32) * (NUM_BEHAVIORS * padded_users)
    offsets = tl.arange(0, BLOCK_USERS)[:, None] + word_offsets[None, :]
    return expand_words(tl.load(bitmap_ptr + first_user + offsets))


@triton.jit
def report_nan_flag(flags_ptr: tl.tensor, values: tl.tensor) -> None:
    """Overwrite the first flag if any of `values` is not finite. All writers store NaN."""
    flag = compute_nan_flag(values)
    tl.store(flags_ptr, flag, flag != 0)


@triton.jit
def _pack_tile(
    emb_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    alpha: tl.tensor,
    NUM_BEHAVIORS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_PARTS: tl.constexpr,
) -> tl.tensor:
    """Pack one side's rows from `first_row` into this program's tile. Returns its flag."""
    offs_m, packed_row = tl.arange(0, TILE_ROWS), tl.program_id(0) * TILE_ROWS
    rows = first_row + offs_m
    row_mask = rows < row_count
    flags = tl.zeros([TILE_ROWS], tl.float32)
    for k in tl.static_range(NUM_BEHAVIORS):
        bounds = tl.load(bounds_ptr + rows.to(tl.int64) * NUM_BEHAVIORS + k, row_mask, other=0.0)
        bounds = bounds.to(tl.float32)
        offsets = _get_metadata_offsets(packed_row, k, TILE_ROWS, NUM_BEHAVIORS)
        tl.store(metadata_ptr + offsets, tl.join(bounds, alpha * bounds))
        flags += bounds * 0.0

    scale, weight = tl.full([TILE_ROWS], 1.0, tl.float32), tl.full([TILE_ROWS], 1.0, tl.float32)
    if row_weights_ptr is not None:
        weight = tl.load(row_weights_ptr + rows, row_mask, other=0.0)
    if emb_ptr is not None:
        offs_d = tl.arange(0, BLOCK_D)
        values = load_rows(emb_ptr, rows, row_mask, offs_d, DIM)
        flags += tl.sum(values * 0.0, 1)
        scale, inverse_scale = compute_scale(tl.max(tl.abs(values), 1))
        values *= inverse_scale[:, None]
        packed_rows = (packed_row + offs_m).to(tl.int64)
        part_ptrs = parts_ptr + packed_rows[:, None] * (NUM_PARTS * PADDED_DIM) + offs_d[None, :]
        for part in tl.static_range(NUM_PARTS):
            rounded = values.to(tl.float16)
            tl.store(part_ptrs + part * PADDED_DIM, rounded, (offs_d < PADDED_DIM)[None, :])
            values -= rounded.to(tl.float32)
    offsets = _get_metadata_offsets(packed_row, NUM_BEHAVIORS, TILE_ROWS, NUM_BEHAVIORS)
    tl.store(metadata_ptr + offsets, tl.join(scale, weight))
    return compute_nan_flag(flags)


@triton.jit(do_not_specialize=["num_users", "num_items"])
def pack_kernel(
    user_emb_ptr: tl.tensor,  # None if the scores are supplied
    item_emb_ptr: tl.tensor,
    user_bounds_ptr: tl.tensor,
    item_bounds_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,  # None: every user's weight is 1
    parts_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    num_users: tl.tensor,
    num_items: tl.tensor,
    alpha: tl.tensor,
    NUM_BEHAVIORS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_PARTS: tl.constexpr,
) -> None:
    """Fill `parts`, `metadata` and `flags`, and zero `bitmap`."""
    tile, user_tiles = tl.program_id(0), tl.cdiv(num_users, TILE_ROWS)
    TILE_WORDS: tl.constexpr = TILE_ROWS * TILE_ROWS // 32
    word_count = (
        user_tiles.to(tl.int64) * tl.cdiv(num_items, TILE_ROWS) * NUM_BEHAVIORS * TILE_WORDS
    )
    for start in range(tile.to(tl.int64) * 1024, word_count, tl.num_programs(0) * 1024):
        offsets = start + tl.arange(0, 1024)
        tl.store(bitmap_ptr + offsets, 0, offsets < word_count)

    # fmt: off
    if tile < user_tiles:
        flag = _pack_tile(
            user_emb_ptr, user_bounds_ptr, row_weights_ptr, parts_ptr, metadata_ptr,
            tile * TILE_ROWS, num_users, alpha, NUM_BEHAVIORS, DIM, PADDED_DIM, BLOCK_D, NUM_PARTS,
        )
    else:
        flag = _pack_tile(
            item_emb_ptr, item_bounds_ptr, None, parts_ptr, metadata_ptr,
            (tile - user_tiles) * TILE_ROWS, num_items, alpha, NUM_BEHAVIORS, DIM, PADDED_DIM,
            BLOCK_D, NUM_PARTS,
        )
    # fmt: on
    tl.store(flags_ptr + tile, flag)


@triton.jit(
    do_not_specialize=["num_rows", "num_entries", "first_item", "num_items", "catalog_size"],
    do_not_specialize_on_alignment=["indptr_ptr", "indices_ptr", "masks_ptr", "rows_ptr"],
)
def mark_kernel(
    indptr_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    num_rows: tl.tensor,
    num_entries: tl.tensor,
    first_item: tl.tensor,
    num_items: tl.tensor,
    catalog_size: tl.tensor,
    NUM_BEHAVIORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Set the bits of the observed pairs among `num_items` items from `first_item`."""
    user = tl.program_id(0)
    padded_users = tl.cdiv(tl.num_programs(0), TILE_ROWS) * TILE_ROWS
    start, end, is_valid = find_row_range(
        indptr_ptr, tl.load(rows_ptr + user), num_rows, num_entries
    )
    flags = tl.zeros([BLOCK], tl.float32) + tl.where(is_valid, 0.0, float("nan"))
    for first_entry in range(start, end, BLOCK):
        entries = first_entry + tl.arange(0, BLOCK)
        items = tl.load(indices_ptr + entries, entries < end, other=0)
        masks = tl.load(masks_ptr + entries, entries < end, other=0).to(tl.int32)
        flags = tl.where((items < 0) | (items >= catalog_size), float("nan"), flags)
        masks = tl.where((items >= first_item) & (items < first_item + num_items), masks, 0)
        items -= first_item
        word_ptrs = bitmap_ptr + (items >> 5).to(tl.int64) * NUM_BEHAVIORS * padded_users + user
        for k in tl.static_range(NUM_BEHAVIORS):
            is_observed = (masks >> k & 1) != 0
            tl.atomic_or(word_ptrs + k * padded_users, 1 << (items & 31), is_observed, "relaxed")
    report_nan_flag(flags_ptr, flags)
