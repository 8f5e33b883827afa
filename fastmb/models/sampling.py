"""Samples the positive and negative items of the BPR loss."""

import torch
from torch import Tensor

from fastmb.ops.pairs import Pairs


class BPRSampler:
    """Samples one observed and one unobserved item per user, uniformly and without rejection.

    The j-th item of a row has `item − j` unobserved items before it. That offset is nondecreasing
    along the row, so one binary search finds the r-th unobserved item.

    Attributes:
        users: indices of the users with at least one observed and one unobserved item.
    """

    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.degrees = pairs, pairs.indptr.diff()
        self.users = ((self.degrees > 0) & (self.degrees < pairs.num_items)).nonzero().squeeze(1)
        row_indices = pairs.get_row_indices()
        positions = torch.arange(len(row_indices), device=pairs.device) - pairs.indptr[row_indices]
        self.negative_offsets = row_indices * pairs.num_items + pairs.indices - positions

    def __call__(self, users: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return (B,) positive and (B,) negative item indices for the (B,) indices `users`."""
        row_starts, degrees = self.pairs.indptr[users], self.degrees[users]
        num_items = self.pairs.num_items
        draws = torch.randint(2**62, (2, len(users)), generator=generator, device=users.device)
        negative_index = draws[1] % (num_items - degrees)
        keys = users * num_items + negative_index
        observed_before = torch.searchsorted(self.negative_offsets, keys, right=True) - row_starts
        positive_items = self.pairs.indices[row_starts + draws[0] % degrees].long()
        return positive_items, negative_index + observed_before
