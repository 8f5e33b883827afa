"""Applies the funnel and the filters to the rows of a log, and builds `Interactions`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastmb.data.interactions import Events, Interactions
from fastmb.data.logs.epochs import find_end_of_log
from fastmb.data.logs.funnel import Funnel, choose_funnel, find_behavior_index, format_counts
from fastmb.data.logs.rows import LogRows
from fastmb.data.removals import REMOVAL, split_removals
from fastmb.data.vocabulary import get_cart_indices, is_removal
from fastmb.errors import OptionError

IGNORED = 254  # the behaviour code of a row outside the funnel


class MissingBehaviorColumnError(ValueError):
    """A log has no behaviour column, but follows a model with several behaviours."""


def build_interactions(
    rows: LogRows,
    funnel: Funnel,
    model_behaviors: Sequence[str] | None,
    time_window: dict[str, int],
    min_user_events: int,
    min_item_events: int,
) -> Interactions:
    """Build from `rows`, whose arrays it releases. `time_window` has limits in Unix ms."""
    notes = rows.notes
    if not len(rows.codes["user"]):
        raise ValueError("\n".join(["the log has no rows with a user and an item.", *notes]))
    if model_behaviors is None:
        behaviors, behavior = _map_behaviors(rows, funnel)
    else:
        behaviors, behavior = list(model_behaviors), map_model_behaviors(rows, model_behaviors)
    user, item = (rows.codes.pop(role).astype(np.int32, copy=False) for role in ("user", "item"))
    events = Events(user, item, behavior, rows.times)
    rows.times = None
    del user, item, behavior
    events = _filter_times(events.select_rows(events.behavior != IGNORED), rows, time_window)
    removal_mask = events.behavior == REMOVAL
    if removal_count := np.count_nonzero(removal_mask):
        notes.append(f"Removals from the cart: {removal_count:,}")
    events, removals = split_removals(events, removal_mask, behaviors)
    if max(min_user_events, min_item_events) > 1:
        event_count = len(events.user)
        events = _filter_k_core(events, min_user_events, min_item_events)
        notes.append(f"Dropped {event_count - len(events.user):,} events of rare users or items")
    if not len(events.user):
        raise ValueError("no events remain after filtering.\n" + "\n".join(notes))
    data = Interactions.from_events_reindexed(
        behaviors, rows.labels["user"], rows.labels["item"], events, removals
    )
    return replace(data, notes=notes, has_calendar=rows.has_calendar)


def map_model_behaviors(rows: LogRows, behaviors: Sequence[str]) -> np.ndarray:
    """Return each row's index into a trained model's `behaviors`, or `REMOVAL` or `IGNORED`."""
    if "behavior" not in rows.codes:
        if len(behaviors) > 1:
            raise MissingBehaviorColumnError(
                f"the events have no behaviour column, but the model has the behaviours "
                f"{', '.join(behaviors)}; add one named event_type.\n{rows.notes[0]}"
            )
        return np.zeros(len(rows.codes["user"]), np.uint8)
    label_indices = np.full(len(rows.labels["behavior"]), IGNORED, np.uint8)
    for label_index, label in enumerate(rows.labels["behavior"]):
        if (index := find_behavior_index(label, behaviors)) is not None:
            label_indices[label_index] = index
        elif is_removal(label) and get_cart_indices(behaviors):
            label_indices[label_index] = REMOVAL
    return _apply_label_indices(rows, label_indices)


def _map_behaviors(rows: LogRows, funnel: Funnel) -> tuple[list[str], np.ndarray]:
    """Return the names of the funnel's stages, and each row's index into them."""
    if "behavior" not in rows.codes:
        if funnel is not None:
            raise OptionError(
                f"the funnel {funnel!r} requires a behaviour column, but the log has none",
                "select the column with `behavior`, or omit `funnel`",
            )
        return ["buy"], np.zeros(len(rows.codes["user"]), np.uint8)
    labels, counts = rows.labels["behavior"], _count_behaviors(rows)
    try:
        stages = choose_funnel(counts, funnel)
    except OptionError as error:
        raise OptionError("\n".join([f"{error.description}.", *rows.notes]), error.remedy) from None
    behaviors = list(stages)
    # An inferred funnel lacks the cart on a day with no addition; a warm start needs its removals.
    keeps_removals = funnel is None or bool(get_cart_indices(behaviors))
    indices = {label: REMOVAL for label in counts if keeps_removals and is_removal(label)}
    indices |= {label: k for k, stage in enumerate(stages.values()) for label in stage}
    label_indices = np.array([indices.get(label, IGNORED) for label in labels], np.uint8)
    behavior = _apply_label_indices(rows, label_indices)
    if funnel is None and behaviors[-1] != "buy":
        rows.notes.append(f"The target is {behaviors[-1]!r}, the only behaviour")
    return behaviors, behavior


def _count_behaviors(rows: LogRows) -> dict[str, int]:
    """Return the row count of each behaviour label that has rows."""
    labels = rows.labels["behavior"]
    counts = np.bincount(rows.codes["behavior"], minlength=len(labels)).tolist()
    return {label: count for label, count in zip(labels, counts, strict=True) if count}


def _apply_label_indices(rows: LogRows, label_indices: np.ndarray) -> np.ndarray:
    """Return each row's entry of `label_indices`, and add a note of the `IGNORED` labels."""
    if ignored_labels := set(rows.labels["behavior"][label_indices == IGNORED]):
        counts = {k: count for k, count in _count_behaviors(rows).items() if k in ignored_labels}
        if counts:
            rows.notes.append(f"Ignored behaviours: {format_counts(counts)}")
    return label_indices[rows.codes.pop("behavior")]


def _filter_times(events: Events, rows: LogRows, time_window: dict[str, int]) -> Events:
    if events.time is None or not rows.has_calendar:
        for name in time_window:
            raise OptionError(
                "cannot filter events by time: the log has no column of dates",
                f"select the column with `time`, or omit `{name}`",
            )
        if events.time is not None:
            rows.notes.append(
                "Times: small numbers, which give an order with no calendar. "
                "If they are dates, set time_format (--time-format)"
            )
        return events
    keep_masks = {}
    if "since" in time_window:
        keep_masks["before the time window"] = events.time >= time_window["since"]
    if "until" in time_window:
        keep_masks["after the time window"] = events.time < time_window["until"]
    elif (end_time := find_end_of_log(events.time, events.user)) is not None:
        first_date = np.datetime_as_string(np.datetime64(end_time, "ms"), "D")
        keep_masks[f"with a wrong clock, dated {first_date} or later"] = events.time < end_time
    rows.notes.extend(f"Dropped {(~mask).sum():,} {reason}" for reason, mask in keep_masks.items())
    return (
        events.select_rows(np.logical_and.reduce([*keep_masks.values()])) if keep_masks else events
    )


def _filter_k_core(events: Events, min_user_events: int, min_item_events: int) -> Events:
    """Drop users and items below the minimum event counts, iterating to a fixed point."""
    while True:
        keep_mask = (np.bincount(events.user) >= min_user_events)[events.user]
        keep_mask &= (np.bincount(events.item) >= min_item_events)[events.item]
        if keep_mask.all():
            return events
        events = events.select_rows(keep_mask)
