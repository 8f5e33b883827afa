"""The first stage of ranking: the pairs that are scored for a batch of users.

A pair is identified by its key, row × num_items + item, where row is the index in the batch.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmb.inference.history import History, build_pairs, find_keys, merge_keys
from fastmb.ops.csr import Csr
from fastmb.ops.neighbors import normalize_walk_starts
from fastmb.ops.ranking import score_pairs, top_k
from fastmb.ops.sparse_product import sample_product, select_product_top_k
from fastmb.settings import Exclude

WALK_CANDIDATE_COUNT = 25
UNTOUCHED_CANDIDATE_COUNT = 50  # the walk's candidates, filled up with the model's


@dataclass(frozen=True, eq=False)
class UserBatch:
    """B users, with their (B, dim) `vectors` on the serving device.

    Attributes:
        touched_scores: (num_entries,) stored scores of the pairs of `history`, or None.
    """

    history: History
    vectors: Tensor
    touched_scores: np.ndarray | None = None

    def get_walk_starts(self, behavior: int | None) -> Csr:
        """Return the weights of each user's items with `behavior`, or with any if it is None."""
        history = self.history
        indptr, items = history.indptr, history.items
        if behavior is not None:
            entries = np.flatnonzero(history.has_behavior(behavior))
            indptr, items = np.searchsorted(entries, indptr), items[entries]
        starts = Csr(
            torch.from_numpy(indptr), torch.from_numpy(items), None, history.pairs.num_items
        )
        return normalize_walk_starts(starts)


@dataclass(frozen=True, eq=False)
class Candidates:
    """The pairs of `batch` with the (n,) ascending `keys`. Each property is (n,)."""

    batch: UserBatch
    keys: np.ndarray

    @cached_property
    def rows(self) -> np.ndarray:
        return self.keys // self.batch.history.pairs.num_items

    @cached_property
    def items(self) -> np.ndarray:
        return self.keys - self.rows * self.batch.history.pairs.num_items

    @cached_property
    def entries(self) -> np.ndarray:
        """The entry in `batch.history`, or -1 for an untouched pair."""
        return self.batch.history.find_entries(self.keys)

    @cached_property
    def pattern(self) -> Csr:
        """The pairs as a (B, num_items) matrix."""
        rows, items = torch.from_numpy(self.rows), torch.from_numpy(self.items)
        return Csr.from_sorted_rows(rows, items, self.batch.history.pairs.shape)

    def gather_entries(self, values: np.ndarray, untouched_value: float) -> np.ndarray:
        """Map the (num_entries,) `values` of `batch.history` to the candidates, in float32."""
        return np.concatenate([values, [untouched_value]], dtype=np.float32)[self.entries]

    def compute_dot_products(self, item_vectors: Tensor) -> np.ndarray:
        rows, items = (torch.from_numpy(a).to(item_vectors.device) for a in (self.rows, self.items))
        return score_pairs(self.batch.vectors, item_vectors, rows, items).cpu().numpy()

    def compute_walk(self, starts: Csr, neighbors: Csr) -> np.ndarray:
        return sample_product(starts, neighbors, self.pattern).numpy()


class ItemSubset(NamedTuple):
    """The (num_items,) `mask` of a subset, its ascending `items`, and their `vectors`."""

    mask: np.ndarray
    items: np.ndarray
    vectors: Tensor


@dataclass(frozen=True, eq=False)
class Eligibility:
    """The pairs that may be recommended to a batch. A field that is None restricts nothing.

    Attributes:
        subset: the items that are allowed for every user.
        blocked_keys: ascending keys of pairs that are blocked.
        allowed_keys: ascending keys of the only pairs allowed for the rows in the (B,) mask
            `is_restricted`.
    """

    exclude: Exclude
    subset: ItemSubset | None = None
    blocked_keys: np.ndarray | None = None
    allowed_keys: np.ndarray | None = None
    is_restricted: np.ndarray | None = None

    def filter_keys(self, keys: np.ndarray, num_items: int) -> np.ndarray:
        """Return the `keys` that the filters allow, regardless of `exclude`."""
        if self.subset is not None:
            keys = keys[self.subset.mask[keys % num_items]]
        if self.blocked_keys is not None:
            keys = keys[find_keys(self.blocked_keys, keys) < 0]
        if self.allowed_keys is not None and self.is_restricted is not None:
            is_allowed = find_keys(self.allowed_keys, keys) >= 0
            keys = keys[is_allowed | ~self.is_restricted[keys // num_items]]
        return keys


def retrieve_candidates(
    batch: UserBatch,
    item_vectors: Tensor,
    neighbors: Csr | None,
    untouched_count: int,
    eligibility: Eligibility,
) -> Candidates:
    """Return each user's eligible touched items, and `untouched_count` eligible untouched ones.

    These are the best of the walk through any `neighbors`, filled up with the best by dot product.
    """
    history, num_items = batch.history, len(item_vectors)
    touched_keys = history.keys
    if eligibility.exclude != "nothing":
        touched_keys = touched_keys[~history.has_behavior(-1) & (eligibility.exclude == "bought")]
    arguments = batch, item_vectors, neighbors, untouched_count, eligibility
    item_tables = _search_catalog(*arguments)
    if (is_restricted := eligibility.is_restricted) is not None:
        for items, allowed_items in zip(
            item_tables, _search_allowed_pairs(*arguments), strict=True
        ):
            items[is_restricted] = allowed_items[is_restricted]

    (walk_items, model_items), row_keys = item_tables, np.arange(len(batch.vectors)) * num_items
    is_walk_item = walk_items >= 0
    walk_keys = np.sort((row_keys[:, None] + walk_items)[is_walk_item])
    model_keys = row_keys[:, None] + model_items
    is_added = (model_items >= 0) & (find_keys(walk_keys, model_keys) < 0)
    is_added &= is_added.cumsum(1) <= untouched_count - is_walk_item.sum(1, keepdims=True)
    keys = [eligibility.filter_keys(touched_keys, num_items), walk_keys, model_keys[is_added]]
    return Candidates(batch, np.sort(np.concatenate(keys)))


def select_top_k(
    candidates: Candidates, scores: np.ndarray, k: int, has_tie_priority: np.ndarray | bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `k` best float32 `scores` and items, padded like those of `top_k`."""
    row_count, rows = len(candidates.batch.vectors), candidates.rows
    order = argsort_rows(rows, scores, has_tie_priority)
    ranks = np.arange(len(rows)) - np.searchsorted(rows, np.arange(row_count))[rows]
    order, index = order[ranks < k], (rows[ranks < k], ranks[ranks < k])
    top_scores, top_items = (
        np.full((row_count, k), -np.inf, np.float32),
        np.full((row_count, k), -1),
    )
    top_scores[index], top_items[index] = scores[order], candidates.items[order]
    return top_scores, top_items


def argsort_rows(
    rows: np.ndarray, scores: np.ndarray, has_tie_priority: np.ndarray | bool = False
) -> np.ndarray:
    """Return the stable order by ascending int64 `rows` and then by descending float32 `scores`.
    On equal scores, the elements in the mask `has_tie_priority` come first."""
    # Converting the float32 bits from sign-magnitude to two's complement preserves their order.
    bits = scores.view(np.int32)
    keys = (rows << 32) - np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return np.argsort(2 * keys - has_tie_priority, kind="stable")


def _search_catalog(
    batch: UserBatch,
    item_vectors: Tensor,
    neighbors: Csr | None,
    count: int,
    eligibility: Eligibility,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best untouched items of the walk and of the model, as two tables padded with -1,
    for the rows that are not restricted."""
    history, subset = batch.history, eligibility.subset
    skipped, skipped_keys, (row_count, num_items) = history.pairs, history.keys, history.pairs.shape
    walk_items = np.full((row_count, 0 if neighbors is None else WALK_CANDIDATE_COUNT), -1)
    if eligibility.is_restricted is not None and eligibility.is_restricted.all():
        return walk_items, np.full((row_count, count), -1)
    if eligibility.blocked_keys is not None:
        skipped_keys = merge_keys(skipped_keys, eligibility.blocked_keys)
        skipped = build_pairs(skipped_keys, skipped.shape)
    if neighbors is not None:
        walk_items[:] = select_product_top_k(
            batch.get_walk_starts(None),
            neighbors,
            WALK_CANDIDATE_COUNT,
            Csr(skipped.indptr, skipped.indices, None, num_items),
            None if subset is None else torch.from_numpy(subset.mask),
        )[1].numpy()
    if subset is not None:
        rows, items = np.divmod(skipped_keys, num_items)
        rows, columns = rows[subset.mask[items]], find_keys(subset.items, items[subset.mask[items]])
        skipped = build_pairs(rows * len(subset.items) + columns, (row_count, len(subset.items)))
        item_vectors = subset.vectors
    exclude = skipped.to(item_vectors.device)
    columns = top_k(batch.vectors, item_vectors, count, exclude=exclude)[1].cpu().numpy()
    if subset is not None:
        columns[columns >= 0] = subset.items[columns[columns >= 0]]
    return walk_items, columns


def _search_allowed_pairs(
    batch: UserBatch,
    item_vectors: Tensor,
    neighbors: Csr | None,
    count: int,
    eligibility: Eligibility,
) -> tuple[np.ndarray, np.ndarray]:
    """Like `_search_catalog` for the restricted rows, in time linear in `allowed_keys`."""
    assert eligibility.allowed_keys is not None
    keys = replace(eligibility, allowed_keys=None).filter_keys(
        eligibility.allowed_keys, len(item_vectors)
    )
    allowed = Candidates(batch, keys[batch.history.find_entries(keys) < 0])
    model_items = select_top_k(allowed, allowed.compute_dot_products(item_vectors), count)[1]
    if neighbors is None:
        return model_items[:, :0], model_items
    walk = allowed.compute_walk(batch.get_walk_starts(None), neighbors)
    scores, items = select_top_k(allowed, walk, WALK_CANDIDATE_COUNT + 1)
    return np.where(scores > scores[:, -1:].clip(min=0), items, -1)[:, :-1], model_items
