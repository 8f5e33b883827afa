"""`top_k` and `rank_of`, a tile of items at a time, and `score_pairs`.

A score is the float64 sum of the products in column order, rounded to the inputs' dtype, so it
depends on no other user or item. Both ranking functions return NaN if a score overflows, else 0.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fastmb.kernels.arguments import PairArrays
from fastmb.ops.numerics import compute_nan_flag
from fastmb.ops.reference.tiles import iter_item_tiles

PAIR_CHUNK_ELEMENTS = 2**20


def _sum_products(users: Tensor, items: Tensor) -> Tensor:
    """The scores of (..., d) `users` and `items`, broadcast against each other."""
    products = (
        user_column.double() * item_column.double()
        for user_column, item_column in zip(users.unbind(-1), items.unbind(-1), strict=True)
    )
    return functools.reduce(Tensor.add_, products).to(users.dtype) + 0.0  # -0 becomes +0


def score_pairs(
    user_emb: Tensor, item_emb: Tensor, users: Tensor, items: Tensor, scores: Tensor
) -> None:
    """Fill the (n,) `scores`, with NaN where an index is out of range."""
    scores.fill_(torch.nan)
    chunk_size = PAIR_CHUNK_ELEMENTS // user_emb.shape[1]
    for user_chunk, item_chunk, score_chunk in zip(
        users.split(chunk_size), items.split(chunk_size), scores.split(chunk_size), strict=True
    ):
        is_valid = (user_chunk >= 0) & (user_chunk < len(user_emb))
        is_valid &= (item_chunk >= 0) & (item_chunk < len(item_emb))
        score_chunk[is_valid] = _sum_products(
            user_emb[user_chunk[is_valid]], item_emb[item_chunk[is_valid]]
        )


def _compute_score_tile(users: Tensor, items: Tensor) -> Tensor:
    if users.dtype == torch.float64:
        return _sum_products(users[:, None], items[None])
    # A GEMM sums in its own order. That changes a float32 score only near a rounding boundary.
    wide_users, wide_items = users.double(), items.double()
    sums = wide_users @ wide_items.T
    margins = torch.outer(wide_users.norm(dim=1) * users.shape[1] * 2**-51, wide_items.norm(dim=1))
    tile = (sums + margins).float()
    user_indices, item_indices = ((sums - margins).float() < tile).nonzero().unbind(1)
    rescored = tile.new_empty(len(user_indices))
    score_pairs(users, items, user_indices, item_indices, rescored)
    return tile.index_put_((user_indices, item_indices), rescored)


def _iter_score_tiles(
    users: Tensor, items: Tensor, exclude: PairArrays
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The item indices, scores and exclusions of each tile."""
    for tile, masks in iter_item_tiles("exclude", exclude, len(items)):
        indices = torch.arange(tile.start, tile.stop, device=users.device)
        yield indices, _compute_score_tile(users, items[tile]), masks != 0


def top_k(
    users: Tensor, items: Tensor, exclude: PairArrays, scores: Tensor, top_indices: Tensor
) -> Tensor:
    """Fill `scores` and `top_indices`, both (B, k)."""
    scores.fill_(-torch.inf)
    top_indices.fill_(-1)
    nan_flag = users.new_zeros(())
    for indices, tile, excluded_mask in _iter_score_tiles(users, items, exclude):
        nan_flag += compute_nan_flag(tile.dtype, tile)
        # A stable sort leaves ties in index order, and the padding ahead of excluded items.
        merged = torch.cat([scores, tile.masked_fill(excluded_mask, -torch.inf)], 1)
        order = merged.argsort(dim=1, descending=True, stable=True)[:, : top_indices.shape[1]]
        scores.copy_(merged.gather(1, order))
        top_indices.copy_(torch.cat([top_indices, indices.expand_as(tile)], 1).gather(1, order))
    return nan_flag


def rank_of(
    users: Tensor, items: Tensor, exclude: PairArrays, targets: Tensor, ranks: Tensor
) -> Tensor:
    """Fill `ranks` with 1 + the count of other items that score at least as much as each target."""
    target_scores, nan_flag = users.new_empty(targets.numel()), users.new_zeros(())
    target_users = torch.arange(len(users), device=users.device).repeat_interleave(targets.shape[1])
    score_pairs(users, items, target_users, targets.flatten(), target_scores)
    target_scores = target_scores.view(targets.shape)
    ranks.fill_(1)
    for indices, tile, excluded_mask in _iter_score_tiles(users, items, exclude):
        nan_flag += compute_nan_flag(tile.dtype, tile)
        for column in range(targets.shape[1]):
            candidate_mask = ~excluded_mask & (indices != targets[:, column, None])
            ranks[:, column] += (candidate_mask & (tile >= target_scores[:, column, None])).sum(1)
    return nan_flag
