"""Selected entries of `left @ right` for two `Csr` matrices, without the product. CPU only."""

import torch
from torch import Tensor

from fastmb.ops import backends
from fastmb.ops.csr import Csr
from fastmb.ops.reference import sparse_product as reference


def select_product_top_k(
    left: Csr,
    right: Csr,
    k: int,
    exclude: Csr,
    column_scales: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return each row's positive entries that exceed its (k + 1)-th largest, in descending order.

    Args:
        exclude: entries that are never selected.
        column_scales: (right.num_columns,) float32 factors of the columns.

    Returns:
        (left.num_rows, k) float32 scores padded with -inf, and int32 columns padded with -1.
    """
    _check_shapes(left, right, exclude)
    if column_scales is not None:
        column_scales = (
            column_scales.to("cpu", torch.float32).expand(right.num_columns).contiguous()
        )
    if (module := backends.load_cpu_module(backend)) is None:
        return reference.select_product_top_k(left, right, k, exclude, column_scales)
    columns = left.indices.new_empty(left.num_rows, k)
    scores = torch.empty_like(columns, dtype=torch.float32)
    module.select_product_top_k(
        left, right, exclude, column_scales, scores, columns, torch.get_num_threads()
    )
    return scores, columns


def sample_product(left: Csr, right: Csr, pattern: Csr, backend: str = "auto") -> Tensor:
    """Return the product at each entry of `pattern`, as (num_entries,) float32."""
    return _reduce_entries("sample_product", torch.float32, left, right, pattern, backend)


def find_largest_terms(left: Csr, right: Csr, pattern: Csr, backend: str = "auto") -> Tensor:
    """For each entry (r, c) of `pattern`, return the m that maximizes left[r, m] × right[m, c],
    or -1 if no term is positive, as (num_entries,) int32."""
    return _reduce_entries("find_largest_terms", torch.int32, left, right, pattern, backend)


def _reduce_entries(
    name: str, dtype: torch.dtype, left: Csr, right: Csr, pattern: Csr, backend: str
) -> Tensor:
    _check_shapes(left, right, pattern)
    if (module := backends.load_cpu_module(backend)) is None:
        return getattr(reference, name)(left, right, pattern)
    output = torch.zeros_like(pattern.indices, dtype=dtype)
    getattr(module, name)(left, right, pattern, output, torch.get_num_threads())
    return output


def _check_shapes(left: Csr, right: Csr, pattern: Csr) -> None:
    shapes = [(matrix.num_rows, matrix.num_columns) for matrix in (left, right, pattern)]
    if left.num_columns != right.num_rows or shapes[2] != (left.num_rows, right.num_columns):
        raise ValueError(f"left, right and the pattern have the incompatible shapes {shapes}")
