"""Maps external ids to row indices."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

_POINT_ZERO_PATTERN = re.compile(r"(-?[1-9][0-9]*|0)\.0+")  # an integer that was written as a float


def to_id_array(ids: Any) -> np.ndarray:
    """Convert one id or a sequence of ids to an (n,) array of integer or object dtype."""
    if hasattr(ids, "numpy"):
        ids = ids.cpu().numpy()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    # dtype=object, because NumPy would cast [7, "a"] to str and [7, 2**63] to float.
    array = np.asarray(ids) if hasattr(ids, "__array__") else np.array(list(ids), dtype=object)
    if array.ndim > 1:
        raise ValueError(f"ids must be a scalar or one-dimensional; got shape {array.shape}")
    array = np.atleast_1d(array)
    return array if array.dtype.kind in "iu" else array.astype(object)


class IdIndex:
    """An id lookup that compares string forms: 123 matches "123" and b"123", but not "0123".

    Without an exact match, surrounding spaces and a trailing ".0" are ignored, as in event logs.
    """

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids

    def get_indices(self, requested_ids: np.ndarray) -> np.ndarray:
        """Return the (n,) indices of the (n,) `requested_ids`, with -1 for an unknown id."""
        if self.ids.dtype.kind == requested_ids.dtype.kind == "i":
            return self._native_index.get_indexer(requested_ids)
        texts = _format_ids(requested_ids)
        indices = self._find_texts(texts)
        for suffix in ("", ".0"):
            if len(unknown := np.flatnonzero(indices < 0)):
                variants = [strip_point_zero(texts[i].strip()) + suffix for i in unknown]
                indices[unknown] = self._find_texts(variants)
        return indices

    def extend(self, other_ids: np.ndarray) -> "IdIndex":
        """Return an index of `ids` followed by those of the distinct `other_ids` that it lacks.

        Integer ids become strings if a new id is not an integer.
        """
        if not len(new_ids := normalize_ids(other_ids[self.get_indices(other_ids) < 0])):
            return self
        if self.ids.dtype.kind == new_ids.dtype.kind == "i":
            return IdIndex(np.concatenate([self.ids, new_ids]))
        return IdIndex(np.array(list(map(str, [*self.ids.tolist(), *new_ids.tolist()])), object))

    def _find_texts(self, texts: list[str]) -> np.ndarray:
        if self.ids.dtype.kind != "i":
            return self._string_index.get_indexer(pd.Index(texts, dtype=object))
        numbers = list(map(parse_int64, texts))
        indices = self._native_index.get_indexer(np.array([n or 0 for n in numbers], np.int64))
        return np.where([n is None for n in numbers], -1, indices)

    @functools.cached_property
    def _native_index(self) -> pd.Index:
        return pd.Index(self.ids)

    @functools.cached_property
    def _string_index(self) -> pd.Index:
        return pd.Index(map(str, self.ids.tolist()), dtype=object)


def normalize_ids(ids: np.ndarray) -> np.ndarray:
    """Return `ids` as int64 if all are integers, else as strings: one form for each id."""
    if ids.dtype.kind == "i":
        return ids.astype(np.int64, copy=False)
    texts = _format_ids(ids)
    numbers = list(itertools.takewhile(lambda n: n is not None, map(parse_int64, texts)))
    return np.array(numbers, np.int64) if len(numbers) == len(texts) else np.array(texts, object)


def _format_ids(ids: np.ndarray) -> list[str]:
    values = ids.tolist()
    return values if set(map(type, values)) == {str} else list(map(format_id, values))


def format_id(value: Any) -> str:
    """Return the string form of an id. Bytes are decoded if they are text, else hexadecimal."""
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return text if text.isprintable() else value.hex()
    # pandas casts an integer column to float if it has a missing value.
    is_integer = (
        isinstance(value, float | np.floating) and -(2**53) < value < 2**53 and value % 1 == 0
    )
    return str(int(value) if is_integer else value)


def strip_point_zero(text: str) -> str:
    """Return "7" for "7.0", and any other form of `text` unchanged."""
    return match[1] if (match := _POINT_ZERO_PATTERN.fullmatch(text)) else text


def parse_int64(text: str) -> int | None:
    """Return the int64 whose string form is exactly `text`, or None."""
    is_canonical = text.removeprefix("-").isdecimal() and len(text) <= 20 and str(int(text)) == text
    return int(text) if is_canonical and -(2**63) <= int(text) < 2**63 else None
