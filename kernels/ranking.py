"""Launches `top_k` and `rank_of`: prepare, a float16 screen, and exact rescoring.

Queries go in chunks, which bounds the scratch memory. No kernel is specialized on k, the batch
size or the size of the catalogue, so one compilation serves every request.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmb.kernels.arguments import PairArrays
from fastmb.kernels.launch import ceil_div, get_block_dim, get_device_properties, launch_kernel
from fastmb.kernels.plan import Buffer, LaunchPlan, cache_plans
from fastmb.kernels.ranking_prepare import prepare_kernel
from fastmb.kernels.ranking_rescore import (
    all_keys_kernel,
    resolve_ranks_kernel,
    select_kernel,
    unpack_kernel,
)
from fastmb.kernels.ranking_scores import score_pairs_kernel
from fastmb.kernels.ranking_screen import (
    collect_kernel,
    count_kernel,
    maxima_kernel,
    threshold_kernel,
)
from fastmb.kernels.tiles import TILE_ROWS

SCRATCH_BYTES = 2**27  # of a chunk of queries
MAX_SCREENED_K = 1024  # ordering the candidates is quadratic in k
GROUPS_PER_RESULT = 4  # leaves about 1.15 k candidates
_ALIGNMENT = 128  # of the padded items and of the groups: a multiple of every `block_n`
_RANK_WINDOW = 512


class LaunchConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_multiprocessor: int
    rescore_warps: int


def get_launch_config(block_d: int) -> LaunchConfig:
    if block_d <= 128:
        return LaunchConfig(128, 64, 4, 3 if block_d <= 64 else 2, 4, 4)
    return LaunchConfig(64, 64, 4, 2, 2, 4)


def top_k(
    user_emb: Tensor, item_emb: Tensor, exclude: PairArrays, scores: Tensor, indices: Tensor
) -> None:
    """Fill `scores` and `indices`, both (B, k). A user who cannot be ranked gets NaN and -1."""
    num_items, k = item_emb.shape[0], scores.shape[1]
    if k <= MAX_SCREENED_K or not num_items:
        return _launch_top_k((scores, indices, user_emb, item_emb, *exclude))
    chunk_size = max(1, SCRATCH_BYTES // (8 * num_items))
    for first_user in range(0, user_emb.shape[0], chunk_size):
        users = slice(first_user, first_user + chunk_size)
        num_users = len(user_emb[users])
        keys, flags = indices.new_empty(num_users, num_items), scores.new_empty(num_users)
        _launch_all_keys(
            (keys, flags, user_emb[users], item_emb, *exclude._replace(rows=exclude.rows[users]))
        )
        keys = keys.topk(min(k, num_items)).values
        with torch.cuda.device_of(keys):
            outputs = (scores[users], indices[users])
            launch_kernel(
                unpack_kernel, (num_users,), keys, flags, *outputs, keys.shape[1], k, 1024
            )


def rank_of(
    user_emb: Tensor, item_emb: Tensor, exclude: PairArrays, targets: Tensor, ranks: Tensor
) -> None:
    """Fill `ranks`, (B, T) like `targets`. A target that cannot be ranked gets V + 1."""
    _launch_rank_of((targets, ranks, user_emb, item_emb, *exclude))


def score_pairs(
    user_emb: Tensor, item_emb: Tensor, users: Tensor, items: Tensor, scores: Tensor
) -> None:
    """Fill the (n,) `scores`, with NaN where an index is out of range."""
    arguments = (user_emb, item_emb, users, items, scores, len(user_emb), *item_emb.shape)
    with torch.cuda.device_of(scores):
        launch_kernel(score_pairs_kernel, (len(scores),), *arguments, num_warps=1)


class _Workspace(NamedTuple):
    """The buffers of `ranking_prepare.py`, for one chunk of queries at a time."""

    unit_items: Buffer
    item_norms: Buffer
    item_flags: Buffer
    unit_queries: Buffer
    query_norms: Buffer
    bitmap: Buffer
    thresholds: Buffer
    maxima: Buffer | None


class _Chunk(NamedTuple):
    workspace: _Workspace
    scratch: Buffer  # int64, for rescoring
    first_query: int
    num_queries: int


@cache_plans
def _launch_top_k(plan: LaunchPlan, buffers: Sequence[Buffer]) -> None:
    scores, indices, user_emb, item_emb, *_ = buffers
    dim, k = item_emb.shape[1], scores.shape[1]
    group_count = ceil_div(GROUPS_PER_RESULT * k, _ALIGNMENT) * _ALIGNMENT
    window_size = 2 * k + 256
    for chunk in _iter_chunks(plan, buffers[2:], 2 * (window_size + k), group_count):
        workspace, scratch, first_user, num_users = chunk
        _add_screen(
            plan, maxima_kernel, chunk, workspace.maxima, group_count, min_columns=group_count
        )
        plan.add_launch(
            threshold_kernel,
            (num_users,),
            *(workspace.maxima, workspace.thresholds, group_count, k),
            BLOCK=_ALIGNMENT,
            num_warps=1,
        )
        _add_screen(plan, collect_kernel, chunk, workspace.thresholds)
        plan.add_launch(
            select_kernel,
            (num_users,),
            *(user_emb.advance(first_user * dim), item_emb),
            *(workspace.item_flags, workspace.query_norms, workspace.bitmap, scratch),
            *(scores.advance(first_user * k), indices.advance(first_user * k)),
            *(workspace.bitmap.shape[1], window_size, k),
            **_get_rescore_arguments(dim),
        )


@cache_plans
def _launch_rank_of(plan: LaunchPlan, buffers: Sequence[Buffer]) -> None:
    targets, ranks, user_emb, item_emb, *_ = buffers
    num_items, dim = item_emb.shape
    for chunk in _iter_chunks(plan, buffers[2:], _RANK_WINDOW, 0, targets, ranks):
        workspace, scratch, first_query, num_queries = chunk
        _add_screen(plan, count_kernel, chunk, workspace.thresholds, ranks.advance(first_query))
        plan.add_launch(
            resolve_ranks_kernel,
            (num_queries,),
            *(user_emb, item_emb, workspace.item_flags, workspace.query_norms, workspace.bitmap),
            *(scratch, targets, ranks, num_items, workspace.bitmap.shape[1], _RANK_WINDOW),
            *(first_query, targets.shape[1]),
            **_get_rescore_arguments(dim),
        )


@cache_plans
def _launch_all_keys(plan: LaunchPlan, buffers: Sequence[Buffer]) -> None:
    keys, flags, user_emb, item_emb, *_ = buffers
    num_items, dim = item_emb.shape
    for workspace, _, first_user, num_users in _iter_chunks(plan, buffers[2:], 0, 0):
        plan.add_launch(
            all_keys_kernel,
            (num_users * ceil_div(num_items, TILE_ROWS.value),),
            *(user_emb.advance(first_user * dim), item_emb),
            *(workspace.item_flags, workspace.query_norms, workspace.bitmap),
            *(keys.advance(first_user * num_items), flags.advance(first_user)),
            *(num_items, workspace.bitmap.shape[1], dim),
        )


def _iter_chunks(
    plan: LaunchPlan,
    inputs: Sequence[Buffer],
    scratch_size: int,
    group_count: int,
    targets: Buffer | None = None,
    ranks: Buffer | None = None,
) -> Iterator[_Chunk]:
    """Prepare each chunk of queries, with `scratch_size` integers for each query."""
    user_emb, item_emb, indptr, indices, *_ = inputs
    (num_items, dim), targets_per_user = item_emb.shape, targets.shape[1] if targets else 1
    query_count, block_d = user_emb.shape[0] * targets_per_user, get_block_dim(dim)
    if not query_count:
        return
    padded_items = max(ceil_div(num_items, _ALIGNMENT), 1) * _ALIGNMENT
    item_tiles, word_count = padded_items // TILE_ROWS.value, padded_items // 32
    query_bytes = 4 * (word_count + group_count) + 2 * block_d + 8 * scratch_size
    chunk_size = ceil_div(query_count, ceil_div(query_count * query_bytes, SCRATCH_BYTES))
    workspace = _Workspace(
        unit_items=plan.allocate(padded_items, block_d, dtype=torch.float16),
        item_norms=plan.allocate(padded_items, 2),
        item_flags=plan.allocate(item_tiles),
        unit_queries=plan.allocate(chunk_size, block_d, dtype=torch.float16),
        query_norms=plan.allocate(chunk_size),
        bitmap=plan.allocate(chunk_size, word_count, dtype=torch.int32),
        thresholds=plan.allocate(chunk_size, 2),
        maxima=None if targets else plan.allocate(chunk_size, group_count, dtype=torch.int32),
    )
    scratch = plan.allocate(chunk_size, scratch_size, dtype=torch.int64)
    for first_query in range(0, query_count, chunk_size):
        num_queries = min(chunk_size, query_count - first_query)
        tile_count = 0 if first_query else item_tiles
        plan.add_launch(
            prepare_kernel,
            (tile_count + num_queries,),
            *(*inputs, *workspace, targets, ranks, indptr.shape[0] - 1, indices.shape[0]),
            *(num_items, tile_count, word_count, group_count, first_query, targets_per_user),
            DIM=dim,
            BLOCK_D=block_d,
            num_warps=4 if block_d <= 64 else 8,
        )
        yield _Chunk(workspace, scratch, first_query, num_queries)


def _add_screen(
    plan: LaunchPlan, kernel: Any, chunk: _Chunk, *args: Any, min_columns: int = 1
) -> None:
    """Add a scan whose splits fill the device, and have `min_columns` columns between them."""
    workspace = chunk.workspace
    padded_items, block_d = workspace.unit_items.shape
    config, device = get_launch_config(block_d), get_device_properties(plan.device)
    program_count = config.programs_per_multiprocessor * device.multiprocessor_count
    block_count, tile_count = (
        ceil_div(chunk.num_queries, config.block_m),
        padded_items // config.block_n,
    )
    num_splits = max(program_count // block_count, ceil_div(min_columns, config.block_n))
    plan.add_launch(
        kernel,
        (block_count, min(num_splits, tile_count)),
        *(workspace.unit_items, workspace.item_norms, workspace.item_flags, workspace.unit_queries),
        *(workspace.bitmap, chunk.num_queries, tile_count, *args),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        NUM_STAGES=config.num_stages,
        num_warps=config.num_warps,
    )


def _get_rescore_arguments(dim: int) -> dict[str, int]:
    num_warps = get_launch_config(get_block_dim(dim)).rescore_warps
    return {
        "DIM": dim,
        "BLOCK": 128 * num_warps,
        "BLOCK_ITEMS": 16 * num_warps,
        "num_warps": num_warps,
    }
