"""Ranks any batch of users under any filter, by retrieving candidates and scoring them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fastmb.inference import candidates as first_stage
from fastmb.inference.candidates import Candidates, Eligibility, UserBatch
from fastmb.inference.catalog import Catalog
from fastmb.inference.features import Features
from fastmb.inference.second_stage import SecondStage

MAX_CHUNK_CANDIDATES = 2**18


@dataclass(frozen=True, eq=False)
class LiveRanker:
    """Without a `second_stage`, a score is the dot product with `item_vectors`, or the batch's
    stored score of a touched pair."""

    item_vectors: Tensor
    catalog: Catalog
    second_stage: SecondStage | None = None

    def retrieve(self, batch: UserBatch, k: int, eligibility: Eligibility) -> Candidates:
        """Return enough candidates to fill lists of length `k`."""
        neighbors = None
        if self.second_stage is not None:
            neighbors = self.catalog.get_neighbors("all")
            k = max(k, first_stage.UNTOUCHED_CANDIDATE_COUNT)
        return first_stage.retrieve_candidates(batch, self.item_vectors, neighbors, k, eligibility)

    def score(self, candidates: Candidates) -> np.ndarray:
        """Return the (len(candidates.keys),) float32 scores."""
        if self.second_stage is not None:
            return self.second_stage.score(Features(self.catalog, candidates).compute)
        scores = candidates.compute_dot_products(self.item_vectors)
        if (touched_scores := candidates.batch.touched_scores) is None:
            return scores
        return np.where(
            candidates.entries < 0, scores, candidates.gather_entries(touched_scores, 0)
        )

    def top_k(
        self, batch: UserBatch, k: int, eligibility: Eligibility
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (B, k) scores and item indices, padded like those of `fastmb.top_k`."""
        candidates = self.retrieve(batch, k, eligibility)
        # As in `Ranker.top_k`, a touched item wins a tie unless all scores are dot products.
        has_touched_scores = self.second_stage is not None or batch.touched_scores is not None
        has_tie_priority = has_touched_scores and candidates.entries >= 0
        return first_stage.select_top_k(candidates, self.score(candidates), k, has_tie_priority)


def split_by_size(rows: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield non-empty runs of `rows` whose `sizes`, apart from that of the first row, sum to at
    most `MAX_CHUNK_CANDIDATES`."""
    if len(rows):
        chunk_indices = sizes.cumsum() // MAX_CHUNK_CANDIDATES
        yield from np.split(rows, np.flatnonzero(chunk_indices[1:] != chunk_indices[:-1]) + 1)
