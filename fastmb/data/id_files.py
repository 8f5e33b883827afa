"""Reads a file of ids: one per line, or in named columns."""

import csv
import io

from fastmb.data.vocabulary import get_column_role
from fastmb.errors import OptionError
from fastmb.storage.csv_escaping import unescape_id

FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".parquet", ".json", ".jsonl", ".xlsx")


def read_id_file(path: str, roles: tuple[str, ...]) -> tuple[dict[str, list[str]], bool]:
    """Return the ids of each of `roles` that the file has, and whether it has a header."""
    rows = _read_rows(path)
    header_roles = set(map(get_column_role, rows[0] if rows else []))
    if has_header := roles[0] in header_roles:
        names, rows = rows[0], rows[1:]
        columns = {
            role: _choose_column(path, names, rows, role) for role in roles if role in header_roles
        }
        if long_row := next((row for row in rows if any(row[len(names) :])), None):
            raise ValueError(f"{path} has a row with more fields than its header: {long_row!r:.80}")
    elif header_roles & {"user", "item"} or any(any(row[1:]) for row in rows):
        raise ValueError(f"{path} must have one id per line, or a column named {roles[0]}_id")
    else:
        columns = {roles[0]: 0}
    ids: dict[str, list[str]] = {role: [] for role in columns}
    for row in rows:
        cells = {role: row[i] for role, i in columns.items() if i < len(row) and row[i]}
        if 0 < len(cells) < len(columns):
            raise ValueError(f"{path} has a row with no user or no item: {row!r:.80}")
        for role, cell in cells.items():
            ids[role].append(unescape_id(cell))
    if rows and not ids[roles[0]]:
        raise ValueError(f"{path} has {len(rows):,} rows, but its {roles[0]} column is empty")
    return ids, has_header


def _read_rows(path: str) -> list[list[str]]:
    """Return the non-empty rows of a delimited file, with their cells stripped."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            text = file.read()
        delimiter = max(",\t;", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except (UnicodeError, csv.Error):
        raise ValueError(f"{path} is not UTF-8 text with one id per line") from None
    return list(filter(any, rows))


def _choose_column(path: str, names: list[str], rows: list[list[str]], role: str) -> int:
    """Return the index of the column that the log reader would choose for `role`."""
    from fastmb.data.logs.columns import Column, choose_columns
    from fastmb.data.logs.table import SAMPLE_ROWS, Table, sample_columns

    # A log requires both roles, so the other one is assigned to an extra, empty column.
    column_count, other_role = len(names) + 1, "item" if role == "user" else "user"
    sample = sample_columns(rows[:SAMPLE_ROWS], column_count)
    table = Table(path, [*names, ""], ["VARCHAR"] * column_count, sample, relation="")
    requested_columns: dict[str, Column] = {role: None, other_role: len(names)}
    try:
        return choose_columns(table, requested_columns)[role]
    except OptionError:
        raise ValueError(
            f"{path} must have exactly one column for the {role}; got {names!r:.200}"
        ) from None
