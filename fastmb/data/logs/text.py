"""Opens delimited text files, and provides the text I/O that the JSON reader shares."""

import collections
import contextlib
import csv
import functools
import glob
import gzip
import io
import itertools
import operator
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fastmb.data.logs import quotes
from fastmb.data.logs.header import MAX_TITLE_LINES, count_known_columns, detect_header
from fastmb.data.logs.table import SAMPLE_ROWS, Table, sample_columns

DELIMITERS = (",", "\t", ";", "|", " ")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_HEAD_CHARACTERS = 2**19


def open_text(path: Path, encoding: str = "utf-8-sig") -> IO[str]:
    """Open `path` as text, decompressing it if its suffix is in `COMPRESSIONS`."""
    return io.TextIOWrapper(_open_binary(path), encoding)


def _open_binary(path: Path) -> Any:
    from compression import zstd

    open_function: Any = {".gz": gzip.open, ".zst": zstd.open}.get(path.suffix.lower(), open)
    return open_function(path, "rb")


def iter_chunks(file: IO[Any]) -> Iterator[Any]:
    """Yield the contents of `file` in chunks, then close it."""
    with file:
        while chunk := file.read(2**18):
            yield chunk


def transcode_to_utf8(path: Path, encoding: str, output_path: Path) -> Path:
    """Transcode `path` from `encoding` to UTF-8 at `output_path`, and return `output_path`."""
    with open_text(path, encoding) as source, output_path.open("w", encoding="utf-8") as target:
        shutil.copyfileobj(source, target)
    return output_path


@dataclass
class TextTable(Table):
    """A table in the text file `path`, after `skip` lines. `dialect` is None for JSON Lines."""

    path: Path = Path()
    skip: int = 0
    dialect: dict[str, Any] | None = None

    unit = "line"

    def run_query(self, db: Any, sql: str, fetch_result: Callable[[Any], Any]) -> Any:
        try:
            return super().run_query(db, sql, fetch_result)
        except ValueError as error:
            if "parallel=false" not in str(error.__context__) or not self.parameters["parallel"]:
                raise
            self.parameters["parallel"] = False  # multi-line fields require a serial scan
            return super().run_query(db, sql, fetch_result)

    def check_complete(self, row_count: int) -> None:
        if not self.dialect or not any(b'"' in x for x in iter_chunks(_open_binary(self.path))):
            return
        line_count, has_unterminated_line = 0, False
        for chunk in iter_chunks(open_text(self.path)):
            line_count, has_unterminated_line = line_count + chunk.count("\n"), chunk[-1] != "\n"
        if line_count + has_unterminated_line - self.skip > row_count:
            sample = self.sample[: len(self.sample) - len(self.directory_columns)]
            with open_text(self.path) as file:
                if quote_error := quotes.find_quote_error(
                    file, self.skip, self.dialect, sample, row_count
                ):
                    raise ValueError(f"{self.label}, {quote_error}")

    def get_line_numbers(self, row_indices: Sequence[int]) -> Iterator[int]:
        # Built from C iterators, so that skipping a line runs no Python bytecode.
        with open_text(self.path) as file:
            source_lines, lookahead = itertools.tee(itertools.islice(file, self.skip, None))
            is_non_empty = map("\n".__ne__ if self.dialect else str.strip, lookahead)
            numbered_lines = itertools.compress(
                enumerate(source_lines, self.skip + 1), is_non_empty
            )
            lines = map(operator.itemgetter(1), numbered_lines)
            spans_lines = self.dialect and not self.parameters["parallel"]
            parse_records: Any = (
                functools.partial(csv.reader, **self.dialect or {}) if spans_lines else iter
            )
            records, consumed_count = parse_records(lines), 0
            with contextlib.suppress(csv.Error):  # a field exceeds csv.field_size_limit()
                for row in row_indices:
                    collections.deque(itertools.islice(records, row - consumed_count), 0)
                    line_number, line = next(numbered_lines, (0, ""))
                    yield line_number
                    next(parse_records(itertools.chain([line], lines)))
                    consumed_count = row + 1


def open_delimited(
    label: str, path: Path, header: bool | None, column_names: Sequence[str]
) -> Table | None:
    """Detect the dialect, title lines and header of `path`, and return its table.

    Return None if the file is blank. `column_names`, which the caller requested, count as known
    names in header detection.
    """
    with open_text(path) as file:
        head = file.read(_HEAD_CHARACTERS)
    if not head.strip():
        return None
    if head[:100].count("\0") > len(head[:100]) // 3:  # UTF-16 or UTF-32 with no byte-order mark
        raise UnicodeError
    lines = head.split("\n")[: -1 if len(head) == _HEAD_CHARACTERS else None][:SAMPLE_ROWS]

    def parse_sample(delimiter: str) -> tuple[Any, dict[str, Any], list[list[str]], int]:
        dialect: dict[str, Any] = {"delimiter": delimiter, "escapechar": None}
        if '\\"' in head:  # quotes are doubled, unless escapes give fewer malformed records
            count_malformed = functools.partial(quotes.count_malformed_records, lines)
            dialect = min(dialect, dialect | {"escapechar": "\\"}, key=count_malformed)
        rows = [next(csv.reader([line[:100_000]], **dialect), []) for line in lines]
        column_counts = collections.Counter(len(row) for row in rows if len(row) > 1)
        column_count, match_count = max(
            column_counts.items(), key=operator.itemgetter(1, 0), default=(0, 0)
        )
        has_known_columns = any(
            count_known_columns(row, column_names) >= 2 for row in rows[:MAX_TITLE_LINES]
        )
        score = (has_known_columns, match_count // 2 if delimiter == " " else match_count)
        return score, dialect, rows, column_count

    _, dialect, rows, column_count = max(map(parse_sample, DELIMITERS), key=operator.itemgetter(0))
    if not column_count:
        raise ValueError(f"{label} has no columns separated by , ; | tabs or spaces")

    start_row, header = detect_header(rows, column_count, header, column_names)
    names = [name.strip() for name in rows[start_row]] if header else None
    column_count, skip = len(names) if names else column_count, start_row + header
    sample = sample_columns(rows[skip:], column_count)

    # Some exporters end every row but the header with a delimiter.
    has_trailing_delimiter = 2 * sum(row[column_count:] == [""] for row in rows[skip:]) > sum(
        map(bool, rows[skip:])
    )

    # Only padding is NULL, so two extra columns detect too many fields, even empty ones.
    table = TextTable(
        label,
        names,
        ["VARCHAR"] * column_count,
        sample,
        """read_csv($path, compression=$compression, auto_detect=false, header=false, skip=$skip,
            delim=$delimiter, quote='"', escape=$escape, columns=$columns, nullstr=chr(1),
            null_padding=true, strict_mode=false, parallel=$parallel, hive_partitioning=false,
            buffer_size=8000000)""",
        {
            **get_file_parameters(path),
            "skip": skip,
            "delimiter": dialect["delimiter"],
            "escape": dialect["escapechar"] or '"',
            "columns": {f"r{i}": "VARCHAR" for i in range(column_count + 2)},
            "parallel": True,
        },
        path,
        skip,
        dialect,
    )
    table.is_sample_complete = len(lines) < SAMPLE_ROWS and len(head) < _HEAD_CHARACTERS
    table.extra_fields_sql = (
        f"coalesce(r{column_count} <> '' OR r{column_count + 1} IS NOT NULL, false)"
        if has_trailing_delimiter
        else f"r{column_count} IS NOT NULL"
    )
    if any(cell.strip() for row in rows[:start_row] for cell in row):
        table.notes.append(f"Skipped the title lines before line {start_row + 1} of {label}")
    return table


def get_file_parameters(path: Path) -> dict[str, Any]:
    """Return the values of `$path` and `$compression` for DuckDB's file readers."""
    compression = COMPRESSIONS.get(path.suffix.lower(), "uncompressed")
    return {"path": glob.escape(str(path)), "compression": compression}
