"""Reads the lists of a request from the model's stored scores, where no filter changes them."""

import numpy as np
import torch

from fastmb.inference.candidates import WALK_CANDIDATE_COUNT, Candidates, UserBatch
from fastmb.inference.catalog import Catalog
from fastmb.inference.filters import ItemFilter
from fastmb.inference.history import find_keys
from fastmb.inference.request import Request
from fastmb.settings import Exclude


def read_stored_lists(
    request: Request,
    exclude: Exclude,
    item_filter: ItemFilter,
    scores: np.ndarray,
    items: np.ndarray,
) -> np.ndarray:
    """Write unfiltered lists to the (n, k) `scores` and `items`. Return the (n,) mask of the rows
    that are final, since `LiveRanker.top_k` would return the same under `item_filter`."""
    ranker, k, is_stored = request.fitted.ranker, items.shape[1], request.is_stored
    can_check_filter = ranker.untouched_lists is not None and item_filter.subset_mask is None
    is_applicable = ranker.supports_length(k) and (item_filter.is_empty or can_check_filter)
    if not is_applicable or not is_stored.any():
        return np.zeros_like(is_stored)
    users = torch.from_numpy(request.users[is_stored]).to(ranker.pairs.device)
    scores[is_stored], items[is_stored] = (
        table.cpu().numpy() for table in ranker.top_k(users, k, exclude)
    )
    is_final = is_stored.copy()
    if item_filter.is_empty:
        return is_final

    assert ranker.untouched_lists is not None
    stored_items, pair_counts = ranker.untouched_lists[1], item_filter.count_pairs(request.user_ids)
    for rows, _, batch, _ in request.iter_batches(is_stored, stored_items.shape[1] + pair_counts):
        eligibility = item_filter.get_eligibility(
            request.user_ids[rows], ranker.item_vectors, exclude
        )
        if eligibility.blocked_keys is not None:
            untouched_items = stored_items[torch.from_numpy(request.users[rows])].cpu().numpy()
            is_final[rows] = _find_unchanged_rows(
                request.fitted.catalog,
                batch,
                items[rows],
                untouched_items,
                eligibility.blocked_keys,
            )
        if eligibility.is_restricted is not None:
            is_final[rows] &= ~eligibility.is_restricted
    return is_final


def _find_unchanged_rows(
    catalog: Catalog,
    batch: UserBatch,
    list_items: np.ndarray,
    untouched_items: np.ndarray,
    blocked_keys: np.ndarray,
) -> np.ndarray:
    """Return the (B,) mask of the rows for which `blocked_keys` changes neither the (B, k)
    `list_items` nor the (B, n) untouched candidates `untouched_items`. Both are padded with -1."""
    blocked = Candidates(batch, blocked_keys)
    candidate_items = np.concatenate([untouched_items, list_items], 1)
    keys = np.arange(len(candidate_items))[:, None] * len(catalog.item_vectors) + candidate_items
    keys[candidate_items < 0] = -1
    is_unchanged = (find_keys(blocked_keys, keys) < 0).all(1)

    # The walk omits all items that tie at its cutoff, so blocking one of them can admit the others.
    # Such an item's walk score is positive, and at least that of the candidate at the cutoff.
    needs_check = is_unchanged[blocked.rows] & (blocked.entries < 0)
    if needs_check.any():
        keys = keys[:, : untouched_items.shape[1]]
        pair_keys = np.sort(np.concatenate([keys[keys >= 0], blocked_keys[needs_check]]))
        pairs = Candidates(batch, pair_keys)
        walk = pairs.compute_walk(batch.get_walk_starts(None), catalog.get_neighbors("all"))
        candidate_walk = np.where(keys >= 0, walk[find_keys(pair_keys, keys)], 0)
        cutoffs = np.sort(candidate_walk)[:, -WALK_CANDIDATE_COUNT]
        rows = blocked.rows[needs_check]
        blocked_walk = walk[find_keys(pair_keys, blocked_keys[needs_check])]
        is_unchanged[rows[(blocked_walk > 0) & (blocked_walk >= cutoffs[rows])]] = False
    return is_unchanged
