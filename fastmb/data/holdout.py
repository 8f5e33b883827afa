"""Holds out purchases, for validation and for testing."""

import numpy as np

from fastmb.data.interactions import Events, Interactions
from fastmb.settings import Split

HOLDOUT_FRACTION = 0.1  # fraction of the events after the cutoff, for split="time"
MAX_RANDOM_HOLDOUT = 10_000  # a larger sample barely reduces variance and costs training data


def resolve_split(split: Split, data: Interactions) -> Split:
    """Return `split`, with "auto" resolved to "time" if `data` has times, else "random"."""
    if split == "time" and data.log is None:
        raise ValueError("split='time' requires event times, but the data has none")
    return split if split != "auto" else "random" if data.log is None else "time"


def split_holdout(
    data: Interactions, split: Split, seed: int, max_users: int = MAX_RANDOM_HOLDOUT
) -> tuple[Interactions, Interactions]:
    """Return the training data and the held-out purchases.

    The training data omits users and items that have no training event. "time" splits all
    behaviours at one timestamp, a quantile of the event times. "leave-one-out" holds out the last
    purchase of each user who has at least two. "random" holds out one purchase for each of up to
    `max_users` users. If `data` has times, a user's events after a held-out purchase are excluded
    from training. Removals from the cart are cut at the same times.
    """
    events, split = data.get_events(), resolve_split(split, data)
    removals = data.removals
    purchase_mask = events.behavior == len(data.behaviors) - 1
    if not len(purchase_mask):
        return data, data
    if split == "time":
        assert events.time is not None
        cutoff = np.quantile(events.time, 1 - HOLDOUT_FRACTION, method="higher")
        after_cutoff = events.time >= cutoff
        if removals is not None:
            removals = removals.select_rows(removals.time < cutoff)
        keep_mask, held_out_mask = ~after_cutoff, after_cutoff & purchase_mask
    else:
        event_indices = _sample_user_purchases(
            events, purchase_mask, data, split, np.random.default_rng(seed), max_users
        )
        held_out_items = np.full(data.num_users, -1)
        held_out_items[events.user[event_indices]] = events.item[event_indices]
        held_out_mask = purchase_mask & (events.item == held_out_items[events.user])
        keep_mask = ~held_out_mask
        if events.time is not None:
            cutoff_times = np.full(data.num_users, np.iinfo(np.int64).max)
            cutoff_times[events.user[event_indices]] = events.time[event_indices]
            keep_mask &= events.time <= cutoff_times[events.user]
            if removals is not None:
                # Strict: shops log a removal at the time of the purchase that empties the cart.
                is_earlier = removals.time < cutoff_times[removals.user]
                removals = removals.select_rows(is_earlier)
    train = Interactions.from_events_reindexed(
        data.behaviors, data.user_ids, data.item_ids, events.select_rows(keep_mask), removals
    )
    return train, data.with_events(events.select_rows(held_out_mask))


def _sample_user_purchases(
    events: Events,
    purchase_mask: np.ndarray,
    data: Interactions,
    split: Split,
    rng: np.random.Generator,
    max_users: int,
) -> np.ndarray:
    """Return at most one event index per user: the user's first purchase of the selected item."""
    purchases = rng.permutation(np.flatnonzero(purchase_mask))
    if events.time is not None:
        purchases = purchases[np.argsort(events.time[purchases], kind="stable")]
    pair_keys = events.user[purchases].astype(np.int64) * data.num_items + events.item[purchases]
    purchases = purchases[np.sort(np.unique(pair_keys, return_index=True)[1])]
    purchases = rng.permutation(purchases) if split == "random" else purchases[::-1]
    users, first_indices, purchase_counts = np.unique(
        events.user[purchases], return_index=True, return_counts=True
    )
    if split == "leave-one-out":
        return purchases[first_indices[purchase_counts > 1]]
    has_other_events = np.bincount(events.user)[users] > 1
    return rng.permutation(purchases[first_indices[has_other_events]])[
        : min(max_users, len(purchases) // 5)
    ]
