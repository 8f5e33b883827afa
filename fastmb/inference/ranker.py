"""Unfiltered top-k items of trained users, from dot products and from stored scores."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.inference.candidates import argsort_rows
from fastmb.ops.pairs import Pairs
from fastmb.ops.ranking import top_k
from fastmb.settings import Exclude


class _SortedRows(NamedTuple):
    """Each user's touched items in descending score order, as CSR plus one final padding entry."""

    indptr: Tensor
    items: Tensor
    scores: Tensor


@dataclass(frozen=True, eq=False)
class Ranker:
    """The scoring function of a model or a baseline.

    Attributes:
        user_vectors: (num_users, dim).
        item_vectors: (num_items, dim).
        pairs: the touched (user, item) pairs.
        touched_scores: (num_entries,) scores that replace the dot products of `pairs`, or None.
        untouched_lists: (num_users, n) scores and int32 items that replace the best untouched
            items by dot product, padded like those of `fastmb.top_k`; or None.
    """

    user_vectors: Tensor
    item_vectors: Tensor
    pairs: Pairs
    touched_scores: Tensor | None = None
    untouched_lists: tuple[Tensor, Tensor] | None = None
    _cache: dict = field(default_factory=dict, init=False, repr=False)

    def supports_length(self, k: int) -> bool:
        """Return whether the stored lists, if any, are long enough for `top_k`."""
        return self.untouched_lists is None or k <= self.untouched_lists[0].shape[1]

    def top_k(self, users: Tensor, k: int, exclude: Exclude = "bought") -> tuple[Tensor, Tensor]:
        """Return (len(users), k) scores and item indices, padded like those of `fastmb.top_k`.

        With `touched_scores`, a touched item precedes an untouched item of equal score.
        """
        excluded_pairs, touched = self.get_exclusions(exclude)
        if self.untouched_lists is None:
            excluded_pairs = None if excluded_pairs is None else excluded_pairs[users]
            user_vectors = self.user_vectors.index_select(0, users)
            scores, items = top_k(user_vectors, self.item_vectors, k, exclude=excluded_pairs)
        else:
            scores, items = (table[:, :k].index_select(0, users) for table in self.untouched_lists)
            items = items.long()
        if touched is None:
            return scores, items
        entries = touched.indptr[users, None] + torch.arange(k, device=users.device)
        entries.masked_fill_(entries >= touched.indptr[users + 1, None], len(touched.items) - 1)
        touched_top_k = touched.scores.take(entries), touched.items.take(entries)
        return _merge_top_k(touched_top_k, (scores, items))

    def get_exclusions(self, exclude: Exclude) -> tuple[Pairs | None, _SortedRows | None]:
        """Return the pairs that the kernel excludes and the rows to merge into its output.

        The result is cached for each value of `exclude`.
        """
        if exclude not in self._cache:
            if exclude == "touched":
                self._cache[exclude] = self.pairs, None
            elif self.touched_scores is None:
                self._cache[exclude] = self.pairs.only(-1) if exclude == "bought" else None, None
            else:
                sorted_rows = _sort_rows_by_score(self.pairs, self.touched_scores, exclude)
                self._cache[exclude] = self.pairs, sorted_rows
        return self._cache[exclude]


def _merge_top_k(
    first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Merge two (scores, items) of shape (num_rows, k), sorted by descending score, to the top k.

    On equal scores, entries of `first` precede those of `second`.
    """
    k = first[0].shape[1]
    # The merged index of an entry of `first` is its index plus the count of higher `second` scores.
    higher_counts = torch.searchsorted(-second[0], -first[0])
    device = higher_counts.device
    merged_indices = higher_counts.add_(torch.arange(k, device=device)).clamp_max_(k)
    is_from_first = torch.zeros(len(merged_indices), k + 1, dtype=torch.int64, device=device)
    is_from_first = is_from_first.scatter_(1, merged_indices, 1)[:, :k]
    first_counts = is_from_first.cumsum(1)
    source_indices = torch.where(
        is_from_first.bool(), first_counts - 1, torch.arange(k, 2 * k, device=device) - first_counts
    )
    scores, items = (
        torch.cat(tensors, 1).gather(1, source_indices)
        for tensors in zip(first, second, strict=True)
    )
    return scores, items


def _sort_rows_by_score(pairs: Pairs, scores: Tensor, exclude: Exclude) -> _SortedRows:
    keep_mask = torch.ones_like(pairs.masks) if exclude == "nothing" else ~get_target_mask(pairs)
    entries = keep_mask.nonzero().squeeze(1)
    rows, kept_scores = pairs.get_row_indices()[entries], scores[entries]
    sorted_entries = entries[
        torch.from_numpy(argsort_rows(rows.cpu().numpy(), kept_scores.cpu().numpy()))
    ]
    return _SortedRows(
        torch.searchsorted(entries, pairs.indptr),
        F.pad(pairs.indices[sorted_entries].long(), (0, 1), value=-1),
        F.pad(scores[sorted_entries], (0, 1), value=-torch.inf),
    )


def get_target_mask(pairs: Pairs) -> Tensor:
    """Return a (num_entries,) mask of the entries that have the target (last) behaviour."""
    return (pairs.masks >> pairs.num_behaviors - 1 & 1).bool()
