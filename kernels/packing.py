"""Plans the launch that packs two tables for tensor cores, in the layout of `chcf_prepare.py`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmb.kernels.chcf_prepare import pack_kernel
from fastmb.kernels.launch import ceil_div, get_block_dim
from fastmb.kernels.plan import Buffer, LaunchPlan
from fastmb.kernels.tiles import TILE_ROWS

_TILE_ROWS = TILE_ROWS.value


class PackedLayout(NamedTuple):
    """The shape of a packed row. The first three are 0 if the scores are supplied."""

    dim: int
    padded_dim: int
    num_parts: int
    block_k: int  # the columns of a slice


class Workspace(NamedTuple):
    parts: Buffer
    metadata: Buffer
    bitmap: Buffer
    flags: Buffer


def get_part_count(user_emb: Tensor, item_emb: Tensor) -> int:
    """2 for float32 accuracy, or 1 for 16-bit inputs and under TF32."""
    has_float32 = torch.float32 in (user_emb.dtype, item_emb.dtype)
    return 2 if has_float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else 1


def get_packed_layout(dim: int, num_parts: int) -> PackedLayout:
    block_k = min(get_block_dim(dim), 64)
    return PackedLayout(dim, ceil_div(dim, block_k) * block_k, num_parts, block_k)


def pack_tables(
    plan: LaunchPlan,
    tables: Sequence[Any],
    num_users: int,
    num_items: int,
    layout: PackedLayout,
    num_behaviors: int = 0,
    alpha: float = 0.0,
) -> Workspace:
    """Add the launch to `plan`. `tables` are the first five arguments of `pack_kernel`."""
    user_tiles, item_tiles = ceil_div(num_users, _TILE_ROWS), ceil_div(num_items, _TILE_ROWS)
    tile_count, word_count = user_tiles + item_tiles, item_tiles * _TILE_ROWS // 32
    workspace = Workspace(
        plan.allocate(
            tile_count * _TILE_ROWS, layout.num_parts, layout.padded_dim, dtype=torch.float16
        ),
        plan.allocate(tile_count, num_behaviors + 1, _TILE_ROWS, 2),
        plan.allocate(word_count, num_behaviors, user_tiles * _TILE_ROWS, dtype=torch.int32),
        plan.allocate(tile_count),
    )
    plan.add_launch(
        pack_kernel,
        (tile_count,),
        *(*tables, *workspace, num_users, num_items, alpha),
        NUM_BEHAVIORS=num_behaviors,
        DIM=layout.dim,
        PADDED_DIM=layout.padded_dim,
        BLOCK_D=get_block_dim(layout.dim),
        NUM_PARTS=layout.num_parts,
        num_warps=8,
    )
    return workspace
