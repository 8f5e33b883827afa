"""One behaviour's user-item graph, in the layout that the propagation kernels read."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastmb.kernels.arguments import GraphArrays
from fastmb.ops.graph_source import argsort_stable, read_distinct_edges, read_weights
from fastmb.ops.graph_tasks import build_tasks
from fastmb.ops.normalize_edges import normalize_edges
from fastmb.ops.reference import propagate as reference

_ENTRY_ARRAYS = ("normalized_values", "edge_ids", "reverse_entries")


class BipartiteGraph(nn.Module):
    """An undirected graph of users and items, normalised as in LightGCN.

    It follows `.to(device)`, keeps its precision under `.half()` and its edges under `.to_empty()`,
    and adds nothing to `state_dict`. A repeated edge counts once, but its weights add up.

    Args:
        source: a users × items sparse matrix (SciPy or torch), or a (2, E) edge index. That may
            hold users in one row and items in the other or, as in PyG's `LightGCN`, every edge in
            both directions with the items numbered after the users.
        num_users, num_items: required with an edge index.
        weighted: whether the matrix's values, which must not be negative, are the edges' weights.
            If False, every non-zero value is 1.

    Attributes:
        num_edges: the edge count of `source`, and so the length of `propagate`'s `edge_weight`.
    """

    indptr: Tensor
    indices: Tensor
    normalized_values: Tensor
    edge_ids: Tensor  # each entry's index in `edge_weight`
    reverse_entries: Tensor  # each entry's counterpart in the other direction
    tasks: Tensor
    long_blocks: Tensor
    source_weights: Tensor | None  # the source's values, if weighted
    # A CSR with a row of indices in `edge_weight` for each repeated edge, if there is one.
    repeat_indptr: Tensor | None
    repeated_ids: Tensor | None

    def __init__(
        self,
        source: Any,
        *,
        num_users: int | None = None,
        num_items: int | None = None,
        weighted: bool = False,
    ) -> None:
        super().__init__()
        edges = read_distinct_edges(source, num_users, num_items)
        self.num_users, self.num_items = edges.shape
        self.num_edges, self._has_both_directions = edges.id_count, len(edges.first_ids) == 2

        users, items, edge_count = edges.users, edges.items, len(edges.users)
        index_dtype = np.min_scalar_type(-max(self.num_edges, 2 * edge_count, 2**31))
        item_order = argsort_stable(items)
        reverse_entries = np.empty(2 * edge_count, index_dtype)
        reverse_entries[item_order] = np.arange(edge_count, 2 * edge_count)
        reverse_entries[edge_count:] = item_order
        degrees = [np.bincount(users, minlength=self.num_users)]
        degrees.append(np.bincount(items, minlength=self.num_items))
        indptr = np.concatenate([[0], *degrees]).cumsum()
        values = (1 / np.sqrt(degrees[0][users] * degrees[1][items])).astype(np.float32)
        tasks, long_blocks = build_tasks(indptr, self.num_users)
        has_repeats = len(edges.repeated_ids) > 0
        for name, array in {
            "indptr": indptr,
            "indices": np.concatenate([items, users[item_order]], dtype=np.int32),
            "normalized_values": np.concatenate([values, values[item_order]]),
            "source_weights": read_weights(source) if weighted else None,
            # A user's row holds the edges from item to user.
            "edge_ids": np.concatenate(
                [edges.first_ids[-1], edges.first_ids[0][item_order]], dtype=index_dtype
            ),
            "reverse_entries": reverse_entries,
            "tasks": tasks,
            "long_blocks": long_blocks,
            "repeat_indptr": np.append(0, edges.repeat_counts).cumsum() if has_repeats else None,
            "repeated_ids": edges.repeated_ids if has_repeats else None,
        }.items():
            # Not buffers: DistributedDataParallel would broadcast those in every step, and
            # AveragedModel(use_buffers=True) would round them.
            setattr(self, name, None if array is None else torch.from_numpy(array))
        if weighted:
            self.normalized_values = self.get_arrays(torch.float64).values.float()
        self._host_arrays: dict[str, Tensor] = {}  # the contents while on the meta device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Take only the device from `fn`. No `state_dict` restores the arrays, so their contents
        must survive `to_empty`, `type` and the meta device."""
        device = fn(self.indptr.new_empty(0)).device
        arrays = self._get_stored_arrays()
        is_meta = device.type == "meta"
        self._host_arrays = {name: array.cpu() for name, array in arrays.items()} if is_meta else {}
        for name, array in arrays.items():
            setattr(self, name, array.to(device))
        return self

    def _get_stored_arrays(self) -> dict[str, Tensor]:
        """The tensor attributes by name, from the host while the graph is on the meta device."""
        return self._host_arrays or {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}

    @property
    def edge_index(self) -> Tensor:
        """(2, 2E): the source and the target of each direction of each distinct edge, with the
        items numbered after the users, sorted by target and then by source. It is the order of
        every per-edge tensor of `spmm`, `edge_dot` and `edge_softmax`. Each access computes it."""
        targets = reference.get_targets(self.indptr, self.indices.shape[0])
        return torch.stack([reference.get_sources(self.indices, self.num_users), targets])

    @property
    def values(self) -> Tensor:
        """(2E,): a float32 copy of the normalised entries, in the order of `edge_index`."""
        return self.normalized_values.clone()

    def get_arrays(
        self, dtype: torch.dtype, edge_weight: Tensor | None = None, backend: str = "auto"
    ) -> GraphArrays:
        """The matrix with values of type `dtype`: weight ÷ √(the endpoints' weighted degrees)."""
        indptr, indices, tasks = self.indptr, self.indices, self.tasks
        if edge_weight is None and dtype == torch.float32:
            values = self.normalized_values
        else:
            arguments = (indptr, indices, self.edge_ids, tasks, self.num_users, backend)
            values = normalize_edges(self._compute_weights(dtype, edge_weight), *arguments)
        return GraphArrays(indptr, indices, values, tasks, self.long_blocks)

    def _compute_weights(self, dtype: torch.dtype, edge_weight: Tensor | None) -> Tensor:
        """`edge_weight` × the source's values, with a repeated edge's sum at its first index."""
        weights = None if edge_weight is None else edge_weight.to(dtype)
        if self.source_weights is not None:
            source_weights = self.source_weights.to(dtype)
            weights = source_weights if weights is None else weights * source_weights
        if weights is None:
            return self.indptr.new_ones(self.num_edges, dtype=dtype)
        if self.repeat_indptr is None or self.repeated_ids is None:
            return weights
        sums = reference.reduce_rows(self.repeat_indptr, weights[self.repeated_ids], "sum")
        return weights.index_copy(0, self.repeated_ids[self.repeat_indptr[:-1]], sums)

    def get_reverse_entries(self, edge_weight: Tensor | None) -> Tensor | None:
        """`reverse_entries`, or None if the matrix is symmetric under `edge_weight`."""
        is_directed = self._has_both_directions and edge_weight is not None
        return self.reverse_entries if is_directed else None

    def get_edge_index(self) -> Tensor:
        """The distinct edges as (2, E) user and item indices, sorted."""
        edge_count = self.indices.shape[0] // 2
        users = reference.get_targets(self.indptr[: self.num_users + 1], edge_count)
        return torch.stack([users, self.indices[:edge_count].long()])

    def extra_repr(self) -> str:
        return f"{self.num_users} users, {self.num_items} items, {len(self.indices) // 2} edges"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Check the indices when unpickled, since the CUDA kernels do not."""
        super().__setstate__(state)
        arrays = self._get_stored_arrays()
        indptr, indices = arrays["indptr"].cpu(), arrays["indices"].cpu()
        sides = zip(indices.tensor_split(2), (self.num_items, self.num_users), strict=True)
        limits = [*sides, (arrays["edge_ids"], self.num_edges)]
        limits += [(arrays["reverse_entries"], len(indices))]
        is_valid = (
            indptr.shape == (self.num_users + self.num_items + 1,)
            and indptr[[0, self.num_users, -1]].tolist() == [0, len(indices) / 2, len(indices)]
            and (indptr.diff() >= 0).all()
            and all(arrays[name].shape == indices.shape for name in _ENTRY_ARRAYS)
            and all(((array >= 0) & (array < limit)).all() for array, limit in limits)
        )
        if not is_valid:
            raise ValueError("the loaded BipartiteGraph has indices that are out of range")
        task_tables = build_tasks(indptr.numpy(), self.num_users)
        for name, array in zip(("tasks", "long_blocks"), task_tables, strict=True):
            setattr(self, name, torch.from_numpy(array).to(self.indptr.device))


torch.serialization.add_safe_globals([BipartiteGraph])
