"""Estimates a user's vector from the user's items, for any model."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.inference.history import History

MAX_SAMPLE_USERS = 20_000
RIDGE = 1e-3  # per user, relative to the mean variance of the inputs


@dataclass(frozen=True, eq=False)
class FoldIn:
    """A linear map from the pooled vectors of a user's items to the user's vector, fitted by ridge
    regression on the trained users.

    Attributes:
        weights: (dim, dim) float64, on the CPU.
        norm: the mean norm of the trained users' vectors, which every estimate is given.
    """

    item_vectors: Tensor
    weights: Tensor
    norm: float

    @classmethod
    def fit(cls, user_vectors: Tensor, item_vectors: Tensor, history: History) -> "FoldIn":
        users = np.flatnonzero(np.diff(history.indptr))
        users = users[:: -(-len(users) // MAX_SAMPLE_USERS)].copy()
        inputs = _pool_items(history.select_users(users), item_vectors)
        targets = user_vectors[torch.from_numpy(users)].cpu().double()
        gram = inputs.T @ inputs
        gram.diagonal().add_(RIDGE * len(inputs) / len(gram))
        weights = torch.linalg.solve(gram, inputs.T @ targets)
        return cls(item_vectors, weights, targets.norm(dim=1).mean().item())

    def estimate_vectors(self, history: History) -> Tensor:
        """Return a (num_users, dim) float32 vector for each user of `history`; 0 with no events."""
        vectors = F.normalize(_pool_items(history, self.item_vectors) @ self.weights) * self.norm
        return vectors.to(self.item_vectors)


def _pool_items(history: History, item_vectors: Tensor) -> Tensor:
    """Return each user's normalized sum of item vectors, in float64 on the CPU. A pair counts once
    for each of its behaviours."""
    arrays = history.items.astype(np.int64), history.indptr[:-1], np.bitwise_count(history.masks)
    items, offsets, counts = (torch.from_numpy(a).to(item_vectors.device) for a in arrays)
    sums = F.embedding_bag(
        items, item_vectors, offsets, mode="sum", per_sample_weights=counts.float()
    )
    return F.normalize(sums.cpu().double())
