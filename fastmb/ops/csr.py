"""`Csr`: the sparse matrix that the sparse product reads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastmb.ops.pairs import Pairs


@dataclass(frozen=True, eq=False)
class Csr:
    """A CSR matrix on the CPU. The kernels check its indices as they read them.

    Attributes:
        indptr: (num_rows + 1,) int64 row pointer.
        indices: (num_entries,) int32 column indices, in any order within a row.
        values: (num_entries,) float32, or None if every value is 1.
    """

    indptr: Tensor
    indices: Tensor
    values: Tensor | None
    num_columns: int

    def __post_init__(self) -> None:
        dtypes = {"indptr": torch.int64, "indices": torch.int32, "values": torch.float32}
        for name, dtype in dtypes.items():
            array = getattr(self, name)
            if array is not None and not (
                array.dtype == dtype and array.dim() == 1 and array.is_cpu and array.is_contiguous()
            ):
                raise TypeError(
                    f"{name} must be a contiguous 1-D {dtype} CPU tensor; got {array.dtype} "
                    f"with shape {tuple(array.shape)} on {array.device}"
                )
        if self.values is not None and self.values.shape != self.indices.shape:
            raise ValueError(f"values has {len(self.values)} entries; indices {len(self.indices)}")
        if not len(self.indptr) or not 0 <= self.num_columns < 2**31:
            raise ValueError(f"the shape ({self.num_rows}, {self.num_columns}) is invalid")

    @classmethod
    def from_sorted_rows(cls, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> "Csr":
        """From the (num_entries,) ascending int64 `rows` and their `columns`, with values of 1."""
        indptr = torch.searchsorted(rows, torch.arange(shape[0] + 1, device="cpu"))
        return cls(indptr, columns.int().contiguous(), None, shape[1])

    @classmethod
    def from_pairs(cls, pairs: Pairs, argument_name: str) -> "Csr":
        """The binary matrix of the selected users of `pairs`, over all behaviours."""
        rows, entries = pairs.arrays.get_entry_indices(argument_name)
        return cls.from_sorted_rows(rows.cpu(), pairs.indices[entries].cpu(), pairs.shape)

    @property
    def num_rows(self) -> int:
        return self.indptr.shape[0] - 1

    def slice_rows(self, start: int, stop: int) -> "Csr":
        """Return the rows from `start` to `stop`, sharing `indices` and `values`."""
        return replace(self, indptr=self.indptr[start : stop + 1])


torch.serialization.add_safe_globals([Csr])
