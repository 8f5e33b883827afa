"""Scans a small pandas table of plain types without DuckDB, whose start takes milliseconds."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from fastmb.data.ids import format_id
from fastmb.data.logs.epochs import MIN_UNIX_NS, NS_PER_MS
from fastmb.data.logs.frames import FRAME_LABEL, get_named_columns
from fastmb.data.logs.labels import EncodedColumn, build_labels
from fastmb.data.logs.layouts import choose_layouts
from fastmb.data.logs.rows import LogRows, merge_rows
from fastmb.data.logs.scan import ENCODED_ROLES, ScanResult
from fastmb.data.logs.table import SAMPLE_ROWS, Table, clean_cells
from fastmb.data.vocabulary import COLUMN_ALIASES

MAX_ROWS = 50_000
_ISO_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d{1,6})?(Z| UTC|[+-]\d\d:\d\d)?)?", re.ASCII
)
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


class RequiresDatabaseError(Exception):
    """The table needs the general reader."""


class _FrameTable(Table):
    def run_query(self, db: Any, sql: str, fetch_result: Callable[[Any], Any]) -> Any:
        raise RequiresDatabaseError


def read_small_frame(frame: Any) -> LogRows | None:
    """Return what `reader.read_rows` returns for `frame`, with no id taken for a placeholder.

    Raises:
        RequiresDatabaseError: if `frame` is not a small pandas table, or the values of a column
            with a role are other than integers, strings, datetimes and ISO dates.
    """
    if not isinstance(frame, pd.DataFrame) or len(frame) > MAX_ROWS:
        raise RequiresDatabaseError
    columns = get_named_columns(frame)
    values = [_get_values(column) for _, column in columns]
    sample = [_sample_values(column_values[:SAMPLE_ROWS]) for column_values in values]
    table = _FrameTable(FRAME_LABEL, [name for name, _ in columns], [""] * len(columns), sample, "")
    table.is_sample_complete = len(frame) < SAMPLE_ROWS
    if table.is_sample_complete and not any(sample):
        return None
    layouts = choose_layouts(None, [table], dict.fromkeys(COLUMN_ALIASES))
    indices = layouts[0][1]
    if "date" in indices:
        raise RequiresDatabaseError
    encoded = {
        role: _encode_values(role, values[i])
        for role, i in indices.items()
        if role in ENCODED_ROLES
    }
    numbers = _to_time_numbers(values[indices["time"]]) if "time" in indices else None
    return merge_rows(layouts, [ScanResult(encoded, numbers, np.zeros(len(frame), bool))], ())


def _get_values(column: pd.Series) -> Any:
    """Return a UTC datetime64 array, or a list of scalars with None for a missing value."""
    if column.dtype.kind == "M" and not isinstance(column.dtype, pd.ArrowDtype):
        return column.to_numpy("datetime64[us]")
    values = column.tolist()
    types = set(map(type, values))
    if types <= {int, str}:
        return values
    if not types <= {int, str, float, bool, type(None), type(pd.NA)} or column.dtype == np.float32:
        raise RequiresDatabaseError
    return [None if value is pd.NA or value != value else value for value in values]


def _sample_values(values: Any) -> list[str]:
    if isinstance(values, np.ndarray):
        return np.datetime_as_string(values[~np.isnat(values)], "s").tolist()
    return clean_cells(None if value is None else str(value) for value in values)


def _encode_values(role: str, values: Any) -> EncodedColumn:
    types = set(map(type, values)) - {type(None)}
    if not types <= {int, float, str}:
        raise RequiresDatabaseError
    label_codes: dict[Any, int] = {}
    codes = np.array([label_codes.setdefault(value, len(label_codes)) for value in values])
    if types == {int} and None not in label_codes and max(map(abs, label_codes)) < 2**63:
        integers = np.array(list(label_codes), np.int64)
        return EncodedColumn(codes, *build_labels(FRAME_LABEL, role, integers, [], True))
    texts = ["" if value is None else format_id(value) for value in label_codes]
    labels = build_labels(FRAME_LABEL, role, np.empty(0, np.int64), texts, str not in types)
    return EncodedColumn(codes, *labels)


def _to_time_numbers(values: Any) -> np.ndarray:
    """Return the numbers that the SQL of `times.build_time_sql` gives for `values`."""
    if isinstance(values, np.ndarray):
        unix_us = values.view(np.int64)  # NaT is the minimum
    elif all(type(value) in (int, float, type(None)) for value in values):
        return np.array(values, np.float64)
    elif all(type(value) is str and value.isascii() and value.isdecimal() for value in values):
        return np.array(list(map(float, values)))
    else:
        unix_us = np.array([0 if value is None else _parse_iso_us(value) for value in values])
    numbers = (unix_us + 500) // 1000 * float(NS_PER_MS)  # DuckDB rounds to milliseconds
    return np.where(numbers > MIN_UNIX_NS, numbers, np.nan)


def _parse_iso_us(value: Any) -> int:
    if type(value) is not str or not _ISO_PATTERN.fullmatch(value):
        raise RequiresDatabaseError
    try:
        parsed = datetime.fromisoformat(value.removesuffix(" UTC"))
    except ValueError:
        raise RequiresDatabaseError from None
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // _MICROSECOND
