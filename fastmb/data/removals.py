"""Removals from the cart, which are kept beside the behaviours and are not one of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastmb.data.vocabulary import get_cart_indices

if TYPE_CHECKING:
    from fastmb.data.interactions import Events

REMOVAL = 255  # the behaviour code of a removal, where it is listed among events


class Removals(NamedTuple):
    """(num_removals,) arrays of user and item indices and, optionally, Unix ms times.

    A removal follows every cart addition of its pair that has the same time, or no time.
    `split_removals` drops the removals for which the row order says otherwise.
    """

    user: np.ndarray
    item: np.ndarray
    time: np.ndarray | None = None

    def select_rows(self, keep_mask: np.ndarray) -> "Removals":
        """Return the removals selected by the (num_removals,) boolean `keep_mask`."""
        time = None if self.time is None else self.time[keep_mask]
        return Removals(self.user[keep_mask], self.item[keep_mask], time)


def split_removals(
    rows: "Events", removal_mask: np.ndarray, behaviors: Sequence[str]
) -> tuple["Events", Removals | None]:
    """Separate the rows in `removal_mask` from the other `rows`, which are in the log's order."""
    if not removal_mask.any():
        return rows, None
    indices = np.flatnonzero(removal_mask | np.isin(rows.behavior, get_cart_indices(behaviors)))
    keys = [rows.user[indices], rows.item[indices]]
    keys += [] if rows.time is None else [rows.time[indices]]
    order = np.lexsort(keys)  # stable, so equal keys stay in row order
    is_last = np.append(np.logical_or.reduce([np.diff(key[order]) != 0 for key in keys]), True)
    indices = indices[order[is_last]]
    indices = np.sort(indices[removal_mask[indices]])
    time = None if rows.time is None else rows.time[indices]
    return rows.select_rows(~removal_mask), Removals(rows.user[indices], rows.item[indices], time)
