"""Dictionary-encodes the selected columns of one table into NumPy arrays."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastmb.data.ids import format_id
from fastmb.data.logs.labels import EncodedColumn, build_labels, remap_codes
from fastmb.data.logs.table import Table

_MISSING_KEY = np.iinfo(np.uint64).max
_HASH_FLAG = 2**63
_CHUNK_VECTORS = 1024  # of 2,048 rows
_EXACT_INTEGER_LIMITS = {"FLOAT": 2**24, "DOUBLE": 2**53}
ENCODED_ROLES = ("user", "item", "behavior")


class ScanResult(NamedTuple):
    """The encoded column of each role, and per-row time numbers and extra-field flags.

    The time numbers are the float64 input of `epochs.convert_times`.
    """

    columns: dict[str, EncodedColumn]
    time_numbers: np.ndarray | None
    has_extra_fields: np.ndarray


def scan_table(
    db: Any, table: Table, column_indices: dict[str, int], time_sql: str | None
) -> ScanResult:
    """Read the columns at `column_indices`, and the DOUBLE expression `time_sql`.

    Each value becomes a 64-bit key: the value if it is a canonical non-negative integer, else its
    hash. A second pass resolves the hashes; a collision restarts the scan with another salt.
    """
    roles = {role: i for role, i in column_indices.items() if role in ENCODED_ROLES}
    text_sql = {role: _build_text_sql(table.types[i], f"c{i}") for role, i in roles.items()}
    labels_by_hash, salt = None, ""
    while labels_by_hash is None:
        db.execute(f"""CREATE OR REPLACE TEMP MACRO hash_label(label) AS CASE
            WHEN coalesce(label, '') = '' THEN {_MISSING_KEY}::UBIGINT
            ELSE hash(label{salt}) >> 2 | {_HASH_FLAG}::UBIGINT END""")
        keys_sql = ", ".join(
            f"{_build_key_sql(table, i, text_sql[role])} AS {role}_key" for role, i in roles.items()
        )
        query = f"""SELECT {keys_sql}, coalesce({time_sql or 0}, 'NaN'::DOUBLE) AS time_number,
            {table.extra_fields_sql} AS has_extra_fields FROM events"""
        encoded, time_numbers, has_extra_fields = table.run_query(
            db, query, lambda cursor: _fetch_columns(cursor, roles)
        )
        labels_by_hash, salt = _resolve_hashes(db, table, encoded, text_sql), salt + " || '.'"
    table.check_complete(len(time_numbers))
    columns = {
        role: _decode_keys(table, i, role, encoded.pop(role), labels_by_hash.get(role))
        for role, i in roles.items()
    }
    return ScanResult(columns, time_numbers if time_sql else None, has_extra_fields)


def _fetch_columns(
    cursor: Any, roles: Iterable[str]
) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """Return each role's codes and unique keys, the times and the extra-field flags.

    Keys are factorized per chunk while DuckDB streams, so they are never all in memory.
    """
    parts: dict[str, list[Any]] = collections.defaultdict(list)
    while len(chunk := cursor.fetch_df_chunk(_CHUNK_VECTORS)) or not parts:
        for role in roles:
            parts[role].append(_factorize_keys(chunk[f"{role}_key"].to_numpy()))
        for name in ("time_number", "has_extra_fields"):
            parts[name].append(chunk[name].to_numpy(copy=True))
    times, has_extra_fields = (
        np.concatenate(parts.pop(name)) for name in ("time_number", "has_extra_fields")
    )
    encoded = {}
    for role in roles:
        codes, keys = zip(*parts.pop(role), strict=True)
        code_map, unique_keys = _factorize_keys(np.concatenate(keys))
        encoded[role] = remap_codes(codes, list(map(len, keys)), code_map), unique_keys
    return encoded, times, has_extra_fields


def _build_text_sql(sql_type: str, column: str) -> str:
    if sql_type == "BLOB":
        return f"hex({column})"
    if sql_type not in _EXACT_INTEGER_LIMITS:
        return f"{column}::VARCHAR"
    # pandas casts an integer column to float if it has a missing value.
    return f"""(CASE WHEN isnan({column}) THEN NULL
        WHEN abs({column}) >= {_EXACT_INTEGER_LIMITS[sql_type]} THEN printf('%e', {column})
        WHEN {column} = trunc({column}) THEN {column}::BIGINT::VARCHAR
        ELSE {column}::VARCHAR END)"""


def _build_key_sql(table: Table, index: int, text: str) -> str:
    column, number = f"c{index}", f"try_cast({text} AS BIGINT)"
    if table.types[index].endswith(("INT", "INTEGER")):
        condition, number = f"{column} BETWEEN 0 AND {_HASH_FLAG - 1}", column
    elif table.types[index] == "BLOB" or not any(map(str.isdecimal, table.sample[index])):
        return f"hash_label({text})"
    else:  # the round trip excludes 007 and 7.5
        condition = f"ascii({text}) BETWEEN 48 AND 57 AND {number}::VARCHAR = {text}"
    return f"CASE WHEN {condition} THEN {number}::UBIGINT ELSE hash_label({text}) END"


def _factorize_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # For dense keys, a lookup table is faster than hashing.
    if len(keys) and (max_key := int(keys.max())) < 4 * len(keys):
        key_mask, keys = np.zeros(max_key + 1, bool), keys.view(np.int64)
        key_mask[keys] = True
        codes = (key_mask.cumsum(dtype=np.int32) - 1).take(keys)
        unique_keys = np.flatnonzero(key_mask).view(np.uint64)
    else:
        codes, unique_keys = pd.factorize(keys, size_hint=2**16)
    return codes.astype(np.min_scalar_type(-len(unique_keys) - 1), copy=False), unique_keys


def _resolve_hashes(
    db: Any, table: Table, encoded: dict[str, Any], text_sql: dict[str, str]
) -> dict[str, pd.Series] | None:
    """Return each role's labels indexed by hash, or None on a hash collision."""
    hashed_keys = {
        role: keys[(keys >= _HASH_FLAG) & (keys != _MISSING_KEY)]
        for role, (_, keys) in encoded.items()
    }
    labels_by_hash: dict[str, pd.Series] = {}
    for limit in ("LIMIT 50000", ""):  # the first rows usually contain every behaviour
        roles = [
            role
            for role, keys in hashed_keys.items()
            if role not in labels_by_hash and len(keys) and (len(keys) < 1000 or not limit)
        ]
        if not roles:
            continue
        # One scan serves all roles. The order makes the final sort of the labels nearly linear.
        names = [f"{role}_label" for role in roles]
        query = f"""SELECT role, hash_label(label) AS key, label FROM (
            SELECT CASE {" ".join(f"WHEN {n} <> '' THEN {k}" for k, n in enumerate(names))} END
                AS role, coalesce({", ".join(names)}) AS label
            FROM (SELECT {", ".join(f"{text_sql[r]} AS {r}_label" for r in roles)}
                FROM events {limit})
            GROUP BY GROUPING SETS ({", ".join(names)})
        ) WHERE label <> '' ORDER BY role, strlen(label), label"""
        result = table.run_query(db, query, lambda cursor: cursor.fetchnumpy())
        for k, role in enumerate(roles):
            row_mask = result["role"] == k
            labels = pd.Series(result["label"][row_mask], result["key"][row_mask], dtype=object)
            if not labels.index.is_unique:
                return None
            if (labels.index.get_indexer(hashed_keys[role]) >= 0).all():
                labels_by_hash[role] = labels
            elif not limit:
                raise ValueError(f"{table.label} changed while it was being read")
    return labels_by_hash


def _decode_keys(
    table: Table, index: int, role: str, encoded: Any, labels_by_hash: Any
) -> EncodedColumn:
    """Return the column whose labels are the integer `keys`, the hashed ones, then missing."""
    codes, keys = encoded
    sql_type, integer_mask = table.types[index], keys < _HASH_FLAG
    integers, texts = keys[integer_mask].astype(np.int64), []
    code_map = np.empty(len(keys), codes.dtype)
    code_map[integer_mask] = np.arange(len(integers))
    if labels_by_hash is not None:
        key_indices = pd.Index(keys).get_indexer(labels_by_hash.index)
        texts = labels_by_hash[key_indices >= 0].tolist()
        code_map[key_indices[key_indices >= 0]] = len(integers) + np.arange(len(texts))
    if sql_type == "BLOB":
        texts = [format_id(bytes.fromhex(text)) for text in texts]
    is_numeric = sql_type.endswith(("INT", "INTEGER", "FLOAT", "DOUBLE", "NUMBER"))
    labels = build_labels(table.label, role, integers, [*texts, ""], is_numeric)
    code_map[keys == _MISSING_KEY] = len(integers) + len(texts)
    return EncodedColumn(code_map.take(codes), *labels)
