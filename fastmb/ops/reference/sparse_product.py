"""The definition of the sparse product's selections, one dense row at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.ops.csr import Csr


def select_product_top_k(
    left: Csr, right: Csr, k: int, exclude: Csr, column_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    columns = left.indices.new_full((left.num_rows, k), -1)
    scores = torch.full_like(columns, -torch.inf, dtype=torch.float32)
    for row in range(left.num_rows):
        sums = _compute_row(left, right, row)
        sums[exclude.indices[_get_entries(exclude, row)]] = 0
        sums = (sums if column_scales is None else sums * column_scales).float()
        values, order = F.pad(sums, (0, k + 1)).sort(descending=True, stable=True)
        count = int((values > values[k]).sum())
        scores[row, :count], columns[row, :count] = values[:count], order[:count]
    return scores, columns


def sample_product(left: Csr, right: Csr, pattern: Csr) -> Tensor:
    output = torch.zeros_like(pattern.indices, dtype=torch.float32)
    for row in range(left.num_rows):
        entries = _get_entries(pattern, row)
        output[entries] = _compute_row(left, right, row)[pattern.indices[entries]]
    return output


def find_largest_terms(left: Csr, right: Csr, pattern: Csr) -> Tensor:
    output = torch.full_like(pattern.indices, -1)
    for row in range(left.num_rows):
        middles, columns, terms = _list_terms(left, right, row)
        terms = terms.float()
        maxima = terms.new_zeros(right.num_columns).scatter_reduce_(0, columns, terms, "amax")
        is_largest = (terms == maxima[columns]) & (terms > 0)
        largest = middles.new_full((right.num_columns,), -1).scatter_reduce_(
            0, columns[is_largest], middles[is_largest], "amin", include_self=False
        )
        entries = _get_entries(pattern, row)
        output[entries] = largest[pattern.indices[entries]]
    return output


def _get_entries(matrix: Csr, row: int) -> slice:
    return slice(*matrix.indptr[row : row + 2].tolist())


def _list_terms(left: Csr, right: Csr, row: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return m, c and the float64 left[row, m] × right[m, c] of each term of `row`."""
    left_entries = _get_entries(left, row)
    middles = left.indices[left_entries].long()
    lengths = right.indptr[middles + 1] - right.indptr[middles]
    owners = torch.repeat_interleave(lengths)
    offsets = right.indptr[middles + 1] - lengths.cumsum(0)
    right_entries = offsets[owners] + torch.arange(len(owners), device="cpu")
    terms = torch.ones_like(owners, dtype=torch.float64)
    if left.values is not None:
        terms *= left.values[left_entries][owners]
    if right.values is not None:
        terms *= right.values[right_entries]
    return middles[owners], right.indices[right_entries].long(), terms


def _compute_row(left: Csr, right: Csr, row: int) -> Tensor:
    _, columns, terms = _list_terms(left, right, row)
    return terms.new_zeros(right.num_columns).index_add_(0, columns, terms)
