"""Reads the source of a `BipartiteGraph` as its distinct edges."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fastmb.ops import edges


class DistinctEdges(NamedTuple):
    """Sorted distinct edges. An id is an edge's index in the source, and so in `edge_weight`."""

    users: np.ndarray
    items: np.ndarray
    # For each direction in the source, each edge's first id: user to item, then any item to user.
    first_ids: list[np.ndarray]
    repeated_ids: np.ndarray  # the ids of each edge that occurs more than once in one direction
    repeat_counts: np.ndarray  # the size of each group of `repeated_ids`
    shape: tuple[int, int]
    id_count: int


def read_distinct_edges(source: Any, num_users: int | None, num_items: int | None) -> DistinctEdges:
    directions = _read_directions(source, num_users, num_items)
    shape = directions[0][0].shape
    merged = [_merge_repeats(e.users * shape[1] + e.items, ids) for e, ids in directions]
    keys, first_ids, repeated_ids, repeat_counts = zip(*merged, strict=True)
    if len(keys) == 2 and not np.array_equal(*keys):
        raise ValueError(
            f"source offsets item indices by num_users={num_users}, "
            "so it must contain each edge in both directions"
        )
    users, items = np.divmod(keys[0], shape[1])
    repeats = np.concatenate(repeated_ids), np.concatenate(repeat_counts)
    id_count = sum(len(ids) for _, ids in directions)
    return DistinctEdges(users, items, list(first_ids), *repeats, shape, id_count)


def read_weights(source: Any) -> np.ndarray:
    """The float64 value of each id of the matrix `source`."""
    if not edges.is_sparse_matrix(source):
        raise TypeError(
            f"weighted=True requires a sparse matrix as source; got {type(source).__name__}. "
            "Pass the weights of an edge index to propagate as edge_weight"
        )
    values = edges.read_entries("source", source)[2]
    if np.iscomplexobj(values):
        raise TypeError(f"source must have real values if weighted=True; got {values.dtype}")
    weights = values.astype(np.float64)
    if len(invalid := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise ValueError(
            f"source must have finite, non-negative values if weighted=True; got {invalid[0]}"
        )
    return weights


def argsort_stable(keys: np.ndarray) -> np.ndarray:
    """torch sorts integer `keys` by radix, several times faster than NumPy's merge sort."""
    return torch.from_numpy(keys).argsort(stable=True).numpy()


def _read_directions(
    source: Any, num_users: int | None, num_items: int | None
) -> list[tuple[edges.Edges, np.ndarray]]:
    """The edges and their ids, for each direction that `source` has."""
    if edges.is_sparse_matrix(source):
        source_edges = edges.read_matrix("source", source)
        row_count, column_count = source_edges.shape
        if num_users not in (None, row_count) or num_items not in (None, column_count):
            raise ValueError(
                f"source has shape {source_edges.shape}, "
                f"but (num_users, num_items) is {(num_users, num_items)}"
            )
        return [(source_edges, np.arange(len(source_edges.users)))]
    if num_users is None or num_items is None:
        raise TypeError(
            "source must be a sparse matrix, or an edge index with num_users and num_items; "
            f"got {type(source).__name__}, num_users={num_users}, num_items={num_items}"
        )
    shape, num_nodes = (num_users, num_items), num_users + num_items
    src, dst, _ = edges.read_edge_index("source", source, (num_nodes, num_nodes))
    is_forward = src < num_users
    if is_forward.all() or (is_forward == (dst < num_users)).any():
        try:
            return [(edges.read_edge_index("source", (src, dst), shape), np.arange(len(src)))]
        except IndexError as error:
            raise IndexError(
                f"{error}. If it offsets item indices by num_users={num_users}, it must contain "
                "each edge in both directions, and no self-loop or other edge within one side"
            ) from None
    return [
        (edges.Edges(users[mask], items[mask] - num_users, shape), np.flatnonzero(mask))
        for users, items, mask in ((src, dst, is_forward), (dst, src, ~is_forward))
    ]


def _merge_repeats(keys: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, ...]:
    """The sorted distinct `keys`, then `first_ids`, `repeated_ids` and `repeat_counts`."""
    if (keys[:-1] < keys[1:]).all():  # as in a canonical CSR matrix
        return keys, ids, ids[:0], ids[:0]
    order = argsort_stable(keys)
    keys, ids = keys[order], ids[order]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    counts = np.diff(starts, append=len(keys))
    return keys[starts], ids[starts], ids[np.repeat(counts > 1, counts)], counts[counts > 1]
