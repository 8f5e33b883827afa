"""The rules that turn the values of an id or behaviour column into distinct labels."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fastmb.data.ids import parse_int64, strip_point_zero
from fastmb.data.logs.table import MISSING_CELLS
from fastmb.data.vocabulary import NULL_SPELLINGS

_ROUNDED_PATTERN = re.compile(r"-?\d(?:[.,]\d+[Ee]\+?|[Ee]\+)\d+|(\d{16,})\.0+")
_NESTED_PATTERN = re.compile(r"""\[(?:\d+[, ]|['"{]).*\]|\{['"].*:.*\}""", re.DOTALL)
_FRACTION_PATTERN = re.compile(r"-?\d+\.\d*[1-9]\d*")


class EncodedColumn(NamedTuple):
    """(row_count,) `codes` into `labels`, which are int64 or str objects."""

    codes: np.ndarray
    labels: np.ndarray
    missing: np.ndarray  # mask of the labels that denote a missing value
    is_text: bool  # True for a text column, even if `labels` is int64


def build_labels(
    source: str, role: str, integers: np.ndarray, texts: list[str], is_numeric: bool
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the last three fields of `EncodedColumn`, for the values `integers` then `texts`.

    Raises:
        ValueError: if an id in the table named `source` is a rounded number, a list or a record.
    """
    texts = [text.rstrip("\0").strip() for text in texts]  # fixed-width exports pad with NUL
    if role != "behavior":
        _check_ids(source, role, texts)
    missing = np.zeros(len(integers) + len(texts), bool)
    missing[len(integers) :] = [text in MISSING_CELLS for text in texts]
    if is_numeric:
        texts = list(map(strip_point_zero, texts))
    if all(
        text in MISSING_CELLS or (is_numeric and parse_int64(text) is not None) for text in texts
    ):
        numbers = np.array([0 if text in MISSING_CELLS else int(text) for text in texts], np.int64)
        labels = np.concatenate([integers, numbers])
        return labels, missing, role == "behavior" or not (is_numeric or missing.all())
    return np.array([*map(str, integers.tolist()), *texts], object), missing, True


def _check_ids(source: str, role: str, texts: list[str]) -> None:
    if not any(map("".join(texts).__contains__, ".+[{")):
        return
    for text in texts:
        if (match := _ROUNDED_PATTERN.fullmatch(text)) and int(match[1] or 2**53) >= 2**53:
            raise ValueError(
                f"{source} has {role} ids such as {text}, which have lost digits as "
                "floating-point numbers; export them as text or integers"
            )
        if _NESTED_PATTERN.fullmatch(text):
            raise ValueError(
                f"{source} has {role} ids such as {text[:60]!r}, which are lists or records; "
                "export one id per row, or the same structure in every JSON or Parquet record"
            )


def merge_columns(columns: Sequence[EncodedColumn]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated codes, with -1 for a missing value, and the sorted distinct labels.

    Sorting makes the indices independent of row order and file format.
    """
    present_labels = [column.labels[~column.missing] for column in columns]
    if all(labels.dtype != object for labels in present_labels):
        ids, id_indices = np.unique(np.concatenate(present_labels), return_inverse=True)
        if any(column.is_text for column in columns):
            ids = np.array(list(map(str, ids.tolist())), object)
    else:
        texts = [str(label) for labels in present_labels for label in labels.tolist()]
        # pandas writes 7 as 7.0 if its column has a missing value. Beside 7.5, 7.0 is a real id.
        if ".0" in "".join(texts) and not any(map(_FRACTION_PATTERN.fullmatch, texts)):
            texts = list(map(strip_point_zero, texts))
        ids, id_indices = _sort_texts(texts)
    missing = np.concatenate([column.missing for column in columns])
    code_map = np.full(len(missing), -1, np.min_scalar_type(-len(ids) - 1))
    code_map[~missing] = id_indices
    sizes = [len(column.labels) for column in columns]
    return remap_codes([column.codes for column in columns], sizes, code_map), ids


def _sort_texts(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` with `return_inverse`, but by length first, so that "9" precedes "10"."""
    values = np.array(texts, object)
    lengths = np.fromiter(map(len, map(str.encode, texts)), np.int32, len(texts))
    order = np.array(sorted(range(len(texts)), key=texts.__getitem__), np.int64)
    order = order[lengths[order].argsort(kind="stable")]
    values, is_first, indices = values[order], np.ones(len(order), bool), np.empty_like(order)
    is_first[1:] = values[1:] != values[:-1]
    indices[order] = is_first.cumsum() - 1
    return values[is_first], indices


def remap_codes(codes: Sequence[np.ndarray], sizes: list[int], code_map: np.ndarray) -> np.ndarray:
    """Concatenate the chunks `codes`, mapping chunk i through `sizes[i]` entries of `code_map`."""
    remapped = np.empty(sum(map(len, codes)), code_map.dtype)
    map_offset = row_offset = 0
    for chunk, size in zip(codes, sizes, strict=True):
        out = remapped[row_offset : row_offset + len(chunk)]
        code_map[map_offset:].take(chunk, out=out, mode="clip")  # "raise" would buffer `out`
        map_offset, row_offset = map_offset + size, row_offset + len(chunk)
    return remapped


def find_placeholders(
    codes: np.ndarray, ids: np.ndarray, missing_ids: Collection[str] | None
) -> list[int]:
    """Return the indices of the `ids` that denote a missing value.

    Those are `missing_ids` or, if it is None, the spellings of null that have more than twice the
    rows of every other id.
    """
    if missing_ids is not None:
        return [i for i, id_ in enumerate(ids if missing_ids else []) if str(id_) in missing_ids]
    counts = np.bincount(codes + 1, minlength=len(ids) + 1)[1:]
    order = np.argsort(-counts)
    nulls = list(itertools.takewhile(lambda i: str(ids[i]).lower() in NULL_SPELLINGS, order))
    max_real_count = counts[order[len(nulls) :]].max(initial=0)
    return [int(i) for i in nulls if counts[i] > 2 * max_real_count + 2]
