"""Combines the events of an old model with a new log, for a warm start."""

from typing import NamedTuple

import numpy as np

from fastmb.data.interactions import Events, Interactions
from fastmb.data.logs.funnel import find_behavior_index
from fastmb.data.removals import REMOVAL
from fastmb.data.vocabulary import get_cart_indices
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.history import History, concat_events, list_events

# A log replaces the old events only if it repeats this fraction of their pairs, by whether both
# have dates. Without dates, a new event of an old pair cannot be told from a repeated one.
MIN_REPEATED_FRACTION = {True: 0.2, False: 0.5}
# It never does if it starts this close to their end, as a daily file does when a job runs twice.
MAX_CONTINUATION_OVERLAP_MS = 36 * 3_600_000


class MergedEvents(NamedTuple):
    """The `data` to train on, whether it keeps the old events, the fraction of its pairs that are
    new, and a message for the user."""

    data: Interactions
    is_appended: bool
    new_pair_fraction: float
    note: str


def merge_events(source: FittedModel, data: Interactions) -> MergedEvents:
    """Add `data` to the events of `source` if it continues them; otherwise replace them."""
    if source.history.event_times is not None and data.log is None:
        raise ValueError("from_model was fitted on events with timestamps, but data has none")
    users, items = source.users.get_indices(data.user_ids), source.items.get_indices(data.item_ids)
    if (users < 0).all() and (items < 0).all():
        raise ValueError(
            f"data has no user or item id in common with from_model: it has the user "
            f"{data.user_ids[0]!s:.60}, where from_model has {source.users.ids[0]!s:.60}"
        )

    new_history = History.from_interactions(data)
    pair_users, pair_items = users[new_history.users], items[new_history.items]
    is_known = (pair_users >= 0) & (pair_items >= 0)
    keys = np.where(is_known, pair_users * len(source.items.ids) + pair_items, -1)
    old_entries = source.history.find_entries(keys)
    is_appended = _is_continuation(source.history, new_history, old_entries, data.has_calendar)
    if is_appended:
        combined = _append_data(source, data)
        note = (
            f"Added the log to the old model's events: {(users < 0).sum():,} new users, "
            f"{(items < 0).sum():,} new items."
        )
        if data.log is not None and combined.log is None:
            note += " Its times are not used, since the old events have none."
        for side, old_ids, ids in (
            ("user", source.users.ids, combined.user_ids),
            ("item", source.items.ids, combined.item_ids),
        ):
            if ids.dtype != old_ids.dtype:
                note += f" The {side} ids are now strings, since a new one is not an integer."
    else:
        if source.behaviors != data.behaviors:
            raise ValueError(
                f"from_model has behaviors {source.behaviors}, but data has {data.behaviors}"
            )
        user_count, item_count = len(source.users.ids), len(source.items.ids)
        combined = data
        note = (
            "The log overlaps the old model's events, and replaces them: "
            f"{user_count - (users >= 0).sum():,} of {user_count:,} users and "
            f"{item_count - (items >= 0).sum():,} of {item_count:,} items drop out."
        )
    new_pair_fraction = int((old_entries < 0).sum()) / len(combined.pairs.indices)
    return MergedEvents(combined, is_appended, new_pair_fraction, note)


def _is_continuation(old: History, new: History, old_entries: np.ndarray, has_dates: bool) -> bool:
    """Return whether to add `new` to `old`. `old_entries` has the old entry of each new one."""
    has_dates = has_dates and old.event_times is not None and new.event_times is not None
    is_repeated = old_entries >= 0
    if has_dates:
        assert new.event_times is not None
        first_times = new.event_times[new.event_indptr[:-1]]
        is_repeated &= first_times <= old.last_times[old_entries]
        if first_times.min() >= max(
            old.end_time - MAX_CONTINUATION_OVERLAP_MS, np.median(old.last_times)
        ):
            return True
    return bool(is_repeated.sum() < MIN_REPEATED_FRACTION[has_dates] * len(old.items))


def _append_data(source: FittedModel, data: Interactions) -> Interactions:
    if len(data.behaviors) == 1 < len(source.behaviors) and data.behaviors[0] == "buy":
        raise ValueError(
            f"from_model has behaviors {source.behaviors}, but data has purchases alone, as a log "
            "with no behaviour column does; read it with model_behaviors set to those"
        )
    codes = np.full(REMOVAL + 1, REMOVAL, np.uint8)
    for index, name in enumerate(data.behaviors):
        if (source_index := find_behavior_index(name, source.behaviors)) is None:
            raise ValueError(
                f"from_model has behaviors {source.behaviors}, but data has {name!r}; "
                "leave it out of the funnel, or fit a new model"
            )
        codes[index] = source_index
    users, items = source.users.extend(data.user_ids), source.items.extend(data.item_ids)
    events = list_events(data)
    events = events._replace(
        user=users.get_indices(data.user_ids).astype(np.int32)[events.user],
        item=items.get_indices(data.item_ids).astype(np.int32)[events.item],
        behavior=codes[events.behavior],
    )
    if (removals := data.unmatched_removals) is not None and get_cart_indices(source.behaviors):
        user, item = users.get_indices(removals.user), items.get_indices(removals.item)
        removal_events = Events(user, item, np.full(len(user), REMOVAL, np.uint8), removals.time)
        events = concat_events(events, removal_events.select_rows((user >= 0) & (item >= 0)))
    if events.time is not None and source.history.event_times is None:
        order = events.time.argsort(kind="stable")  # an untimed history is in row order
        events = Events(events.user[order], events.item[order], events.behavior[order])
    elif events.time is not None and not data.has_calendar:  # an order may restart in each file
        delay = max(source.history.last_times.max() + 1 - events.time.min(), 0)
        events = events._replace(time=events.time + delay)
    events = concat_events(source.history.get_events(), events)
    history = History.from_events(source.behaviors, (len(users.ids), len(items.ids)), events)
    return history.to_interactions(users.ids, items.ids)
