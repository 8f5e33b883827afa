"""Events since training, which join their users' histories for one call."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from fastmb.data.interactions import Events
from fastmb.data.logs.event_rows import read_event_rows
from fastmb.data.removals import split_removals
from fastmb.inference.candidates import UserBatch
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.history import MIN_TIME, History, append_removals, concat_events
from fastmb.inference.user_rows import UserRows


class FreshEvents:
    """The events in `source`, which is anything that `read_events` takes.

    Attributes:
        rows: the usable events, by user.
        interaction_counts: the number of events other than removals, per group of `rows`; then 0.
        skipped_counts: the number of events that are left out, by cause.
    """

    def __init__(self, fitted: FittedModel, source: Any) -> None:
        table = read_event_rows(source, fitted.behaviors)
        items = fitted.items.get_indices(table.item_ids)
        is_known = items >= 0
        self.fitted = fitted
        self.skipped_counts = {"unknown item": int((~is_known).sum()), **table.drop_counts}
        user_codes, user_ids = pd.factorize(table.user_ids)
        events = Events(user_codes, items, table.behavior, table.time).select_rows(is_known)
        events, removals = split_removals(events, table.is_removal[is_known], fitted.behaviors)
        self._events = append_removals(events, removals)
        self.rows = UserRows(user_ids[self._events.user])
        self.interaction_counts = np.bincount(
            self.rows.row_groups[: len(events.user)], minlength=len(self.rows.users.ids) + 1
        )

    def summarize(self) -> str:
        """Return the numbers of usable and skipped events as text."""
        skipped = ", ".join(f"{cause} {n:,}" for cause, n in self.skipped_counts.items() if n)
        text = f"{len(self.rows.row_groups):,} events of {len(self.rows.users.ids):,} users"
        return f"{text}; skipped: {skipped}" if skipped else text

    def build_batch(self, users: np.ndarray, groups: np.ndarray) -> UserBatch:
        """Return the batch of `users` (-1 for a new one) with the events of `groups`."""
        fitted = self.fitted
        old_history = fitted.history.select_users(users)
        batch_rows, indices = self.rows.select_rows(groups)
        _, items, codes, times = self._events
        if old_history.event_times is None:
            order = slice(None) if times is None else np.argsort(times[indices], kind="stable")
            batch_rows, indices, times = batch_rows[order], indices[order], None
        elif times is None:
            # In row order, a millisecond apart, after all that is known of each user.
            last_times = old_history.reduce_by_user(np.maximum, old_history.last_times, MIN_TIME)
            positions = np.arange(len(indices)) - np.searchsorted(batch_rows, batch_rows)
            times = last_times.clip(min=fitted.history.end_time)[batch_rows] + positions + 1
        else:
            times = times[indices]
        new_events = Events(batch_rows, items[indices], codes[indices], times)
        history = History.from_events(
            fitted.behaviors,
            old_history.pairs.shape,
            concat_events(old_history.get_events(), new_events),
        )
        # A trained vector moves by as much as its estimate does, and a new user's starts at 0.
        estimates = [fitted.fold_in.estimate_vectors(h) for h in (history, old_history)]
        vectors = fitted.ranker.user_vectors[torch.from_numpy(users)]
        vectors[torch.from_numpy(np.diff(old_history.indptr) == 0)] = 0
        return UserBatch(history, vectors + (estimates[0] - estimates[1]))
