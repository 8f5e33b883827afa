"""Detects the title lines and the header of a delimited file."""

import re
from collections.abc import Iterable, Sequence

from fastmb.data.logs.table import sample_columns
from fastmb.data.vocabulary import NULL_SPELLINGS, get_column_role, normalize_name

MAX_TITLE_LINES = 50


def detect_header(
    rows: list[list[str]], column_count: int, header: bool | None, column_names: Sequence[str]
) -> tuple[int, bool]:
    """Return the index of the first row after any title lines, and whether it is a header."""
    scores = [
        count_known_columns(row, column_names) * (len(row) + 2 >= column_count)
        for row in rows[:MAX_TITLE_LINES]
    ]
    if max(scores) >= 2 and header is not False:
        return scores.index(max(scores)), True
    for i, row in enumerate(rows[:MAX_TITLE_LINES]):
        is_header = _is_header_row(row, sample_columns(rows[i + 1 :], column_count))
        if sum(map(bool, row)) > 1 and (len(row) >= column_count or not (is_header or header)):
            return i, is_header if header is None else header
    return 0, bool(header)


def count_known_columns(row: Iterable[str], column_names: Sequence[str]) -> int:
    """Count the distinct column roles and requested `column_names` in `row`."""
    requested_names = set(map(normalize_name, column_names))
    known_columns = {
        normalize_name(cell) if normalize_name(cell) in requested_names else get_column_role(cell)
        for cell in row
    }
    return len(known_columns - {None})


def _is_header_row(row: Sequence[str], columns_below: list[list[str]]) -> bool:
    """Return whether enough cells of `row` differ from all the values below them, in being
    numbers or in having digits. A row with a number needs two such cells, or a known name.
    """
    predicates = [re.compile(r"^[\d.+-]+$").search, re.compile(r"\d").search]
    cells = [
        (cell.strip(), column) for cell, column in zip(row, columns_below, strict=False) if column
    ]
    unlike_cells = [
        cell
        for cell, column in cells
        if cell
        and cell.lower() not in NULL_SPELLINGS
        and any(
            all(bool(predicate(value)) != bool(predicate(cell)) for value in column)
            for predicate in predicates
        )
    ]
    names = [cell for cell in unlike_cells if not predicates[0](cell)]
    if list(row[row[:1] == [""] :]) == list(map(str, range(sum(map(bool, row))))):
        return bool(unlike_cells) or len(row) > 3  # the default column names of pandas
    if any(predicates[0](cell) for cell, _ in cells):
        return bool(names) and (len(unlike_cells) > 1 or any(map(get_column_role, names)))
    return bool(names)
