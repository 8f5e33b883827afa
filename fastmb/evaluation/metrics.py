"""Full-catalogue ranks of held-out purchases; hit rate, recall, NDCG and confidence intervals.

A query is one held-out (user, item) purchase.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastmb.data.ids import IdIndex
from fastmb.data.interactions import Interactions
from fastmb.distributed import SINGLE_PROCESS, Communicator
from fastmb.evaluation.report import Estimate
from fastmb.inference.ranker import get_target_mask
from fastmb.ops.pairs import Pairs
from fastmb.ops.ranking import rank_of
from fastmb.settings import Exclude

Z_SCORE_95 = 1.96  # two-sided 95% quantile of the standard normal distribution
METRICS = ("hr", "recall", "ndcg")
UNRANKED = 2**40  # sentinel rank, greater than any cutoff
_MAX_CHUNK_ENTRIES = 2**22


class ListRanker(Protocol):
    def top_k(self, users: Tensor, k: int, exclude: Exclude) -> tuple[Tensor, Tensor]: ...


class HeldOutPairs(NamedTuple):
    """Distinct held-out purchases, as (num_queries,) int64 tensors.

    Attributes:
        user: the model's user index.
        item: the model's item index, or -1 if the item has no training event.
        entry: the pair's index in the model's `Pairs`, or -1 if the user has not touched the item.
    """

    user: Tensor
    item: Tensor
    entry: Tensor

    def select_rows(self, rows: Tensor) -> "HeldOutPairs":
        """Return the queries that `rows`, a boolean mask or an index tensor, selects."""
        return HeldOutPairs(*(column[rows] for column in self))

    def is_repeat_purchase(self, pairs: Pairs) -> Tensor:
        """Return a (num_queries,) mask of the queries that are already purchases in `pairs`."""
        return torch.nn.functional.pad(get_target_mask(pairs), (0, 1))[self.entry]


def index_held_out_pairs(
    held_out: Interactions, users: IdIndex, items: IdIndex, pairs: Pairs
) -> HeldOutPairs:
    """Map the purchases in `held_out` to model indices, dropping users with no entry in `pairs`."""
    purchases, device = held_out.pairs.only(-1), pairs.device
    user = torch.from_numpy(users.get_indices(held_out.user_ids))[purchases.get_row_indices()]
    item = torch.from_numpy(items.get_indices(held_out.item_ids))[purchases.indices]
    user, item = user.to(device), item.to(device)
    is_known_user = (user >= 0) & (pairs.indptr.diff()[user] > 0)
    user, item = user[is_known_user], item[is_known_user]
    item[pairs.indices.bincount(minlength=pairs.num_items)[item] == 0] = -1
    pair_keys = pairs.get_row_indices() * pairs.num_items + pairs.indices
    query_keys = user * pairs.num_items + item
    entry = torch.searchsorted(pair_keys, query_keys).clamp_max(len(pair_keys) - 1)
    is_touched = (pair_keys[entry] == query_keys) & (item >= 0)
    return HeldOutPairs(user, item, entry.where(is_touched, -1))


def compute_dot_product_ranks(
    user_vectors: Tensor,
    item_vectors: Tensor,
    queries: HeldOutPairs,
    exclude: Pairs,
    communicator: Communicator = SINGLE_PROCESS,
) -> Tensor:
    """Rank each query's item by dot product among the items that are not in `exclude`.

    Args:
        user_vectors: (num_users, dim).
        item_vectors: (num_items, dim).

    Returns:
        (num_queries,) 1-based ranks, `UNRANKED` where the item is -1.
    """
    users, items = communicator.shard_rows(queries.user), communicator.shard_rows(queries.item)
    ranks = rank_of(user_vectors[users], item_vectors, items, exclude=exclude[users])
    return communicator.all_gather_rows(ranks.masked_fill(items < 0, UNRANKED), len(queries.user))


def compute_ranker_ranks(
    ranker: ListRanker,
    queries: HeldOutPairs,
    exclude: Exclude,
    list_length: int,
    communicator: Communicator = SINGLE_PROCESS,
) -> Tensor:
    """Rank each query's item in a list of `ranker.top_k`. A tied item gets the last rank of its
    tie in that list.

    Returns:
        (num_queries,) 1-based ranks. `UNRANKED` for an item that is not in the list.
    """
    ranks, chunk_size = [], max(1, _MAX_CHUNK_ENTRIES // list_length)
    user_chunks = communicator.shard_rows(queries.user).split(chunk_size)
    target_chunks = communicator.shard_rows(queries.item).split(chunk_size)
    for users, targets in zip(user_chunks, target_chunks, strict=True):
        unique_users, rows = users.unique(return_inverse=True)
        lists = ranker.top_k(unique_users, list_length, exclude)
        scores, items = (output[rows] for output in lists)
        is_target = (items == targets[:, None]) & (items >= 0)
        target_scores = scores.where(is_target, torch.inf).amin(1, keepdim=True)
        ranks.append((scores >= target_scores).sum(1).masked_fill(~is_target.any(1), UNRANKED))
    return communicator.all_gather_rows(torch.cat(ranks), len(queries.user))


def compute_user_metrics(ranks: Tensor, users: Tensor, cutoff: int) -> dict[str, Tensor]:
    """Compute each of `METRICS` at `cutoff` from the (num_queries,) `ranks` and `users`.

    Returns:
        For each metric, a (num_unique_users,) float64 CPU tensor, in ascending user order.
    """
    _, rows, query_counts = users.cpu().unique(return_inverse=True, return_counts=True)
    ranks = ranks.cpu().double()
    is_hit = (ranks <= cutoff).double()
    hit_counts, dcg = (
        is_hit.new_zeros(len(query_counts)).index_add_(0, rows, values)
        for values in (is_hit, is_hit / (ranks + 1).log2())
    )
    ideal_ranks = torch.arange(1, min(cutoff, len(ranks)) + 1, dtype=torch.float64)
    ideal_dcg = (ideal_ranks + 1).log2().reciprocal().cumsum(0)[query_counts.clamp_max(cutoff) - 1]
    return {
        "hr": (hit_counts > 0).double(),
        "recall": hit_counts / query_counts,
        "ndcg": dcg / ideal_dcg,
    }


def estimate_metrics(ranks: Tensor, users: Tensor, cutoffs: Sequence[int]) -> dict[str, Estimate]:
    """Average `compute_user_metrics` over users at each cutoff, under keys such as "hr@10"."""
    user_metrics = {cutoff: compute_user_metrics(ranks, users, cutoff) for cutoff in cutoffs}
    return {
        f"{name}@{cutoff}": _compute_wilson_interval(user_metrics[cutoff][name])
        for cutoff in cutoffs
        for name in METRICS
    }


def _compute_wilson_interval(values: Tensor) -> Estimate:
    """Return the mean of `values`, which are in [0, 1], and its 95% Wilson score interval.

    The interval stays valid for few users and rare hits. The variance of `values` replaces the
    binomial variance, because recall and NDCG are not binary.
    """
    sample_size, z = len(values), Z_SCORE_95
    mean, variance = values.mean().item(), values.var(correction=0).item()
    denominator = 1 + z**2 / sample_size
    center = (mean + z**2 / (2 * sample_size)) / denominator
    margin = z * math.sqrt(variance / sample_size + (z / (2 * sample_size)) ** 2) / denominator
    low, high = max(min(center - margin, mean), 0.0), min(max(center + margin, mean), 1.0)
    return Estimate(mean, low, high)
