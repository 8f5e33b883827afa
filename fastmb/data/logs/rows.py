"""Merges the scanned tables of a source, and drops and counts the rows that are not events."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fastmb.data.logs.column_notes import format_column_roles, format_unused_times
from fastmb.data.logs.columns import ID_ROLES
from fastmb.data.logs.epochs import NO_TIME, convert_times
from fastmb.data.logs.labels import find_placeholders, merge_columns
from fastmb.data.logs.layouts import Layout
from fastmb.data.logs.scan import ScanResult
from fastmb.data.logs.table import translate_read_errors
from fastmb.data.vocabulary import get_column_role
from fastmb.errors import OptionError

MAX_REPORTED_ROWS = 5
_EXTRA_FIELDS, _NUL_BYTE, _NO_BEHAVIOR, _NO_TIME = _INVALID_REASONS = (
    "too many fields",
    "a NUL byte",
    "no behaviour",
    "no readable time",
)
_MIN_INVALID_ROWS = 20  # for one table among several to be refused


@dataclass
class LogRows:
    """The valid rows of a source.

    Attributes:
        codes: for each role, the (row_count,) indices into its `labels`.
        labels: for each role, the sorted distinct values, some of which may have no row.
        times: (row_count,) Unix ms times, or None.
        has_calendar: False if `times` gives only an order.
        drop_counts: the number of dropped rows for each reason.
        notes: lines for the data report.
    """

    codes: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]
    times: np.ndarray | None
    has_calendar: bool
    drop_counts: dict[str, int]
    notes: list[str]


def merge_rows(
    layouts: list[Layout],
    scans: list[ScanResult],
    missing_ids: Collection[str] | None,
    has_time_format: bool = False,
    is_time_inferred: bool = True,
) -> LogRows:
    """Merge `scans`, one for each of `layouts`, and clear the list to release its arrays early.

    Raises:
        ValueError: if most rows of the source or of a table are invalid. A row with no user or no
            item is not invalid.
    """
    offsets = np.cumsum([0, *(len(scan.has_extra_fields) for scan in scans)]).tolist()
    codes, labels = {}, {}
    for role in list(scans[0].columns):
        codes[role], labels[role] = merge_columns([scan.columns.pop(role) for scan in scans])
    masks = {_EXTRA_FIELDS: np.concatenate([scan.has_extra_fields for scan in scans])}
    numbers = [scan.time_numbers for scan in scans if scan.time_numbers is not None]
    scans.clear()
    times, has_calendar = None, True
    if numbers:
        numbers = [np.concatenate(numbers)] if len(numbers) > 1 else numbers
        times, has_calendar = convert_times(numbers.pop(), has_time_format)

    for role, role_labels in labels.items():
        if role_labels.dtype == object and "\0" in "".join(role_labels):
            nul_mask = np.isin(codes[role], [i for i, x in enumerate(role_labels) if "\0" in x])
            masks[_NUL_BYTE] = nul_mask | masks.get(_NUL_BYTE, False)
    for role in ID_ROLES:
        masks[f"no {role}"] = codes[role] < 0
        for i in find_placeholders(codes[role], labels[role], missing_ids):
            masks[f"the placeholder {role} {str(labels[role][i])!r}"] = codes[role] == i
    if "behavior" in codes:
        masks[_NO_BEHAVIOR] = codes["behavior"] < 0
    if times is not None:
        masks[_NO_TIME] = times == NO_TIME

    drop_mask = _find_non_rows(layouts, offsets, codes, labels, masks)
    row_count = len(drop_mask) - np.count_nonzero(drop_mask)
    drop_counts, drop_notes = {}, []
    for reason, mask in masks.items():
        mask &= ~drop_mask
        if count := int(np.count_nonzero(mask)):
            drop_mask |= mask
            drop_counts[reason] = count
            drop_notes.append(
                f"Dropped {count:,} with {reason}: {_format_locations(layouts, offsets, mask)}"
            )
    if any(reason in drop_counts for reason in _INVALID_REASONS):
        _check_invalid_rows(layouts, offsets, masks, ~drop_mask, drop_notes)
    if drop_mask.any():
        codes = {role: role_codes[~drop_mask] for role, role_codes in codes.items()}
        times = None if times is None else times[~drop_mask]
    notes = [*dict.fromkeys(format_column_roles(*layout) for layout in layouts)]
    notes += [f"Rows read: {row_count:,}", *(n for table, _ in layouts for n in table.notes)]
    if times is None and is_time_inferred:
        notes += dict.fromkeys(n for layout in layouts for n in format_unused_times(*layout))
    elif times is not None and is_time_inferred and _is_export_date(layouts[0], times):
        times = None
        notes.append("Times are not used: every row has the same one")
    return LogRows(codes, labels, times, has_calendar, drop_counts, notes + drop_notes)


def _is_export_date(layout: Layout, times: np.ndarray) -> bool:
    """Return whether `times` is constant, and from a directory or a column of no known name."""
    table, indices = layout
    is_named = table.names is not None and get_column_role(table.names[indices["time"]]) == "time"
    is_weak = not is_named or indices["time"] in table.directory_columns
    return is_weak and len(times) > 1 and times.min() == times.max()


def _find_non_rows(
    layouts: list[Layout],
    offsets: list[int],
    codes: dict[str, np.ndarray],
    labels: dict[str, np.ndarray],
    masks: dict[str, np.ndarray],
) -> np.ndarray:
    """Return the mask of the blank rows and repeated headers in delimited files and tables."""
    is_blank = masks["no user"] & masks["no item"]
    for reason in masks.keys() & {_NO_BEHAVIOR, _NO_TIME}:
        is_blank &= masks[reason]
    find_label = functools.cache(lambda role, name: np.flatnonzero(labels[role] == name))
    for (table, indices), start, stop in zip(layouts, offsets, offsets[1:], strict=False):
        if table.has_optional_columns:
            is_blank[start:stop] = False  # in JSON Lines, an all-NULL row is a malformed line
        elif table.names and all(labels[role].dtype == object for role in ID_ROLES):
            user, item = (find_label(role, table.names[indices[role]]) for role in ID_ROLES)
            if len(user) and len(item) and not table.names[indices["user"]].isdecimal():
                is_header = codes["user"][start:stop] == user[0]
                is_blank[start:stop] |= is_header & (codes["item"][start:stop] == item[0])
    return is_blank


def _format_locations(layouts: list[Layout], offsets: list[int], mask: np.ndarray) -> str:
    """Name the first table with a row in `mask`, and its first such rows."""
    index = int(np.searchsorted(offsets, mask.argmax(), "right")) - 1
    (table, indices), start, stop = layouts[index], offsets[index], offsets[index + 1]
    row_indices = np.flatnonzero(mask[start:stop])[:MAX_REPORTED_ROWS].tolist()
    if any(table.get_field(i).lists for i in indices.values()):
        return table.label + ", ..." * bool(mask[stop:].any())  # its rows are not its lines
    with translate_read_errors(table.label):
        line_numbers = ", ".join(map(str, table.get_line_numbers(row_indices)))
    ellipsis = ", ..." if np.count_nonzero(mask) > len(row_indices) else ""
    return f"{table.label}, {table.unit}{'s' * (len(row_indices) > 1)} {line_numbers}{ellipsis}"


def _check_invalid_rows(
    layouts: list[Layout],
    offsets: list[int],
    masks: dict[str, np.ndarray],
    keep_mask: np.ndarray,
    notes: list[str],
) -> None:
    invalid_mask = np.logical_or.reduce([masks[r] for r in _INVALID_REASONS if r in masks])
    is_source_invalid = np.count_nonzero(invalid_mask) > np.count_nonzero(keep_mask)
    for (table, indices), start, stop in zip(layouts, offsets, offsets[1:], strict=False):
        invalid_count, keep_count = invalid_mask[start:stop].sum(), keep_mask[start:stop].sum()
        if invalid_count <= keep_count or not (
            is_source_invalid or invalid_count >= _MIN_INVALID_ROWS
        ):
            continue
        problem = f"most of the {invalid_count + keep_count:,} events of {table.label} are invalid."
        description = "\n".join([problem, *notes])
        if _NO_TIME in masks and masks[_NO_TIME][start:stop].any():
            raise OptionError(
                f"{description}\nThe time column starts with {table.sample[indices['time']][:1]}.",
                "Set `time_format`, or ignore the column with `time=False`.",
            )
        if _NO_BEHAVIOR in masks and masks[_NO_BEHAVIOR][start:stop].any():
            raise OptionError(description, "Select another column with `behavior`.")
        raise ValueError(description)
