"""Item neighbours from co-occurrence, and the walk from a user's items through them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import scipy  # loads scipy.sparse on first use
import torch
from torch import Tensor

from fastmb.ops import checks
from fastmb.ops.csr import Csr
from fastmb.ops.pairs import Pairs
from fastmb.ops.sparse_product import sample_product, select_product_top_k

NEIGHBOR_COUNT = 200
MAX_USER_ITEMS = 5000
TARGET_DEGREE_OFFSET = 5
_MAX_CHUNK_ENTRIES = 2**22


def item_neighbors(
    pairs: Pairs | Sequence[Any],
    k: int = NEIGHBOR_COUNT,
    *,
    targets: Pairs | Sequence[Any] | None = None,
    source_exponent: float = 0.5,
    user_exponent: float = 0.7,
    target_exponent: float = 0.4,
    max_user_items: int = MAX_USER_ITEMS,
    backend: str = "auto",
) -> Csr:
    """Return the `k` largest off-diagonal entries of each row of the item × item similarity

        S = diag(d_i + 1)^−source_exponent · Xᵀ · diag(d_u + 1)^−user_exponent · Y
            · diag(d_j + 5)^−target_exponent

    X and Y are the binary unions of the behaviours of `pairs` and of `targets`. d_i is a degree
    in X, and d_u and d_j are degrees in Y. Entries that tie across the k-th rank are all dropped,
    so the result does not depend on the order of the users or items.

    Args:
        pairs: `Pairs`, or one sparse (num_users, num_items) matrix per behaviour.
        targets: likewise; `pairs` if None.
        max_user_items: users with more items in X or Y add no terms, since their cost is quadratic.

    Returns:
        A (num_items, num_items) `Csr` on the CPU, each row in descending order.
    """
    k = checks.check_integer("k", k, minimum=1)
    max_user_items = checks.check_integer("max_user_items", max_user_items, minimum=1)
    exponents = {"source": source_exponent, "user": user_exponent, "target": target_exponent}
    for name, exponent in exponents.items():
        if not 0 <= exponent <= 2:
            raise ValueError(f"{name}_exponent must be from 0 to 2; got {exponent!r}")
    source = _read_pairs("pairs", pairs)
    target = source if targets is None else _read_pairs("targets", targets)
    shape = num_users, num_items = source.num_rows, source.num_columns
    if (target_shape := (target.num_rows, target.num_columns)) != shape:
        raise ValueError(f"targets has shape {target_shape}, but pairs has {shape}")

    user_degrees = target.indptr.diff()
    user_weights = _raise_to_power(user_degrees + 1, -user_exponent)
    user_weights *= user_degrees.maximum(source.indptr.diff()) <= max_user_items
    transposed = scipy.sparse.csr_array(
        (user_weights.repeat_interleave(source.indptr.diff()), source.indices, source.indptr), shape
    ).tocsc()
    indptr, indices, values = map(
        torch.from_numpy, (transposed.indptr, transposed.indices, transposed.data)
    )
    left = Csr(indptr.long(), indices.int(), values, num_users)
    row_scales = _raise_to_power(indptr.diff() + 1, -source_exponent)
    target_degrees = target.indices.bincount(minlength=num_items)
    column_scales = _raise_to_power(target_degrees + TARGET_DEGREE_OFFSET, -target_exponent)
    items = torch.arange(num_items, device="cpu")
    diagonal = Csr.from_sorted_rows(items, items, (num_items, num_items))

    k = min(k, max(num_items, 1))
    chunk_size, chunks = max(_MAX_CHUNK_ENTRIES // k, 1), []
    for start in range(0, max(num_items, 1), chunk_size):
        left_rows, exclude = (m.slice_rows(start, start + chunk_size) for m in (left, diagonal))
        scores, columns = select_product_top_k(
            left_rows, target, k, exclude, column_scales, backend
        )
        scores *= row_scales[start : start + chunk_size, None]
        keep_mask = columns.numpy() >= 0
        chunk = keep_mask.sum(1), columns.numpy()[keep_mask], scores.numpy()[keep_mask]
        chunks.append(map(torch.from_numpy, chunk))
    lengths, columns, scores = map(torch.cat, zip(*chunks, strict=True))
    return Csr(torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), columns, scores, num_items)


def walk_scores(
    neighbors: Csr, pairs: Pairs | Sequence[Any], items: Tensor, *, backend: str = "auto"
) -> Tensor:
    """Return walk[u, v] = Σ_{i in u's items} neighbors[i, v] / (d_u + 1) for the given items.

    Args:
        neighbors: from `item_neighbors`.
        pairs: the items of a batch of B users, such as `pairs[users]`.
        items: (B, n) item indices.

    Returns:
        (B, n) float32 on the CPU.
    """
    starts = _read_walk_starts(neighbors, pairs)
    checks.check_indices("items", items := torch.as_tensor(items, device="cpu"))
    if items.dim() != 2 or len(items) != starts.num_rows:
        raise ValueError(f"items must have shape ({starts.num_rows}, n); got {tuple(items.shape)}")
    if len(invalid := items[(items.long() < 0) | (items.long() >= neighbors.num_columns)]):
        raise IndexError(f"items has {invalid[0]}, expected 0 <= index < {neighbors.num_columns}")
    indptr = torch.arange(len(items) + 1, device="cpu") * items.shape[1]
    pattern = Csr(indptr, items.int().flatten().contiguous(), None, neighbors.num_columns)
    return sample_product(starts, neighbors, pattern, backend).view(items.shape)


def walk_top_k(
    neighbors: Csr,
    pairs: Pairs | Sequence[Any],
    k: int,
    *,
    exclude: Pairs | Sequence[Any] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return each user's `k` items with the highest positive `walk_scores`, outside `exclude`.

    Items that tie across the k-th rank are all dropped.

    Returns:
        (B, k) float32 scores padded with -inf, and int64 items padded with -1, on the CPU.
    """
    k, starts = checks.check_integer("k", k, minimum=1), _read_walk_starts(neighbors, pairs)
    excluded = Csr(torch.zeros_like(starts.indptr), starts.indices, None, starts.num_columns)
    if exclude is not None:
        excluded = _read_pairs("exclude", exclude)
    shape, excluded_shape = ((m.num_rows, m.num_columns) for m in (starts, excluded))
    if excluded_shape != shape:
        raise ValueError(f"exclude has shape {excluded_shape}, but pairs has {shape}")
    scores, items = select_product_top_k(starts, neighbors, k, excluded, None, backend)
    return scores, items.long()


def normalize_walk_starts(starts: Csr) -> Csr:
    """Return the binary matrix `starts` with each row divided by its length + 1."""
    degrees = starts.indptr.diff()
    return replace(starts, values=(degrees + 1).float().reciprocal().repeat_interleave(degrees))


def _raise_to_power(counts: Tensor, exponent: float) -> Tensor:
    # In float64, because torch's vector and scalar float32 loops round equal counts differently.
    return counts.double().pow(exponent).float()


def _read_pairs(name: str, pairs: Pairs | Sequence[Any]) -> Csr:
    if not isinstance(pairs, Pairs):
        pairs = Pairs._from_matrices(name, pairs)
    matrix = Csr.from_pairs(pairs, name)
    if (
        len(matrix.indices)
        and not 0 <= matrix.indices.min() <= matrix.indices.max() < pairs.num_items
    ):
        raise IndexError(f"{name} has item indices that are out of range")
    return matrix


def _read_walk_starts(neighbors: Csr, pairs: Pairs | Sequence[Any]) -> Csr:
    if not isinstance(neighbors, Csr):
        raise TypeError(f"neighbors must come from item_neighbors; got {type(neighbors).__name__}")
    starts = _read_pairs("pairs", pairs)
    if starts.num_columns != neighbors.num_rows:
        raise ValueError(f"pairs has {starts.num_columns} items; neighbors {neighbors.num_rows}")
    return normalize_walk_starts(starts)
