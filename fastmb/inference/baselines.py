"""Rankers that need no training: popularity, the rules for touched items, and item neighbours."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastmb.inference.catalog import Catalog
from fastmb.inference.features import rank_by_rule
from fastmb.inference.ranker import Ranker
from fastmb.ops.neighbors import walk_top_k
from fastmb.ops.pairs import Pairs
from fastmb.settings import Exclude


def build_popularity_ranker(catalog: Catalog, pairs: Pairs) -> Ranker:
    """Rank by `catalog.popularity`. `pairs` is that of `catalog.history`, on the serving device."""
    return Ranker(catalog.popularity.new_ones(len(pairs), 1), catalog.popularity, pairs)


def build_rule_ranker(rule: str, catalog: Catalog, popularity_ranker: Ranker) -> Ranker:
    """Rank touched items first, by `rank_by_rule`, and then untouched items by popularity."""
    scores = torch.from_numpy(rank_by_rule(rule, catalog.history, catalog) + 2).float()
    return replace(popularity_ranker, touched_scores=scores.to(popularity_ranker.pairs.device))


@dataclass(frozen=True)
class NeighborRanker:
    """Ranks by the walk alone. An item that the walk does not reach is in no list."""

    catalog: Catalog

    def top_k(self, users: Tensor, k: int, exclude: Exclude) -> tuple[Tensor, Tensor]:
        pairs = self.catalog.history.select_users(users.cpu().numpy()).pairs
        excluded = {"bought": pairs.only(-1), "touched": pairs, "nothing": None}[exclude]
        scores, items = walk_top_k(self.catalog.get_neighbors("all"), pairs, k, exclude=excluded)
        return scores.to(users.device), items.to(users.device)
