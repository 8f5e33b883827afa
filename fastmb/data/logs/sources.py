"""Resolves paths, globs and data frames, and opens each as a `Table`."""

import codecs
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fastmb.data.ids import parse_int64
from fastmb.data.logs import json_lines, text
from fastmb.data.logs.frames import FRAME_LABEL, open_frame
from fastmb.data.logs.nested import describe_relation
from fastmb.data.logs.table import SAMPLE_ROWS, Table, translate_read_errors
from fastmb.data.vocabulary import normalize_name
from fastmb.errors import OptionError

PARQUET_SUFFIXES, JSON_SUFFIXES = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
LOG_SUFFIXES = (*PARQUET_SUFFIXES, *JSON_SUFFIXES, ".csv", ".tsv", ".inter")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".bz2", ".xz", ".7z", ".snappy", ".lz4")
_SIGNATURES = {
    b"\x1f\x8b": ("compressed with gzip", (".gz",)),
    b"\x28\xb5\x2f\xfd": ("compressed with Zstandard", (".zst",)),
    b"PAR1\x15": ("a Parquet file", PARQUET_SUFFIXES),
    b"PK\x03\x04": ("a zip archive or a workbook", (".zip",)),
    b"\xfd7zXZ": ("compressed with xz", (".xz",)),
    b"BZh91AY&SY": ("compressed with bzip2", (".bz2",)),
}


def resolve_sources(source: Any) -> tuple[list[Any], list[str]]:
    """Return the distinct files and in-memory tables in `source`, and notes on skipped files."""
    parts: dict[Any, Any] = {}
    skipped_paths: list[Path] = []
    for entry in source if isinstance(source, list | tuple) else [source]:
        if not isinstance(entry, str | os.PathLike):
            parts[id(entry)] = entry
            continue
        path = Path(entry).expanduser()
        if path.is_dir():
            directory_files = _list_files(path)
            matches = [p for p in directory_files if _get_suffix(p) in LOG_SUFFIXES]
            skipped_paths += [p for p in directory_files if _get_suffix(p) not in LOG_SUFFIXES]
            problem = (
                f"contains no file with one of the suffixes {', '.join(LOG_SUFFIXES)}; "
                "a compressed file needs .gz or .zst after that"
            )
        elif path.exists():
            matches, problem = [path], "is a pipe or a device; save the log as a file"
        else:
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
            problem = "no such file"
        if not (matches := [p for p in matches if p.is_file()]):
            raise FileNotFoundError(f"{entry}: {problem}")
        parts |= {p.resolve(): p for p in matches}
    if not parts:
        raise ValueError("source is an empty list")
    notes = [f"Sources read: {len(parts):,}"] * (len(parts) > 1)
    if skipped_paths:
        names = ", ".join(map(str, skipped_paths[:5])) + ", ..." * (len(skipped_paths) > 5)
        notes.append(f"Skipped files with an unrecognised suffix: {names}")
    return list(parts.values()), notes


def _list_files(directory: Path) -> list[Path]:
    """List files recursively, except names starting with "_" or "." (partial Spark output)."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not any(part[0] in "._" for part in path.relative_to(directory).parts)
    ]


def open_tables(
    db: Any,
    parts: list[Any],
    temp_directory: Path,
    encoding: str,
    header: bool | None,
    column_names: Sequence[str],
) -> list[Table]:
    """Open those of the paths and in-memory tables `parts` that have rows.

    Text that DuckDB cannot decode is transcoded into `temp_directory`. `column_names`, which the
    caller requested, help to detect the header.
    """
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise OptionError(
            f"unknown encoding {encoding!r}", "set `encoding` to a name such as cp1252 or utf-16"
        ) from None
    tables, max_sample_size = [], max(50, 10 * SAMPLE_ROWS // len(parts))
    for number, part in enumerate(parts):
        is_file, temp_path = isinstance(part, Path), temp_directory / str(number)
        with translate_read_errors(str(part) if is_file else FRAME_LABEL, encoding):
            if is_file:
                table = _open_file(db, part, temp_path, encoding, header, column_names)
            else:
                table = open_frame(db, part, temp_path, column_names)
        if table is None or (table.is_sample_complete and not any(table.sample)):
            continue
        if is_file:
            _add_directory_columns(table, part)
        # The samples of all tables are in memory together.
        if (step := 1 + max(map(len, table.sample)) // max_sample_size) > 1:
            table.sample, table.is_sample_complete = [v[::step] for v in table.sample], False
        tables.append(table)
    return tables


def _open_file(
    db: Any,
    part: Path,
    temp_path: Path,
    encoding: str,
    header: bool | None,
    column_names: Sequence[str],
) -> Table | None:
    label, path, suffix = str(part), part.absolute(), _get_suffix(part)
    if (last_suffix := path.suffix.lower()) in UNSUPPORTED_SUFFIXES:
        raise ValueError(
            f"{label}: {last_suffix} files are not supported; export or extract it as CSV"
        )
    with path.open("rb") as binary_file:
        if not (head := binary_file.read(16)):
            return None
    for signature, (description, suffixes) in _SIGNATURES.items():
        if head.startswith(signature) and last_suffix not in suffixes:
            remedy = f"its name needs the suffix {suffixes[0]}"
            if suffixes[0] in UNSUPPORTED_SUFFIXES:
                remedy = "export or extract it as CSV"
            raise ValueError(f"{label} is {description}: {remedy}")
    if suffix in PARQUET_SUFFIXES:
        relation = "read_parquet($path, hive_partitioning=false)"
        table = Table(label, None, [], [], relation, {"path": glob.escape(str(path))})
        cursor = db.execute(f"FROM {relation} LIMIT 0", table.parameters)
        return describe_relation(db, table, [row[:2] for row in cursor.description])
    with text.open_text(path, encoding) as file:
        if file.read(1) == "\ufeff" and suffix in JSON_SUFFIXES:
            encoding = "utf-8-sig"
    if codecs.lookup(encoding).name != "utf-8":
        path = text.transcode_to_utf8(path, encoding, temp_path)
    if suffix in JSON_SUFFIXES:
        return json_lines.open_json(db, label, path)
    return text.open_delimited(label, path, header, column_names)


def _add_directory_columns(table: Table, path: Path) -> None:
    """Add a column for each `name=value` directory above `path`, unless the file has that name."""
    for directory in reversed(path.absolute().parent.parts):
        name, _, value = map(unquote, directory.partition("="))
        if value and normalize_name(name) not in map(normalize_name, table.names or []):
            cell = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            sql_type = "VARCHAR" if cell and parse_int64(cell) is None else "BIGINT"
            table.directory_columns.append(table.add_constant_column(name, cell, sql_type))


def _get_suffix(path: Path) -> str:
    """Return the suffix of `path` that precedes any suffix of a compression or an archive."""
    is_packed = path.suffix.lower() in (*text.COMPRESSIONS, *UNSUPPORTED_SUFFIXES)
    return (Path(path.stem) if is_packed else path).suffix.lower()
