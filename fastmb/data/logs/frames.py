"""Opens pandas, Polars and Arrow tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastmb.data.ids import format_id, parse_int64
from fastmb.data.logs.header import count_known_columns
from fastmb.data.logs.json_lines import open_json
from fastmb.data.logs.nested import PRODUCT_LIST_NAMES, describe_relation
from fastmb.data.logs.table import Table
from fastmb.data.vocabulary import get_column_role, normalize_name

FRAME_LABEL = "the table"
_NESTED_TYPES = (list, tuple, set, dict, np.ndarray)


def open_frame(db: Any, frame: Any, temp_path: Path, column_names: Sequence[str]) -> Table | None:
    """Open the in-memory table `frame`, or return None if it has no columns.

    A pandas table whose events are nested is written to `temp_path` as JSON, for DuckDB to type.
    """
    names: list[str] | None = None
    if isinstance(frame, pd.DataFrame):
        columns = get_named_columns(frame)
        names = [name for name, _ in columns]
        scalar_columns = [_convert_column(column) for _, column in columns]
        flat_names = [n for n, c in zip(names, scalar_columns, strict=True) if c is not None]
        nested_keys = {normalize_name(n.rpartition(".")[2]) for n in names if n not in flat_names}
        # A list of products completes an item column that has missing values.
        needs_products = not nested_keys.isdisjoint(PRODUCT_LIST_NAMES) and any(
            get_column_role(name) == "item" and column.hasnans for name, column in columns
        )
        if needs_products or (nested_keys and not _has_id_columns(flat_names, column_names)):
            records = {
                name: column.array if converted is None else converted.array
                for (name, column), converted in zip(columns, scalar_columns, strict=True)
            }
            pd.DataFrame(records).to_json(
                temp_path, orient="records", lines=True, date_format="iso", default_handler=str
            )
            return open_json(db, FRAME_LABEL, temp_path)
        frame = pd.DataFrame(
            {
                f"r{i}": np.full(len(frame), np.nan, np.float32) if column is None else column.array
                for i, column in enumerate(scalar_columns)
            },
            copy=False,
        )
    elif hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "collect_schema"):
        # An Arrow stream can be read only once.
        frame = _drop_unreadable_columns(
            db, frame.read_all() if hasattr(frame, "read_all") else frame
        )
    else:
        raise TypeError(
            f"source must be paths, or a pandas, Polars or Arrow table; got {type(frame)}"
        )
    if frame is None or names == []:
        return None
    relation = f"frame_{temp_path.name}"
    db.register(relation, frame)
    view = db.table(relation)
    schema = list(zip(names or view.columns, view.types, strict=True))
    return describe_relation(db, Table(FRAME_LABEL, None, [], [], relation), schema)


def get_named_columns(frame: pd.DataFrame) -> list[tuple[str, pd.Series]]:
    """Return the names and values of the columns of `frame`, and of a named or datetime index."""
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif isinstance(frame.index, pd.DatetimeIndex):  # last, so that column indices do not change
        frame = frame.reset_index(allow_duplicates=True).iloc[:, [*range(1, frame.shape[1] + 1), 0]]
    return [(str(name), column) for name, column in frame.items()]


def _has_id_columns(names: list[str], column_names: Sequence[str]) -> bool:
    if column_names:
        return count_known_columns(names, column_names) >= 2 and set(column_names) <= set(names)
    return {"user", "item"} <= set(map(get_column_role, names))


def _convert_column(column: pd.Series) -> pd.Series | None:
    """Return `column` with a type that DuckDB reads without a guess, or None if it is nested."""
    dtype = column.dtype
    is_native = dtype.kind in "iufbMm" and dtype != np.float16
    if (is_native and not isinstance(dtype, pd.SparseDtype)) or isinstance(dtype, pd.StringDtype):
        return column
    if pd.api.types.is_object_dtype(dtype) and pd.api.types.infer_dtype(column) == "string":
        return column
    try:
        codes, uniques = pd.factorize(column)
    except (TypeError, NotImplementedError):
        return None
    values = list(uniques)
    if any(isinstance(value, _NESTED_TYPES) for value in values):
        return None
    texts = list(map(format_id, values))
    if all(map(pd.api.types.is_number, values)):
        integers = list(map(parse_int64, texts))
        if None not in integers:
            return pd.Series(pd.array(integers, "Int64").take(codes, allow_fill=True))
    return pd.Series(np.array([*texts, None], object)[codes], dtype=object)


def _drop_unreadable_columns(db: Any, frame: Any) -> Any:
    """Return `frame` without the columns that DuckDB cannot read; None if it has no columns."""

    def is_readable(names: list[str]) -> bool:
        try:
            db.register("probe", frame.select(names).slice(0, 1))
            db.execute("SELECT COLUMNS(*)::VARCHAR FROM probe").fetchall()
        except Exception:  # Polars, Arrow and DuckDB each raise their own types
            return False
        return True

    if not hasattr(frame, "select"):
        return frame
    schema = frame.collect_schema() if hasattr(frame, "collect_schema") else frame.schema
    names = list(schema.names() if callable(schema.names) else schema.names)
    if not names:
        return None
    if len(set(names)) < len(names) or is_readable(names):
        return frame
    names = [name for name in names if is_readable([name])]
    return frame.select(names) if names else frame
