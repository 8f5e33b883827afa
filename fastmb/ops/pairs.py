"""The observed user-item pairs of all behaviours, in the one layout that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmb.kernels.arguments import PAIR_DTYPES, PairArrays
from fastmb.ops import edges
from fastmb.ops.checks import check_device, convert_indices

MAX_BEHAVIORS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """The observed (user, item) pairs of all behaviours.

    One CSR matrix with sorted rows, whose entries are bit masks (bit k: behaviour k), and the rows
    that are selected. Build it once with `from_matrices` or `from_edges`. Then `pairs[users]`
    selects a batch without copying the matrix or synchronizing the device.

    Attributes:
        indptr: (num_users + 1,) int64 row pointer.
        indices: (num_entries,) int32 item indices.
        masks: (num_entries,) int16 behaviour masks.
        rows: (B,) int64, the CSR row of each selected user.
    """

    indptr: Tensor
    indices: Tensor
    masks: Tensor
    rows: Tensor
    num_items: int
    num_behaviors: int
    selects_all_rows: bool = False  # `rows` is every user, in order

    @classmethod
    def from_matrices(cls, matrices: Sequence[Any]) -> "Pairs":
        """From one users × items sparse matrix (SciPy or torch) per behaviour.

        Any non-zero entry counts as one observation.
        """
        return cls._from_matrices("matrices", matrices)

    @classmethod
    def from_edges(cls, edge_indices: Sequence[Any], *, num_users: int, num_items: int) -> "Pairs":
        """From one (2, E) array of user and item indices per behaviour."""
        shape = (num_users, num_items)
        edge_lists = [
            edges.read_edge_index(f"edge_indices[{k}]", index, shape)
            for k, index in enumerate(edge_indices)
        ]
        return cls._merge_edges("edge_indices", edge_lists)

    @classmethod
    def _from_matrices(cls, name: str, matrices: Sequence[Any]) -> "Pairs":
        if not isinstance(matrices, list | tuple):
            raise TypeError(
                f"{name} must be a list of sparse matrices, one per behaviour; "
                f"got {type(matrices).__name__}"
            )
        return cls._merge_edges(
            name, [edges.read_matrix(f"{name}[{k}]", m) for k, m in enumerate(matrices)]
        )

    @classmethod
    def _merge_edges(cls, name: str, edge_lists: list[edges.Edges]) -> "Pairs":
        if not 1 <= len(edge_lists) <= MAX_BEHAVIORS:
            raise ValueError(
                f"{name} must have 1 to {MAX_BEHAVIORS} behaviours; got {len(edge_lists)}"
            )
        shape = edge_lists[0].shape
        for k, edge_list in enumerate(edge_lists):
            if edge_list.shape != shape:
                raise ValueError(
                    f"{name}[{k}] has shape {edge_list.shape}, but {name}[0] has {shape}"
                )
        if shape[0] * shape[1] * MAX_BEHAVIORS >= 2**63:
            raise ValueError(f"{name} has shape {shape}; num_users × num_items must be below 2^59")
        keys = [
            (e.users * shape[1] + e.items) * MAX_BEHAVIORS + k for k, e in enumerate(edge_lists)
        ]
        return cls.from_keys(np.concatenate(keys), shape, len(edge_lists))

    @classmethod
    def from_keys(cls, keys: np.ndarray, shape: tuple[int, int], num_behaviors: int) -> "Pairs":
        """From trusted int64 keys, (user × items + item) × 16 + behaviour, which it overwrites."""
        keys.sort()
        bits = np.left_shift(1, keys.astype(np.uint8) & MAX_BEHAVIORS - 1, dtype=np.uint16)
        keys //= MAX_BEHAVIORS
        is_first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        masks, keys, duplicate_indices = bits[is_first], keys[is_first], np.flatnonzero(~is_first)
        np.bitwise_or.at(
            masks,
            duplicate_indices - np.arange(1, len(duplicate_indices) + 1),
            bits[duplicate_indices],
        )
        indptr = np.searchsorted(keys, np.arange(shape[0] + 1) * shape[1])
        keys %= max(shape[1], 1)
        csr = [torch.from_numpy(a) for a in (indptr, keys.astype(np.int32), masks.view(np.int16))]
        return cls.from_csr(csr[0], csr[1], csr[2], shape[1], num_behaviors)

    @classmethod
    def from_csr(
        cls, indptr: Tensor, indices: Tensor, masks: Tensor, num_items: int, num_behaviors: int
    ) -> "Pairs":
        """From arrays that are already in this layout, selecting every user."""
        rows = torch.arange(len(indptr) - 1, device=indptr.device)
        return cls(indptr, indices, masks, rows, num_items, num_behaviors, selects_all_rows=True)

    @property
    def arrays(self) -> PairArrays:
        return PairArrays(self.indptr, self.indices, self.masks, self.rows)

    @property
    def device(self) -> torch.device:
        return self.indptr.device

    @property
    def shape(self) -> tuple[int, int]:
        """(selected users, items)"""
        return self.rows.shape[0], self.num_items

    def get_row_indices(self) -> Tensor:
        """(num_entries,) int64: the CSR row of each entry of `indices`, regardless of `rows`."""
        return torch.repeat_interleave(self.indptr.diff())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Check the layout when unpickled. The ops check the indices of the rows that they read."""
        self.__dict__.update(state)
        _check_layout("the loaded Pairs", self)

    def __len__(self) -> int:
        return self.rows.shape[0]

    def __repr__(self) -> str:
        return (
            f"Pairs({len(self)} users, {self.num_items} items, "
            f"{self.num_behaviors} behaviours, {self.device})"
        )

    def __getitem__(self, users: Tensor | np.ndarray | Sequence[int] | slice) -> "Pairs":
        """The pairs of a batch of users, in the order given. The ops check the indices' range."""
        if isinstance(users, slice):
            rows = self.rows[users]
        else:
            rows = convert_indices("users", users)
            if rows.dim() != 1:
                raise ValueError(f"users must have one dimension; got shape {tuple(rows.shape)}")
            rows = rows.to(self.device, non_blocking=self.indptr.is_cuda)
            if not self.selects_all_rows:
                rows = self.rows.index_select(0, rows)
        return Pairs(
            self.indptr, self.indices, self.masks, rows, self.num_items, self.num_behaviors
        )

    def to(self, device: torch.device | str | int) -> "Pairs":
        indptr, indices, masks, rows = (array.to(device) for array in self.arrays)
        return Pairs(
            indptr, indices, masks, rows, self.num_items, self.num_behaviors, self.selects_all_rows
        )

    def only(self, *behaviors: int) -> "Pairs":
        """A copy restricted to these behaviours, numbered in the order given; -1 is the last."""
        count = self.num_behaviors
        if not 1 <= len(behaviors) <= MAX_BEHAVIORS or not all(
            -count <= k < count for k in behaviors
        ):
            raise IndexError(
                f"behaviors must be 1 to {MAX_BEHAVIORS} indices from {-count} to {count - 1}; "
                f"got {behaviors}"
            )
        masks = torch.zeros_like(self.masks)
        for new_bit, old_bit in enumerate(behaviors):
            masks |= (self.masks >> old_bit % count & 1) << new_bit
        return self._filter_entries(masks, self.indices, masks, self.num_items, len(behaviors))

    def shard(self, rank: int, world_size: int) -> "Pairs":
        """A copy restricted to the items `rank::world_size`, numbered from 0."""
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to world_size − 1; got {rank} of {world_size}")
        local_mask = self.indices % world_size == rank
        local_item_count = len(range(rank, self.num_items, world_size))
        return self._filter_entries(
            local_mask, self.indices // world_size, self.masks, local_item_count, self.num_behaviors
        )

    def _filter_entries(
        self, keep_mask: Tensor, indices: Tensor, masks: Tensor, num_items: int, num_behaviors: int
    ) -> "Pairs":
        entry_indices = keep_mask.nonzero().squeeze(1)
        arrays = (
            torch.searchsorted(entry_indices, self.indptr),
            indices[entry_indices],
            masks[entry_indices],
            self.rows,
        )
        return Pairs(*arrays, num_items, num_behaviors, self.selects_all_rows)


torch.serialization.add_safe_globals([Pairs])


def _check_layout(name: str, pairs: Pairs) -> None:
    """Check the dtypes, devices and shapes of the arrays of `pairs`, without reading them."""
    arrays, device = (pairs.indptr, pairs.indices, pairs.masks, pairs.rows), pairs.indptr.device
    for array, dtype in zip(arrays, PAIR_DTYPES, strict=True):
        if array.dtype != dtype or array.ndim != 1:
            raise TypeError(
                f"{name} has a {array.ndim}-D {array.dtype} array, expected 1-D {dtype}; "
                "build it with from_matrices or from_edges"
            )
        if array.device != device:
            raise ValueError(f"{name} has arrays on both {device} and {array.device}")
    if pairs.masks.shape != pairs.indices.shape or not 1 <= pairs.num_behaviors <= MAX_BEHAVIORS:
        raise ValueError(
            f"{name} is malformed: {len(pairs.masks)} masks, {len(pairs.indices)} indices, "
            f"num_behaviors={pairs.num_behaviors}; build it with from_matrices or from_edges"
        )


def validate_pairs(
    name: str, pairs: Pairs | Sequence[Any], user_emb: Tensor, num_items: int
) -> Pairs:
    """Convert the argument `name` to `Pairs`, and check its device, dtypes and shape."""
    if not isinstance(pairs, Pairs):
        if not isinstance(pairs, list | tuple):
            raise TypeError(f"{name} must be Pairs or a list of sparse matrices; got {type(pairs)}")
        pairs = Pairs._from_matrices(name, pairs).to(user_emb.device)
    check_device(name, pairs.indptr.device, user_emb)
    _check_layout(name, pairs)
    if pairs.num_items != num_items or pairs.rows.shape[0] != user_emb.shape[0]:
        raise ValueError(
            f"{name} covers {len(pairs)} users and {pairs.num_items} items, but the batch "
            f"has {user_emb.shape[0]} and {num_items}; select a batch with pairs[users]"
        )
    return pairs
