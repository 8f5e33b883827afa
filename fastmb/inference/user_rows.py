"""`UserRows`: the rows of a caller's table, looked up by external user id."""

import numpy as np
import pandas as pd

from fastmb.data.ids import IdIndex, normalize_ids
from fastmb.inference.history import count_ranges, gather_ranges


class UserRows:
    """Groups the rows of a table by its (num_rows,) `user_ids`, which a model need not know.

    Attributes:
        users: the distinct users, in order of appearance. A group is an index into it.
        row_groups: (num_rows,) the group of each row.
    """

    def __init__(self, user_ids: np.ndarray) -> None:
        self.row_groups, unique_ids = pd.factorize(normalize_ids(user_ids))
        self.users = IdIndex(unique_ids)
        self._order = np.argsort(self.row_groups, kind="stable")
        self._indptr = np.searchsorted(self.row_groups[self._order], np.arange(len(unique_ids) + 1))

    def count_rows(self, groups: np.ndarray) -> np.ndarray:
        """Return the size of each of `groups`; -1 has no rows."""
        return count_ranges(self._indptr, groups)

    def select_rows(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of `groups`, return the index into `groups` and the row of the table."""
        indptr, positions = gather_ranges(self._indptr, groups)
        return np.arange(len(groups)).repeat(np.diff(indptr)), self._order[positions]
