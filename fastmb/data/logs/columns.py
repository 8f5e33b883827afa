"""Assigns the roles user, item, behavior and time to the columns of a table."""

import itertools
import numbers
import re
from collections.abc import Mapping
from typing import Literal

from fastmb.data.logs import values
from fastmb.data.logs.column_notes import format_column, format_column_roles, format_column_samples
from fastmb.data.logs.table import Table
from fastmb.data.vocabulary import (
    COLUMN_ALIASES,
    get_column_alias,
    get_column_role,
    normalize_name,
)
from fastmb.errors import OptionError

Column = str | int | Literal[False] | None
ID_ROLES = ("user", "item")
MIN_FILL_RATIO = 0.9  # of a column's values to those of the column that it is compared with
# Dates that describe a user or an item, not the event.
_ATTRIBUTE_PATTERN = re.compile(
    r"birth|^dob|signup|regist|joined|since|release|launch|expir|first|traits"
    r"|^(user|customer|account|product|item)s?(created|updated)"
)


def choose_columns(
    table: Table, requested_columns: dict[str, Column], fill_counts: Mapping[int, int] | None = None
) -> dict[str, int]:
    """Return the column index of each role that `table` has.

    A role in `requested_columns` is inferred if its value is None, and omitted if it is False. The
    role "date" is added if the time column contains only the time of day. `fill_counts` has the
    number of ids in the columns for which the sample is not enough.
    """
    indices = {
        role: _find_column(table, role, column)
        for role, column in requested_columns.items()
        if column is not None and column is not False
    }
    for role, i in indices.items():
        if (other := next(other for other, j in indices.items() if j == i)) != role:
            raise OptionError(
                f"{table.label}: each role requires a distinct column; got {indices}",
                f"change `{other}` or `{role}`",
            )
    inferred_roles = [role for role, column in requested_columns.items() if column is None]
    for role in [role for role in ID_ROLES if role in inferred_roles]:
        indices |= _choose_id(table, role, indices, fill_counts or {})
    if missing := [role for role in ID_ROLES if role in inferred_roles and role not in indices]:
        problem = f"has no recognised column name for the {' or the '.join(missing)}"
        roles = [role for role in requested_columns if role not in indices or table.names is None]
        raise OptionError(
            f"{table.label} {problem if table.names else 'has no header'}. "
            + format_column_samples(table),
            f"Select columns by name or index with {', '.join(f'`{role}`' for role in roles)} "
            "(user and item are required).",
        )
    if "behavior" in inferred_roles:
        indices |= _choose_behavior(table, indices)
    if "time" in inferred_roles:
        indices |= _choose_time(table, indices)
    if "time" in indices:
        indices |= _join_date_and_clock(table, indices, "time" in inferred_roles)
    _check_lists(table, indices)
    return indices


def find_named_columns(table: Table, role: str, indices: dict[str, int]) -> list[int]:
    """Return the columns outside `indices` that have a name of `role`, the preferred one first."""
    names, aliases = table.names or [], COLUMN_ALIASES[role].split()
    return sorted(
        (
            i
            for i, n in enumerate(names)
            if get_column_role(n) == role and i not in indices.values()
        ),
        key=lambda i: (
            not table.sample[i] and role not in ID_ROLES,
            i in table.directory_columns,
            names[i].count("."),
            aliases.index(get_column_alias(names[i]) or ""),
        ),
    )


def _choose_id(
    table: Table, role: str, indices: dict[str, int], fill_counts: Mapping[int, int]
) -> dict[str, int]:
    named = find_named_columns(table, role, indices)
    named = [i for i in named if i not in table.directory_columns] or named
    if len(named) < 2:
        return _take_first(table, role, named)
    counts = {i: fill_counts.get(i, values.count_filled(table.sample[i])) for i in named}
    filled = [i for i in named if counts[i]]
    for i, j in itertools.permutations(filled, 2):
        # A fuller column with far fewer distinct values, such as client_id = "web", has no ids.
        is_coarser = named.index(i) > named.index(j) and (
            len(table.sample[i]) >= len(table.sample[j])
            and 2 * len(set(table.sample[i])) < len(set(table.sample[j]))
        )
        if is_coarser or _is_in_related_list(table, i, j):
            counts[i] = 0
    min_count = MIN_FILL_RATIO * max(counts.values())
    return _take_first(table, role, [i for i in named if counts[i] >= min_count])


def _is_in_related_list(table: Table, index: int, id_index: int) -> bool:
    """Return whether column `index` is in a list beside column `id_index` that holds no events.

    `recommendations[].item_id` beside `item_id` is one.
    """
    names = table.names or []
    list_name, id_parent = names[index].rpartition("[]")[0], names[id_index].rpartition(".")[0]
    return (
        names[index].count("[]") > names[id_index].count("[]")
        and list_name.startswith(id_parent)
        and not any(
            name.startswith(f"{list_name}[]") and get_column_role(name) in ("behavior", "time")
            for name in names
        )
    )


def _choose_behavior(table: Table, indices: dict[str, int]) -> dict[str, int]:
    named = find_named_columns(table, "behavior", indices)
    ranks = {}
    for i in dict.fromkeys((*named, *_list_free_columns(table, indices))):
        evidence = values.assess_behaviors(table.names[i] if table.names else "", table.sample[i])
        if i in named and evidence.is_mostly_known and evidence.has_later_stage:
            return _take_first(table, "behavior", named[named.index(i) :])
        # A constant such as Segment's type "track" is weaker than suggestive values.
        is_named = i in named and (len(set(table.sample[i])) > 1 or evidence.is_mostly_known)
        ranks[i] = (*evidence[:2], is_named, evidence.is_suggestive and not is_named, i in named)
    best = [i for i, rank in ranks.items() if any(rank) and rank == max(ranks.values())]
    return _take_first(table, "behavior", best, must_be_unique=not set(best) <= set(named))


def _choose_time(table: Table, indices: dict[str, int]) -> dict[str, int]:
    named = [i for i in find_named_columns(table, "time", indices) if _is_event_column(table, i)]
    if matches := [i for i in named if i not in table.directory_columns and table.sample[i]]:
        return _take_first(table, "time", matches)
    dates = _find_date_columns(table, indices)
    if matches := [i for i in dates if i not in table.directory_columns]:
        # A constant is the time of the export, unless it is the first day of a sorted log.
        varying = [
            i
            for i in matches
            if len(set(table.sample[i])) > 1
            or not (table.is_sample_complete or values.has_time_of_day(table.sample[i]))
        ]
        return _take_first(table, "time", varying or matches, must_be_unique=True)
    return _take_first(table, "time", [*named, *dates])


def _join_date_and_clock(
    table: Table, indices: dict[str, int], is_inferred: bool
) -> dict[str, int]:
    """Return the roles "date" and "time", if the time column has only one of the two."""
    time_sample, keys = table.sample[indices["time"]], list(map(normalize_name, table.names or []))
    if values.is_clock_column(time_sample):
        dates = _find_date_columns(table, indices)
        named = [i for i in dates if keys and keys[i] in ("date", "eventdate", "day")]
        if not dates:
            return {}
        date_index = _take_first(table, "time", named or dates, must_be_unique=not named)["time"]
        if values.has_time_of_day(table.sample[date_index]):
            return {"time": date_index} if is_inferred else {}
        return {"date": date_index}
    clock_keys = ["hour", "hr", "eventhour", "hourofday", "timeofday"]
    clock_keys += [keys[indices["time"]].replace("date", "time")] if keys else []
    clocks = [
        i
        for i, key in enumerate(keys)
        if key in clock_keys
        and i not in indices.values()
        and values.is_clock_column(table.sample[i])
    ]
    if clocks and is_inferred and not values.has_time_of_day(time_sample):
        return {"date": indices["time"], "time": clocks[0]}
    return {}


def _find_date_columns(table: Table, indices: dict[str, int]) -> list[int]:
    """Return the free columns that have a date for nearly every event."""
    min_count = MIN_FILL_RATIO * min(len(table.sample[indices[role]]) for role in ID_ROLES)
    return [
        i
        for i in _list_free_columns(table, indices)
        if _is_event_column(table, i)
        and (len(table.sample[i]) >= min_count or i in table.directory_columns)
        and values.is_date_column(table.names[i] if table.names else "", table.sample[i])
        and not _is_item_attribute(table.sample[i], table.sample[indices["item"]])
    ]


def _is_item_attribute(sample: list[str], items: list[str]) -> bool:
    """Return whether `sample` varies, but is constant for each of the repeated `items`."""
    if len(sample) != len(items) or len(set(sample)) < 2:
        return False
    return len(set(zip(items, sample, strict=True))) == len(set(items)) <= len(items) / 2


def _is_event_column(table: Table, index: int) -> bool:
    return not (table.names and _ATTRIBUTE_PATTERN.search(normalize_name(table.names[index])))


def _list_free_columns(table: Table, indices: dict[str, int]) -> list[int]:
    """Return the columns that have no role and are in no list but those of the ids."""
    lists = {entry for i in indices.values() for entry in table.get_field(i).lists}
    return [
        i
        for i in range(len(table.types))
        if i not in indices.values() and lists.issuperset(table.get_field(i).lists)
    ]


def _take_first(
    table: Table, role: str, candidates: list[int], must_be_unique: bool = False
) -> dict[str, int]:
    """Assign the first of `candidates` to `role`, unless the second is as likely."""
    names = [format_column(table, i) for i in candidates[:2]]
    if len(names) > 1 and (must_be_unique or normalize_name(names[0]) == normalize_name(names[1])):
        alternative = "" if role in ID_ROLES else f", or use neither with `{role}=False`"
        raise OptionError(
            f"{table.label} has two columns for the {role}, {' and '.join(names)}. "
            + format_column_samples(table),
            f"Set `{role}` to the name or index of one of them{alternative}.",
        )
    return {role: candidates[0]} if candidates else {}


def _check_lists(table: Table, indices: dict[str, int]) -> None:
    """Reject columns from unrelated lists. Lists of scalars are paired by position."""
    fields = [field for i in indices.values() if (field := table.get_field(i)).lists]
    deepest = max((field.lists for field in fields), key=len, default=())
    if any(field.lists != deepest[: len(field.lists)] for field in fields) and any(
        field.sql != field.lists[-1][0] for field in fields
    ):
        raise OptionError(
            f"{table.label} has its roles in unrelated lists.\n"
            + format_column_roles(table, indices),
            "Select columns of one list with `user`, `item`, `behavior` and `time`.",
        )


def find_requested_columns(table: Table, column: str) -> list[int]:
    """Return the columns named `column`: exactly, else loosely, else by a path's last part."""
    names, key = table.names or [], normalize_name(column)
    return (
        [i for i, name in enumerate(names) if name == column]
        or [i for i, name in enumerate(names) if normalize_name(name) == key]
        or [i for i, name in enumerate(names) if normalize_name(name.rpartition(".")[2]) == key]
    )


def _find_column(table: Table, role: str, column: str | int) -> int:
    if isinstance(column, str) and len(matches := find_requested_columns(table, column)) == 1:
        return matches[0]
    is_index = isinstance(column, numbers.Integral) or str(column).isdecimal()
    if is_index and 0 <= int(column) < len(table.types):
        return int(column)
    raise OptionError(
        f"{table.label} has no unique column for {role}={column!r}. "
        + format_column_samples(table),
        f"Set `{role}` to the name or index of one of them.",
    )
