"""The tuples that every backend receives. This module does not import Triton."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

PAIR_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int64)


class PairArrays(NamedTuple):
    """The tensors of a `Pairs`: a CSR matrix of behaviour masks, and the rows of a batch."""

    indptr: Tensor
    indices: Tensor
    masks: Tensor
    rows: Tensor

    @classmethod
    def empty(cls, batch_size: int, device: torch.device) -> "PairArrays":
        """No pairs: every user selects the one empty row."""
        sizes = zip((2, 0, 0, batch_size), PAIR_DTYPES, strict=True)
        return cls(*[torch.zeros(size, dtype=dtype, device=device) for size, dtype in sizes])

    @classmethod
    def make_contiguous(
        cls, indptr: Tensor, indices: Tensor, masks: Tensor, rows: Tensor
    ) -> "PairArrays":
        return cls(indptr.contiguous(), indices.contiguous(), masks.contiguous(), rows.contiguous())

    def get_entry_indices(self, name: str) -> tuple[Tensor, Tensor]:
        """For each pair of the selected users: the user's index in the batch, and the pair's
        index in `indices` and `masks`. Synchronizes on a GPU. Errors name the argument `name`."""
        indptr, rows = self.indptr, self.rows
        if len(invalid_rows := rows[(rows < 0) | (rows >= len(indptr) - 1)]):
            raise IndexError(
                f"{name} selects user {invalid_rows[0]}, but has {len(indptr) - 1} users"
            )
        start, end = indptr[rows], indptr[rows + 1]
        if ((start < 0) | (start > end) | (end > len(self.indices))).any():
            raise ValueError(f"{name} has a malformed row pointer")
        user = torch.repeat_interleave(end - start)
        shift = end - (end - start).cumsum(0)
        return user, torch.arange(len(user), device=user.device) + shift[user]


class LossOperand(NamedTuple):
    """The users' or the items' inputs to the loss, and their gradients (None: not computed)."""

    emb: Any  # a tensor, or None if the scores are supplied
    bounds: Tensor
    emb_grad: Tensor | None
    bounds_grad: Tensor | None


class LossOptions(NamedTuple):
    behavior_weights: list[float]
    alpha: float
    negative_weight: float
    penalty: str
    hinge: bool
    clamp_scores: bool


class LossProblem(NamedTuple):
    """The gradients are those of `scale` × Σ_u `row_weights`[u] × loss[u]."""

    users: LossOperand
    items: LossOperand
    positives: PairArrays
    options: LossOptions
    row_weights: Tensor | None  # None: all 1
    scale: float
    loss: Tensor  # (B,), or a scalar for `scale` × the sum
    nan_flag: Tensor  # a scalar: NaN if the loss is not finite, else 0


class SoftmaxProblem(NamedTuple):
    """The gradients (None: not computed) are those of `scale` × Σ_i `row_weights`[i] × loss[i]."""

    queries: Tensor
    keys: Tensor
    targets: Tensor | None  # None: loss[i] is the log-sum-exp alone
    row_weights: Tensor | None  # None: all 1
    queries_grad: Tensor | None
    keys_grad: Tensor | None
    loss: Tensor  # (B,), or a scalar for `scale` × the sum
    nan_flag: Tensor  # a scalar: NaN if the loss is not finite, else 0
    inverse_temperature: float
    scale: float


class AdagradUpdate(NamedTuple):
    value: Tensor
    second_moment: Tensor
    grad: Tensor
    rows: Tensor | None  # the rows of `value` that `grad` holds; None: all
    learning_rate: float


class GraphArrays(NamedTuple):
    """The normalised adjacency matrix as CSR: users' rows hold items, then items' rows users."""

    indptr: Tensor
    indices: Tensor
    values: Tensor
    # The CUDA kernels' division of the rows; see csrc/cuda/tasks.cuh.
    tasks: Tensor  # (block count, tasks per block, 2): each `Task` as two int64
    long_blocks: Tensor
