"""`Catalog`: what a model knows about its items. Each statistic is computed on first use."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.inference.history import History
from fastmb.ops.csr import Csr
from fastmb.ops.neighbors import item_neighbors

RECENT_FRACTION = 0.1  # of the pairs, by their latest event
_MOMENT_CHUNK_SIZE = 2**14

# The behaviours of each neighbour table's sources and targets; -1 is the purchase, and -2 is the
# behaviour before it. None is the union of all behaviours.
NEIGHBOR_TABLES = {"all": (None, None), "buy": (-1, -1), "cart": (-2, -1)}
# The options for `Catalog.exponents`: the default, then a weaker discount of popular items and
# active users, which suits sparse data, and a stronger one.
NEIGHBOR_EXPONENTS = ((0.5, 0.7, 0.4), (0.3, 0.3, 0.05), (0.8, 0.7, 0.7))


@dataclass(frozen=True, eq=False)
class Catalog:
    """Item vectors, and statistics of the training data.

    Attributes:
        item_vectors: (num_items, dim), on the serving device.
        history: the training data.
        exponents: the source, user and target exponents of `item_neighbors`.
        neighbor_tables: the entries of `NEIGHBOR_TABLES` that have been built or loaded.
    """

    item_vectors: Tensor
    history: History
    exponents: tuple[float, ...] = NEIGHBOR_EXPONENTS[0]
    neighbor_tables: dict[str, Csr] = field(default_factory=dict)

    def get_neighbors(self, name: str) -> Csr:
        """Return the item neighbours `name`, a key of `NEIGHBOR_TABLES`."""
        if name not in self.neighbor_tables:
            pairs = self.history.pairs
            sources, targets = (None if k is None else pairs.only(k) for k in NEIGHBOR_TABLES[name])
            self.neighbor_tables[name] = item_neighbors(
                sources or pairs,
                targets=targets,
                source_exponent=self.exponents[0],
                user_exponent=self.exponents[1],
                target_exponent=self.exponents[2],
            )
        return self.neighbor_tables[name]

    @cached_property
    def behavior_counts(self) -> np.ndarray:
        """(num_behaviors, num_items): the number of users of each item, per behaviour."""
        masks, behaviors = self.history.masks, range(len(self.history.behaviors))
        return np.stack([self._count_entries(masks & 1 << k != 0) for k in behaviors])

    @cached_property
    def degrees(self) -> np.ndarray:
        """(num_items,): the number of users who have touched each item."""
        return self._count_entries(slice(None))

    @cached_property
    def recent_degrees(self) -> np.ndarray:
        """`degrees` among the latest `RECENT_FRACTION` of the pairs. Requires times."""
        last_times = self.history.last_times
        return self._count_entries(last_times >= np.quantile(last_times, 1 - RECENT_FRACTION))

    @cached_property
    def popularity(self) -> Tensor:
        """(num_items, 1) scores in (0, 1]: by purchases, then by each earlier behaviour's count."""
        dense_ranks = np.zeros(len(self.item_vectors), np.int64)
        for counts in self.behavior_counts[::-1]:
            keys = dense_ranks * (len(self.history.pairs) + 1) + counts
            dense_ranks = np.unique_inverse(keys).inverse_indices
        scores = (dense_ranks[:, None] + 1) / (dense_ranks.max() + 1)
        return torch.from_numpy(scores.astype(np.float32)).to(self.item_vectors.device)

    @cached_property
    def unit_vectors(self) -> Tensor:
        """`item_vectors` with each row normalized."""
        return F.normalize(self.item_vectors)

    @cached_property
    def vector_moments(self) -> tuple[Tensor, Tensor]:
        """The (dim,) mean and (dim, dim) covariance of `item_vectors`, in float64 on the CPU."""
        chunks, item_count = self.item_vectors.split(_MOMENT_CHUNK_SIZE), len(self.item_vectors)
        mean = torch.stack([chunk.cpu().double().sum(0) for chunk in chunks]).sum(0) / item_count
        covariance = mean.new_zeros(len(mean), len(mean))
        for chunk in chunks:
            centered = chunk.cpu().double() - mean
            covariance.addmm_(centered.T, centered)
        return mean, covariance / item_count

    def _count_entries(self, entries: np.ndarray | slice) -> np.ndarray:
        return np.bincount(self.history.items[entries], minlength=len(self.item_vectors))
