"""A uniform SQL interface to one file or in-memory table of events."""

import contextlib
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastmb.errors import OptionError

SAMPLE_ROWS = 2000
MISSING_CELLS = ("", "\\N")


class Field(NamedTuple):
    """A column's SQL, and the alias and SQL of each list that it is in, outermost first."""

    sql: str
    lists: tuple[tuple[str, str], ...] = ()


@dataclass
class Table:
    """A DuckDB relation, whose own columns are r0, r1, ..., and its scalar columns c0, c1, ...

    The SQL contains no user input: paths, names and formats are bound as `parameters`.

    Attributes:
        label: the source's name in messages.
        names: the columns' names, or None if it has no header.
        types: their DuckDB types.
        sample: each column's first non-empty values, as text.
        relation: the SQL of the FROM clause.
        parameters: the values bound to the placeholders in any query.
        fields: the definition of each column i that is not simply r{i}.
        notes: lines for the data report.
        is_sample_complete: whether `sample` covers every row.
        has_optional_columns: whether a column with no values is absent, as a JSON key is.
        directory_columns: the indices of the columns that come from `name=value` directories.
    """

    label: str
    names: list[str] | None
    types: list[str]
    sample: list[list[str]]
    relation: str
    parameters: dict[str, Any] = field(default_factory=dict)
    fields: dict[int, Field] = field(default_factory=dict, kw_only=True)
    notes: list[str] = field(default_factory=list, kw_only=True)
    is_sample_complete: bool = field(default=True, kw_only=True)
    has_optional_columns: bool = field(default=False, kw_only=True)
    directory_columns: list[int] = field(default_factory=list, kw_only=True)

    extra_fields_sql = "false"  # predicate: the row has too many fields
    unit = "row"

    def get_field(self, index: int) -> Field:
        """Return the definition of the column at `index`."""
        return self.fields.get(index) or Field(f"r{index}")

    def add_constant_column(self, name: str, value: str | None, sql_type: str) -> int:
        """Append a column that is `value` in every row, and return its index."""
        index = len(self.types)
        self.names = [*(self.names or map(str, range(index))), name]
        self.types.append(sql_type)
        self.sample.append([value] if value else [])
        self.parameters[f"constant_{index}"] = value
        self.fields[index] = Field(f"$constant_{index}::{sql_type}")
        return index

    def run_query(self, db: Any, sql: str, fetch_result: Callable[[Any], Any]) -> Any:
        """Run `sql`, in which `events` is this table, and return `fetch_result(cursor)`.

        `events` has a row per element of the lists that the columns in `sql` are in. An empty list
        gives one row of NULL.
        """
        fields = {int(i): self.get_field(int(i)) for i in re.findall(r"\bc(\d+)\b", sql)}
        source = self.relation
        for level in itertools.zip_longest(*(column.lists for column in fields.values())):
            elements = ", ".join(
                f"unnest(CASE WHEN len({values}) > 0 THEN {values} ELSE [NULL] END) AS {alias}"
                for alias, values in dict.fromkeys(filter(None, level))
            )
            source = f"(SELECT *, {elements} FROM {source})"
        columns = "".join(f", {column.sql} AS c{i}" for i, column in fields.items())
        sql = sql.replace("FROM events", f"FROM (SELECT *{columns} FROM {source})")
        with translate_read_errors(self.label):
            bound = {name: self.parameters[name] for name in re.findall(r"\$([a-z]\w+)", sql)}
            return fetch_result(db.execute(sql, bound))

    def group_by_list(self, indices: Iterable[int]) -> Iterable[list[int]]:
        """Partition the column `indices` into groups that can be read by one query."""
        groups: dict[Any, list[int]] = {}
        for i in indices:
            groups.setdefault(self.get_field(i).lists, []).append(i)
        return groups.values()

    def check_complete(self, row_count: int) -> None:
        """Raise ValueError if a full scan that returned `row_count` rows omitted any."""

    def get_line_numbers(self, row_indices: Sequence[int]) -> Iterator[int]:
        """Yield the one-based line or row number of each of the ascending `row_indices`."""
        return (row + 1 for row in row_indices)


def sample_columns(rows: Sequence[Sequence[str | None]], column_count: int) -> list[list[str]]:
    """Transpose `rows` into `column_count` lists of stripped values, omitting missing ones."""
    return [clean_cells(row[i] for row in rows if i < len(row)) for i in range(column_count)]


def clean_cells(cells: Iterable[str | None]) -> list[str]:
    """Return the stripped `cells`, omitting missing ones."""
    return [text for cell in cells if cell and (text := cell.strip()) not in MISSING_CELLS]


@contextlib.contextmanager
def translate_read_errors(label: str, encoding: str = "utf-8") -> Iterator[None]:
    """Raise the errors of decoders and of DuckDB as a ValueError that names `label`."""
    from gzip import BadGzipFile

    import duckdb
    from compression import zstd

    try:
        yield
    except (UnicodeError, duckdb.Error, EOFError, BadGzipFile, zlib.error, zstd.ZstdError) as error:
        if isinstance(error, UnicodeError) or "Invalid unicode" in str(error):
            raise OptionError(
                f"{label} is not {encoding} text",
                "set `encoding` to the file's encoding, such as cp1252, gb18030 or utf-16",
            ) from None
        if zone := re.search(r"ambiguous zone ([A-Z]+)$", str(error), re.MULTILINE):
            raise OptionError(  # raised by the SQL of times.py
                f"{label} has times in {zone[1]}, an ambiguous or unknown time zone",
                "set `zone_offsets` to its offset from UTC, in the form BST=+01:00",
            ) from None
        reason = " ".join(str(error).split("\n\n")[0].splitlines()[:3])[:400]
        raise ValueError(f"cannot read {label}: {reason}") from None
