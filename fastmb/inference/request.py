"""Splits the users of a call into batches that one ranker serves."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastmb.inference.candidates import UserBatch
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.fresh_events import FreshEvents
from fastmb.inference.live_ranker import LiveRanker, split_by_size


class RequestBatch(NamedTuple):
    """The `rows` of a request, as a `batch` for `ranker`. A fallback ranks by popularity."""

    rows: np.ndarray
    ranker: LiveRanker
    batch: UserBatch
    is_fallback: bool


class Request:
    """The (n,) `user_ids` of a call, with any fresh `events`.

    Attributes:
        users: (n,) the model's user indices, with -1 for an unknown user.
        is_stored: (n,) True for a user who has training events and no fresh ones.
        is_fresh: (n,) True for a user who has fresh events.
        is_fallback: (n,) True for a user who has neither.
    """

    def __init__(
        self,
        fitted: FittedModel,
        user_ids: np.ndarray,
        users: np.ndarray,
        events: FreshEvents | None,
    ) -> None:
        self.fitted, self.user_ids, self.users, self.events = fitted, user_ids, users, events
        self._entry_counts = fitted.history.count_entries(users)
        self.is_fresh = np.zeros(len(users), bool)
        if events is not None:
            self._event_groups = events.rows.users.get_indices(user_ids)
            interaction_counts = self._entry_counts + events.interaction_counts[self._event_groups]
            self.is_fresh = (self._event_groups >= 0) & (interaction_counts > 0)
        self.is_stored = (self._entry_counts > 0) & ~self.is_fresh
        self.is_fallback = ~self.is_stored & ~self.is_fresh

    def iter_batches(
        self, row_mask: np.ndarray, candidate_counts: np.ndarray | int
    ) -> Iterator[RequestBatch]:
        """Yield the rows in `row_mask`, in batches of bounded size. `candidate_counts` is each
        row's number of candidates besides its touched items."""
        fitted, users, sizes = self.fitted, self.users, self._entry_counts + candidate_counts
        is_fallback, is_fresh = row_mask & self.is_fallback, row_mask & self.is_fresh
        stored_rows = np.flatnonzero(row_mask & self.is_stored)
        stored_counts = np.broadcast_to(candidate_counts, users.shape)[stored_rows]
        for rows, ranker, batch in fitted.iter_batches(users[stored_rows], stored_counts):
            yield RequestBatch(stored_rows[rows], ranker, batch, False)
        if self.events is not None:
            sizes = sizes + self.events.rows.count_rows(self._event_groups)
            for rows in split_by_size(np.flatnonzero(is_fresh), sizes[is_fresh]):
                batch = self.events.build_batch(users[rows], self._event_groups[rows])
                yield RequestBatch(rows, fitted.live_ranker, batch, False)
        for rows in split_by_size(np.flatnonzero(is_fallback), sizes[is_fallback]):
            popularity = fitted.catalog.popularity
            batch = UserBatch(
                fitted.history.select_users(users[rows]), popularity.new_ones(len(rows), 1)
            )
            yield RequestBatch(rows, LiveRanker(popularity, fitted.catalog), batch, True)
