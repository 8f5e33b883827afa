"""Writes result frames as CSV, Parquet or JSON Lines, in bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fastmb.data import database
from fastmb.data.ids import format_id
from fastmb.storage.csv_escaping import build_needs_escape_sql
from fastmb.storage.files import PathLike, write_atomically

FORMATS = {".csv": "csv", ".parquet": "parquet", ".jsonl": "json", ".ndjson": "json"}

# Each part file has a fixed cost per column, which this many rows amortize for any column count.
_MIN_PART_ROWS = 2**14
_MAX_ROW_GROUP_ROWS = 122_880  # DuckDB's default
_MAX_ROW_GROUP_VALUES = 2**23  # a Parquet row group is buffered in memory


class ExportCounts(NamedTuple):
    """The number of rows written, and of distinct ids that were escaped for CSV."""

    row_count: int
    escaped_id_count: int


def get_file_format(path: PathLike) -> str:
    """Return the DuckDB format name for the suffix of `path`, or raise ValueError."""
    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise ValueError(f"the output path must end in one of {', '.join(FORMATS)}; got {path}")
    return FORMATS[suffix]


def export_frames(frames: Iterable[pd.DataFrame], path: PathLike) -> ExportCounts:
    """Atomically write one or more `frames` with identical columns."""
    import duckdb

    file_format = get_file_format(path)
    try:
        with (
            write_atomically(path) as temp_path,
            tempfile.TemporaryDirectory(prefix="fastmb-") as part_directory,
            database.connect() as connection,
        ):
            column_count, text_columns = _create_results_view(connection, frames, part_directory)
            query, options, escaped_id_count = "FROM results", "", 0
            if file_format == "csv" and text_columns:
                escaped_id_count = _count_escaped_ids(connection, text_columns)
            if escaped_id_count:
                replacements = ", ".join(
                    f"if({build_needs_escape_sql(column)}, '''' || {column}, {column}) AS {column}"
                    for column in text_columns
                )
                query = f"SELECT * REPLACE ({replacements}) FROM results"
            if file_format == "parquet":
                group_rows = min(_MAX_ROW_GROUP_ROWS, _MAX_ROW_GROUP_VALUES // column_count)
                options = f", ROW_GROUP_SIZE {group_rows}"
            copy_sql = f"COPY ({query}) TO ? (FORMAT {file_format}, USE_TMP_FILE false{options})"
            row_count = connection.execute(copy_sql, [str(temp_path)]).fetchall()[0][0]
    except duckdb.Error as error:
        raise OSError(f"cannot write {path}: {str(error).splitlines()[0]}") from None
    return ExportCounts(row_count, escaped_id_count)


def _create_results_view(
    connection: Any, frames: Iterable[pd.DataFrame], part_directory: str
) -> tuple[int, list[str]]:
    """Write `frames` to Parquet files in `part_directory`, and define `results` as their rows.
    Return its column count and its quoted text column names.

    A DuckDB table needs a whole row group in memory, which exceeds the limit at 1,000 columns.
    """
    part_paths: list[str] = []
    for frame in _merge_short_frames(frames):
        text_names = [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]
        for name in text_names:
            # DuckDB infers an object column's type from a sample, and casts the other ids to it.
            if pd.api.types.infer_dtype(frame[name]) != "string":
                frame[name] = frame[name].map(format_id, na_action="ignore").astype(object)
        connection.register("frame", frame)
        casts = ", ".join(f'"{name}"::VARCHAR AS "{name}"' for name in text_names)
        part_paths.append(str(Path(part_directory, f"{len(part_paths)}.parquet")))
        connection.execute(
            f"COPY (SELECT * {casts and f'REPLACE ({casts})'} FROM frame) TO ? "
            "(FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0)",
            part_paths[-1:],
        )
    connection.read_parquet(part_paths, hive_partitioning=False).create_view("results")
    return frame.shape[1], [f'"{name}"' for name in text_names]


def _merge_short_frames(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Concatenate consecutive `frames`, so that all but the last have `_MIN_PART_ROWS` rows."""
    pending_frames, row_count = [], 0
    for frame in frames:
        pending_frames.append(frame)
        if (row_count := row_count + len(frame)) >= _MIN_PART_ROWS:
            yield pd.concat(pending_frames, ignore_index=True)
            pending_frames, row_count = [], 0
    if pending_frames:
        yield pd.concat(pending_frames, ignore_index=True)


def _count_escaped_ids(connection: Any, text_columns: list[str]) -> int:
    ids_sql = " UNION ALL ".join(
        f"SELECT {column} AS id FROM results WHERE {build_needs_escape_sql(column)}"
        for column in text_columns
    )
    return connection.execute(f"SELECT count(DISTINCT id) FROM ({ids_sql})").fetchall()[0][0]
