"""Entry point of the log reader: open, scan and validate each source, then merge them."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from fastmb.data import database
from fastmb.data.ids import format_id, strip_point_zero, to_id_array
from fastmb.data.interactions import Interactions
from fastmb.data.logs import sources
from fastmb.data.logs.assembly import build_interactions
from fastmb.data.logs.columns import Column
from fastmb.data.logs.funnel import Funnel
from fastmb.data.logs.layouts import choose_layouts
from fastmb.data.logs.rows import LogRows, merge_rows
from fastmb.data.logs.scan import scan_table
from fastmb.data.logs.table import translate_read_errors
from fastmb.data.logs.times import build_time_sql, parse_zone_offsets
from fastmb.errors import OptionError
from fastmb.ops.checks import check_integer


def read_events(
    source: Any,
    *,
    user: Column = None,
    item: Column = None,
    behavior: Column = None,
    time: Column = None,
    funnel: Funnel = None,
    model_behaviors: Sequence[str] | None = None,
    time_format: str | None = None,
    zone_offsets: Mapping[str, str] | str | None = None,
    missing_ids: Iterable[str | int] | str | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
    min_user_events: int = 1,
    min_item_events: int = 1,
) -> Interactions:
    """Read an event log, one row per event. The result's `notes` report the dropped rows.

    Args:
        source: a CSV, TSV, JSON Lines (each also .gz or .zst), Parquet or RecBole `.inter` file;
            a directory or glob of them; a pandas, Polars or Arrow table; or a list of any of these.
        user, item, behavior, time: a column name or zero-based index. None infers the column from
            names and values. False ignores the behaviours or the times.
        funnel: the behaviours to use, with the target last, such as ["view", "cart", "buy"]. An
            entry that is a list merges its behaviours.
        model_behaviors: in place of `funnel`, a trained model's behaviours, for a log that follows
            its training. The log may lack some of them.
        time_format: a `strptime` format, for times that are not recognised or are ambiguous.
        zone_offsets: the offsets of ambiguous time zone abbreviations, as {"BST": "+01:00"}.
        missing_ids: the ids that denote no user or no item. None infers them: the spellings of
            null that have far more rows than any other id. An empty list keeps every id.
        encoding: the encoding of text files.
        header: whether a delimited file has a header row. None infers it.
        since: drop events before this ISO date or time, which is UTC if it has no offset.
        until: drop events from this ISO date or time on. None drops those of a few users whose
            clocks are far ahead of the rest of the log.
        min_user_events, min_item_events: drop users and items that have fewer events.

    Raises:
        ValueError: if a source or an argument is invalid. An error that suggests setting a
            parameter is an `OptionError`.
    """
    if funnel is not None and model_behaviors is not None:
        raise ValueError("funnel and model_behaviors cannot both be set")
    min_event_counts = (
        check_integer("min_user_events", min_user_events, 0),
        check_integer("min_item_events", min_item_events, 0),
    )
    limits = {"since": since, "until": until}
    time_window = {
        name: _to_unix_ms(name, limit) for name, limit in limits.items() if limit is not None
    }
    parts, notes = sources.resolve_sources(source)
    rows = read_rows(
        parts,
        user=user,
        item=item,
        behavior=behavior,
        time=time,
        time_format=time_format,
        zone_offsets=zone_offsets,
        missing_ids=missing_ids,
        encoding=encoding,
        header=header,
    )
    if rows is None:
        raise ValueError("the log is empty: it has no rows")
    data = build_interactions(rows, funnel, model_behaviors, time_window, *min_event_counts)
    return data.with_notes([*notes, *data.notes])


def read_rows(
    parts: list[Any],
    *,
    user: Column = None,
    item: Column = None,
    behavior: Column = None,
    time: Column = None,
    time_format: str | None = None,
    zone_offsets: Mapping[str, str] | str | None = None,
    missing_ids: Iterable[str | int] | str | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
) -> LogRows | None:
    """Return the valid rows of the paths and tables `parts`, or None if all are empty.

    `read_events` documents the options.
    """
    requested_columns = {"user": user, "item": item, "behavior": behavior, "time": time}
    missing_texts = None if missing_ids is None else _parse_missing_ids(missing_ids)
    zone_minutes = parse_zone_offsets(zone_offsets)
    names = [n for n in requested_columns.values() if isinstance(n, str) and not n.isdecimal()]
    with tempfile.TemporaryDirectory(prefix="fastmb-") as temp_directory:
        with database.connect() as db:
            tables = sources.open_tables(db, parts, Path(temp_directory), encoding, header, names)
            if not tables:
                return None
            layouts = choose_layouts(db, tables, requested_columns)
            time_sql: list[str] | list[None] = [None] * len(layouts)
            if "time" in layouts[0][1]:
                time_sql = build_time_sql(db, layouts, time_format, zone_minutes)
            scans = []
            for (table, indices), sql in zip(layouts, time_sql, strict=True):
                with translate_read_errors(table.label):
                    scans.append(scan_table(db, table, indices, sql))
        rows = merge_rows(layouts, scans, missing_texts, time_format is not None, time is None)
    if empty_count := len(parts) - len(tables):
        rows.notes.append(f"Skipped sources with no rows: {empty_count:,}")
    return rows


def _parse_missing_ids(missing_ids: Iterable[str | int] | str) -> set[str]:
    entries = missing_ids.split(",") if isinstance(missing_ids, str) else missing_ids
    texts = {format_id(entry).strip() for entry in to_id_array(entries).tolist()}
    return texts | set(map(strip_point_zero, texts))


def _to_unix_ms(name: str, value: str | date) -> int:
    try:
        parsed = value if isinstance(value, date) else datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise OptionError(
            f"{value!r} is not an ISO date or time", f"set `{name}` in the form 2026-01-31"
        ) from None
    return round(pd.Timestamp(parsed).timestamp() * 1000)
