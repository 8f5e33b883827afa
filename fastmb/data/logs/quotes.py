"""Detects unbalanced quotes that merge several rows into one field.

With strict_mode=false, DuckDB silently accepts such a field, or drops it and all later rows. A file
with more lines than parsed rows is therefore parsed again in strict mode.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any


def count_malformed_records(lines: Iterable[str], dialect: dict[str, Any]) -> int:
    """Return the number of records in `lines` that are malformed under `dialect`."""
    return sum(fields is None for _, _, fields in _iter_records(lines, dialect))


def find_quote_error(
    lines: Iterable[str],
    skip: int,
    dialect: dict[str, Any],
    sample: list[list[str]],
    row_count: int,
) -> str | None:
    """Describe the quote error in the lines after the first `skip`, or return None.

    `row_count` is the number of rows that DuckDB parsed, and `sample` has each column's first
    values.
    """
    cell_pattern = f"[^{dialect['delimiter']}\\n]*"
    digit_columns = [
        bool(column) and all(re.search(r"\d", value) for value in column) for column in sample
    ]
    cell_patterns = (
        f"(?={cell_pattern}\\d){cell_pattern}" if has_digits else cell_pattern
        for has_digits in digit_columns
    )
    contains_record = re.compile(
        "\n" + f"[{dialect['delimiter']}]".join(cell_patterns) + "(\n|$)"
    ).search
    record_count = 0
    for first_line, last_line, fields in _iter_records(
        itertools.islice(lines, skip, None), dialect
    ):
        record_count += fields != []
        if last_line > first_line and (fields is None or any(map(contains_record, fields))):
            return (
                f"line {skip + first_line} opens a quote that is never closed, so the field "
                "includes the rows after it"
            )
    if row_count < record_count:
        return f"unbalanced quotes: only {row_count:,} of {record_count:,} rows were parsed"
    return None


def _iter_records(
    lines: Iterable[str], dialect: dict[str, Any]
) -> Iterator[tuple[int, int, list[str] | None]]:
    """Yield each record's first and last line numbers and its fields (None if malformed)."""
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        first_line = reader.line_num + 1
        try:
            fields = next(reader)
        except StopIteration:
            return
        except csv.Error:
            fields = None
        yield first_line, reader.line_num, fields
