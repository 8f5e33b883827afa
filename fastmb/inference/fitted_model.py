"""The result of a fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastmb.data.ids import IdIndex
from fastmb.inference.candidates import Eligibility, UserBatch
from fastmb.inference.catalog import Catalog
from fastmb.inference.fold_in import FoldIn
from fastmb.inference.history import History
from fastmb.inference.live_ranker import LiveRanker, split_by_size
from fastmb.inference.ranker import Ranker
from fastmb.inference.second_stage import SecondStage
from fastmb.settings import Exclude, Settings


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The state that serving, evaluation and a warm start need. Serving never changes it.

    Attributes:
        ranker: the vectors, and the scores stored for unfiltered lists. A model from a version 1
            file has stored scores of touched pairs only, and they are not its `second_stage`'s.
        second_stage: None if `settings.history` is False.
        epochs: the epoch count selected by validation or set in `settings.epochs`.
        weights: the model's `state_dict`, on the CPU, for a warm start.
        new_data_fraction: the fraction of the training data that is newer than the selection of
            `epochs` and `second_stage`; None for a model from a version 1 file.
    """

    settings: Settings
    users: IdIndex
    items: IdIndex
    catalog: Catalog
    ranker: Ranker
    second_stage: SecondStage | None
    epochs: int
    weights: dict[str, Tensor]
    new_data_fraction: float | None = 0.0

    @property
    def history(self) -> History:
        return self.catalog.history

    @property
    def behaviors(self) -> tuple[str, ...]:
        return self.history.behaviors

    @cached_property
    def fold_in(self) -> FoldIn:
        return FoldIn.fit(self.ranker.user_vectors, self.ranker.item_vectors, self.history)

    @property
    def live_ranker(self) -> LiveRanker:
        return LiveRanker(self.ranker.item_vectors, self.catalog, self.second_stage)

    def describe_second_stage(self) -> list[str]:
        """Return a sentence that names what orders the lists, or none if they have no stage."""
        if self.second_stage is None or self.ranker.untouched_lists is None:
            return []
        return [f"The model's second stage: {self.second_stage.describe()}."]

    def select_users(self, users: np.ndarray) -> tuple[LiveRanker, UserBatch]:
        """Return the batch of the (B,) indices `users`, and the ranker of their served lists."""
        ranker, history = self.ranker, self.history.select_users(users)
        vectors = ranker.user_vectors[torch.from_numpy(users)]
        if ranker.touched_scores is None or ranker.untouched_lists is not None:
            return self.live_ranker, UserBatch(history, vectors)
        scores = ranker.touched_scores[torch.from_numpy(self.history.get_entries(users)[1])]
        batch = UserBatch(history, vectors, scores.cpu().numpy())
        return LiveRanker(ranker.item_vectors, self.catalog), batch

    def iter_batches(
        self, users: np.ndarray, candidate_counts: np.ndarray | int
    ) -> Iterator[tuple[np.ndarray, LiveRanker, UserBatch]]:
        """Yield chunks of indices into `users`, each with the result of `select_users`.
        `candidate_counts` is each user's number of candidates besides the touched items."""
        sizes = self.history.count_entries(users) + candidate_counts
        for rows in split_by_size(np.arange(len(users)), sizes):
            yield rows, *self.select_users(users[rows])

    def top_k(self, users: Tensor, k: int, exclude: Exclude) -> tuple[Tensor, Tensor]:
        """Return the unfiltered lists of the (B,) indices `users`, like `Ranker.top_k`."""
        if self.ranker.supports_length(k):
            return self.ranker.top_k(users, k, exclude)
        scores, items = (np.empty((len(users), k), dtype) for dtype in (np.float32, np.int64))
        for rows, ranker, batch in self.iter_batches(users.cpu().numpy(), k):
            scores[rows], items[rows] = ranker.top_k(batch, k, Eligibility(exclude))
        return torch.from_numpy(scores).to(users.device), torch.from_numpy(items).to(users.device)
