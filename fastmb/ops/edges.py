"""Reads a user-item matrix or edge list, in any accepted form, as checked index arrays."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fastmb.ops.checks import check_indices

MAX_INDEX_COUNT = 2**31 - 2**16  # indices are int32, and a tile's padding must not overflow


class Edges(NamedTuple):
    """int64 indices within `shape`, in input order, duplicates included."""

    users: np.ndarray
    items: np.ndarray
    shape: tuple[int, int]


def is_sparse_matrix(source: Any) -> bool:
    if isinstance(source, torch.Tensor):
        return source.layout != torch.strided
    return hasattr(source, "tocoo")


def read_matrix(name: str, matrix: Any) -> Edges:
    """The non-zero entries of a SciPy or torch sparse matrix."""
    users, items, _ = read_entries(name, matrix)
    return _validate_edges(name, users, items, (matrix.shape[0], matrix.shape[1]))


def read_entries(name: str, matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The unchecked row and column indices of the non-zero entries, and their values."""
    if not is_sparse_matrix(matrix) or len(matrix.shape) != 2:
        raise TypeError(
            f"{name} must be a two-dimensional SciPy or torch sparse matrix; "
            f"got {type(matrix).__name__} with shape {getattr(matrix, 'shape', None)}"
        )
    if isinstance(matrix, torch.Tensor):
        users, items, values = _get_torch_entries(name, matrix.detach().cpu())
    elif matrix.format in ("csr", "csc"):
        is_csr = matrix.format == "csr"
        users, items = _decompress_indices(
            name, matrix.indptr, matrix.indices, matrix.shape, is_csr
        )
        values = matrix.data
    else:
        coo = matrix.tocoo()
        users, items, values = coo.row, coo.col, coo.data
    keep_mask = values != 0
    return users[keep_mask], items[keep_mask], values[keep_mask]


def read_edge_index(name: str, edge_index: Any, shape: tuple[int, int]) -> Edges:
    """A (2, E) array of user and item indices, or a pair of such rows."""
    rows = (
        [torch.as_tensor(row, device="cpu") for row in edge_index] if len(edge_index) == 2 else []
    )
    if not rows or rows[0].dim() != 1 or rows[0].shape != rows[1].shape:
        actual = [tuple(row.shape) for row in rows] or f"length {len(edge_index)}"
        raise ValueError(f"{name} must have shape (2, num_edges), users then items; got {actual}")
    for row in rows:
        check_indices(name, row)
    return _validate_edges(name, rows[0].numpy(), rows[1].numpy(), shape)


def _get_torch_entries(
    name: str, matrix: torch.Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if matrix.layout == torch.sparse_coo:
        users, items = matrix._indices().numpy()
        return users, items, _to_numpy(matrix._values())
    if matrix.layout not in (torch.sparse_csr, torch.sparse_csc):
        raise TypeError(f"{name} must be in COO, CSR or CSC layout; got {matrix.layout}")
    is_csr = matrix.layout == torch.sparse_csr
    indptr = matrix.crow_indices() if is_csr else matrix.ccol_indices()
    indices = matrix.col_indices() if is_csr else matrix.row_indices()
    users, items = _decompress_indices(name, indptr.numpy(), indices.numpy(), matrix.shape, is_csr)
    return users, items, _to_numpy(matrix.values())


def _to_numpy(values: torch.Tensor) -> np.ndarray:
    """NumPy lacks bfloat16 and the 8-bit floats, so floats narrower than float32 are widened."""
    return (
        values.float() if values.is_floating_point() and values.itemsize < 4 else values
    ).numpy()


def _decompress_indices(
    name: str, indptr: np.ndarray, indices: np.ndarray, shape: Any, is_csr: bool
) -> tuple[np.ndarray, np.ndarray]:
    # SciPy's and torch's own conversions do not validate indptr, and crash if it is malformed.
    lengths = np.diff(indptr)
    if (
        len(lengths) != shape[0 if is_csr else 1]
        or indptr[0] != 0
        or indptr[-1] != len(indices)
        or (lengths < 0).any()
    ):
        raise ValueError(f"{name} has a malformed row pointer")
    major = np.repeat(np.arange(len(lengths)), lengths)
    return (major, indices) if is_csr else (indices, major)


def _validate_edges(
    name: str, users: np.ndarray, items: np.ndarray, shape: tuple[int, int]
) -> Edges:
    for axis_name, indices, count in (("user", users, shape[0]), ("item", items, shape[1])):
        if not 0 <= count <= MAX_INDEX_COUNT:
            raise ValueError(f"{name} has {count:,} {axis_name}s; the limit is {MAX_INDEX_COUNT:,}")
        if len(indices) and not 0 <= indices.min() <= indices.max() < count:
            invalid_index = indices.min() if indices.min() < 0 else indices.max()
            raise IndexError(
                f"{name} has {axis_name} index {invalid_index}, expected 0 <= index < {count}"
            )
    return Edges(users.astype(np.int64), items.astype(np.int64), (int(shape[0]), int(shape[1])))
