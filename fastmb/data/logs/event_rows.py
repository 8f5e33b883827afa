"""Reads events that a trained model has not seen, in terms of the model's behaviours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastmb.data.interactions import Interactions
from fastmb.data.logs import reader, sources
from fastmb.data.logs.assembly import IGNORED, map_model_behaviors
from fastmb.data.logs.columns import ID_ROLES
from fastmb.data.logs.rows import LogRows
from fastmb.data.logs.small_frames import RequiresDatabaseError, read_small_frame
from fastmb.data.removals import REMOVAL
from fastmb.data.vocabulary import get_cart_indices
from fastmb.errors import OptionError


class EventRows(NamedTuple):
    """Aligned (num_events,) arrays, in the source's row order, and the rows left out.

    Attributes:
        user_ids, item_ids: external ids, int64 or str objects, as `IdIndex.get_indices` takes.
        behavior: uint8 indices into the model's behaviours. A removal has the cart's index.
        time: int64 Unix milliseconds, or None. If the source's times give only an order, it is
            None and the rows are in that order.
        is_removal: True for a removal from the cart.
        drop_counts: the number of rows left out for each reason, such as "no item" or
            "another behaviour".
    """

    user_ids: np.ndarray
    item_ids: np.ndarray
    behavior: np.ndarray
    time: np.ndarray | None
    is_removal: np.ndarray
    drop_counts: dict[str, int]


def read_event_rows(source: Any, behaviors: Sequence[str]) -> EventRows:
    """Read `source` for a model's `behaviors`. It is anything that `read_events` takes or returns,
    or the result of `read_event_files`, which is returned as it is.

    The source may be empty, and needs no purchase. A small pandas table of plain types is read
    without DuckDB. Calls from several threads are safe.

    Raises:
        ValueError: if the source is invalid, or has no behaviour column and `behaviors` has
            several entries.
    """
    if isinstance(source, EventRows):
        return source
    try:
        rows = _read_source(_to_frame(source) if isinstance(source, Interactions) else source)
    except OptionError as error:  # its remedy names options that this function lacks
        raise ValueError(
            f"{error.description}\nEvents need the columns user_id, item_id, event_type and, "
            "optionally, event_time in ISO 8601; a file must be UTF-8."
        ) from None
    return _build_event_rows(rows, behaviors)


def read_event_files(paths: list[Any], behaviors: Sequence[str], **options: Any) -> EventRows:
    """Like `read_event_rows`, for resolved `paths` and the `options` of `reader.read_rows`."""
    return _build_event_rows(_read_parts(paths, **options), behaviors)


def _build_event_rows(rows: LogRows | None, behaviors: Sequence[str]) -> EventRows:
    if rows is None:
        ids = np.empty(0, np.int64)
        return EventRows(ids, ids, np.empty(0, np.uint8), None, np.empty(0, bool), {})
    behavior = map_model_behaviors(rows, behaviors)
    row_indices = np.flatnonzero(behavior != IGNORED)
    if ignored_count := len(behavior) - len(row_indices):
        rows.drop_counts["another behaviour"] = ignored_count
    time = None if rows.times is None else rows.times[row_indices]
    if time is not None and not rows.has_calendar:
        row_indices, time = row_indices[time.argsort(kind="stable")], None
    user_ids, item_ids = (rows.labels[role][rows.codes[role][row_indices]] for role in ID_ROLES)
    behavior = behavior[row_indices]
    is_removal = behavior == REMOVAL
    behavior[is_removal] = (get_cart_indices(behaviors) or [0])[0]
    return EventRows(user_ids, item_ids, behavior, time, is_removal, rows.drop_counts)


def _to_frame(data: Interactions) -> pd.DataFrame:
    """Return the events of `data` and then its removals, with external ids."""
    user, item, behavior, time = data.get_events()
    parts = [(data.user_ids[user], data.item_ids[item], np.array(data.behaviors)[behavior], time)]
    if (removals := data.removals) is not None:
        ids = data.user_ids[removals.user], data.item_ids[removals.item]
        parts.append((*ids, "remove_from_cart", removals.time))
    if (removals := data.unmatched_removals) is not None:
        parts.append((removals.user, removals.item, "remove_from_cart", removals.time))
    names = "user", "item", "event", "time"
    frame = pd.concat(pd.DataFrame(dict(zip(names, part, strict=True))) for part in parts)
    if time is None or not data.has_calendar:
        return frame.sort_values("time", kind="stable").drop(columns="time")
    return frame.assign(time=frame.time.to_numpy().astype("datetime64[ms]"))


def _read_source(source: Any) -> LogRows | None:
    try:
        return read_small_frame(source)
    except RequiresDatabaseError:
        return _read_parts(sources.resolve_sources(source)[0])


def _read_parts(parts: list[Any], missing_ids: Any = (), **options: Any) -> LogRows | None:
    # By default no id is taken for a placeholder: the model knows which of them are real.
    return reader.read_rows(parts, missing_ids=missing_ids, **options)
