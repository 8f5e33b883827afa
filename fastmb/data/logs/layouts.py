"""Chooses the columns of all tables of a source from the evidence of the whole source."""

import collections
import copy
from typing import Any

from fastmb.data.logs import columns
from fastmb.data.logs.column_notes import format_column_roles
from fastmb.data.logs.columns import ID_ROLES, Column
from fastmb.data.logs.table import MISSING_CELLS, Table, clean_cells
from fastmb.data.logs.values import count_filled
from fastmb.data.vocabulary import NULL_SPELLINGS, normalize_name
from fastmb.errors import OptionError

Layout = tuple[Table, dict[str, int]]  # a table, and the column index of each of its roles


def choose_layouts(db: Any, tables: list[Table], requested: dict[str, Column]) -> list[Layout]:
    """Return each of `tables` with its roles. Tables with the same column names get the same."""
    _add_absent_keys(tables, requested)
    fill_counts = _count_ids(db, tables, [role for role in ID_ROLES if requested[role] is None])
    layouts = _choose_from_samples(tables, requested, fill_counts)
    unresolved_tables = [
        table
        for table, indices in layouts
        for role in ("behavior", "time")
        if requested[role] is not False
        and not (role in indices and table.sample[indices[role]])
        and not table.is_sample_complete
        and not all(table.sample)
    ]
    if unresolved_tables:
        for table in unresolved_tables:
            _sample_empty_columns(db, table)
        layouts = _choose_from_samples(tables, requested, fill_counts)
    if len({frozenset(indices.keys() - {"date"}) for _, indices in layouts}) > 1:
        labels = {format_column_roles(*layout): layout[0].label for layout in layouts}
        raise OptionError(
            "only some of the files have behaviours or times:\n"
            + "\n".join(f"  {label}: {roles}" for roles, label in labels.items()),
            "Read them separately, or ignore those columns with `behavior=False` or `time=False`.",
        )
    return layouts


def _get_column_keys(table: Table) -> list[str]:
    return list(map(normalize_name, table.names or map(str, range(len(table.types)))))


def _choose_from_samples(
    tables: list[Table], requested: dict[str, Column], fill_counts: dict[str, int]
) -> list[Layout]:
    samples: dict[str, list[str]] = collections.defaultdict(list)
    for table in tables:
        for key, sample in zip(_get_column_keys(table), table.sample, strict=True):
            samples[key] += sample
    layouts, choices = [], {}
    for table in tables:
        keys = _get_column_keys(table)
        if (schema := (*(table.names or keys), *table.directory_columns)) not in choices:
            pooled = copy.copy(table)
            if len(set(keys)) == len(keys):
                pooled.sample = [samples[key] for key in keys]
            counts = {i: fill_counts[key] for i, key in enumerate(keys) if key in fill_counts}
            choices[schema] = columns.choose_columns(pooled, requested, counts)
        layouts.append((table, choices[schema]))
    return layouts


def _add_absent_keys(tables: list[Table], requested: dict[str, Column]) -> None:
    """Give a JSON file with no user or no item key, such as a day of guests, the others' keys."""
    names = {normalize_name(name): name for table in tables for name in table.names or []}
    for table in tables:
        if table.has_optional_columns and not all(
            columns.find_named_columns(table, role, {})
            if (column := requested[role]) is None
            else str(column).isdecimal() or columns.find_requested_columns(table, str(column))
            for role in ID_ROLES
        ):
            for key in sorted(names.keys() - set(_get_column_keys(table))):
                table.add_constant_column(names[key], None, "VARCHAR")


def _count_ids(db: Any, tables: list[Table], roles: list[str]) -> dict[str, int]:
    """Count the ids in every row of the columns that compete for one of `roles`, by name."""
    counts: dict[str, int] = collections.defaultdict(int)
    candidates = [[columns.find_named_columns(t, role, {}) for t in tables] for role in roles]
    contested = [by_table for by_table in candidates if max(map(len, by_table)) > 1]
    for table, *role_indices in zip(tables, *contested, strict=True):
        keys = _get_column_keys(table)
        for indices in table.group_by_list(i for group in role_indices for i in group):
            if table.is_sample_complete:
                row = [count_filled(table.sample[i]) for i in indices]
            else:
                row = _aggregate_columns(db, table, indices, "count")
            for i, count in zip(indices, row, strict=True):
                counts[keys[i]] += count
    return counts


def _sample_empty_columns(db: Any, table: Table) -> None:
    for indices in table.group_by_list(i for i, values in enumerate(table.sample) if not values):
        row = _aggregate_columns(db, table, indices, "approx_top_k", ", 20")
        for i, values in zip(indices, row, strict=True):
            table.sample[i] = clean_cells(values or [])


def _aggregate_columns(
    db: Any, table: Table, indices: list[int], function: str, arguments: str = ""
) -> Any:
    """Apply the SQL aggregate `function` to the non-null text of each column at `indices`."""
    nulls = ", ".join(f"'{text.lower()}'" for text in sorted({*NULL_SPELLINGS, *MISSING_CELLS}))
    aggregates = ", ".join(
        f"{function}(if(lower(trim(c{i}::VARCHAR)) IN ({nulls}), NULL, c{i}::VARCHAR){arguments})"
        for i in indices
    )
    return table.run_query(db, f"SELECT {aggregates} FROM events", lambda cursor: cursor.fetchone())
