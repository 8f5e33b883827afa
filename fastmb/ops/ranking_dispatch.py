"""Registers `top_k`, `rank_of` and `score_pairs` with torch, and runs them on a backend."""

from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import PairArrays
from fastmb.ops import backends, numerics
from fastmb.ops.reference import ranking as reference
from fastmb.ops.registration import register_constant_op


def _top_k_impl(
    user_emb: Tensor,
    item_emb: Tensor,
    indptr: Tensor,
    indices: Tensor,
    masks: Tensor,
    rows: Tensor,
    k: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    backend, user_emb, item_emb = _prepare_operands(backend, user_emb, item_emb)
    exclude = PairArrays.make_contiguous(indptr, indices, masks, rows)
    scores, items = _top_k_fake(user_emb, item_emb, k, backend)
    nan_flag = _run_backend(backend, "top_k", user_emb, item_emb, exclude, scores, items)
    return scores if nan_flag is None else scores.add_(nan_flag), items


def _top_k_fake(user_emb: Tensor, item_emb: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape, dtype = (user_emb.shape[0], args[-2]), numerics.get_compute_dtype(user_emb, item_emb)
    return user_emb.new_empty(*shape, dtype=dtype), user_emb.new_empty(*shape, dtype=torch.int64)


def _rank_of_impl(
    user_emb: Tensor,
    item_emb: Tensor,
    indptr: Tensor,
    indices: Tensor,
    masks: Tensor,
    rows: Tensor,
    targets: Tensor,
    backend: str,
) -> Tensor:
    backend, user_emb, item_emb = _prepare_operands(backend, user_emb, item_emb)
    exclude = PairArrays.make_contiguous(indptr, indices, masks, rows)
    targets, num_items = targets.contiguous(), item_emb.shape[0]
    _check_index_range(backend, "targets", targets, -1, num_items, "item")
    ranks = torch.empty_like(targets)
    nan_flag = _run_backend(backend, "rank_of", user_emb, item_emb, exclude, targets, ranks)
    if nan_flag is not None:
        # A GPU cannot raise without a sync, so invalid inputs get rank num_items + 1.
        is_invalid = _find_out_of_range(targets, -1, num_items) | nan_flag.isnan()
        ranks.masked_fill_(is_invalid, num_items + 1).masked_fill_(targets == -1, -1)
    return ranks


def _rank_of_fake(*args: Any) -> Tensor:
    *_inputs, targets, _backend = args
    return targets.new_empty(targets.shape)


def _score_pairs_impl(
    user_emb: Tensor, item_emb: Tensor, users: Tensor, items: Tensor, backend: str
) -> Tensor:
    backend, user_emb, item_emb = _prepare_operands(backend, user_emb, item_emb)
    users, items = users.contiguous(), items.contiguous()
    _check_index_range(backend, "users", users, 0, user_emb.shape[0], "user")
    _check_index_range(backend, "items", items, 0, item_emb.shape[0], "item")
    scores = _score_pairs_fake(user_emb, item_emb, users)
    if backend == "reference":  # only the selected rows need to be finite
        reference.score_pairs(user_emb, item_emb, users, items, scores)
        if scores.is_cpu and not scores.isfinite().all():
            raise _make_non_finite_error(user_emb, item_emb)
    else:
        _run_backend(backend, "score_pairs", user_emb, item_emb, users, items, scores)
    return scores


def _score_pairs_fake(user_emb: Tensor, item_emb: Tensor, users: Tensor, *_: Any) -> Tensor:
    return user_emb.new_empty(users.shape, dtype=numerics.get_compute_dtype(user_emb, item_emb))


def _prepare_operands(
    backend: str, user_emb: Tensor, item_emb: Tensor
) -> tuple[str, Tensor, Tensor]:
    """The resolved `backend`, and the embeddings in the dtype and layout that it reads."""
    dtype = numerics.get_compute_dtype(user_emb, item_emb)
    backend = backends.choose(backend, user_emb, dtype, "triton")
    return backend, *numerics.cast_operands(user_emb, item_emb, dtype, backend == "triton")


def _find_out_of_range(indices: Tensor, minimum: int, row_count: int) -> Tensor:
    return (indices < minimum) | (indices >= row_count)


def _check_index_range(
    backend: str, name: str, indices: Tensor, minimum: int, row_count: int, axis_name: str
) -> None:
    """The C++ kernels check their own indices, and a GPU cannot raise without a sync."""
    if backend in backends.CPU_BACKENDS or not indices.is_cpu:
        return
    if len(invalid := indices[_find_out_of_range(indices, minimum, row_count)]):
        raise IndexError(
            f"{name} has {axis_name} {invalid[0]}, but there are {row_count} {axis_name}s"
        )


def _run_backend(
    backend: str, op_name: str, user_emb: Tensor, item_emb: Tensor, *args: Any
) -> Tensor | None:
    """Call `op_name` of the resolved `backend`. Non-finite inputs or scores raise ValueError on a
    CPU, and the Triton kernels mark them in their results. The reference returns a NaN flag."""
    if backend == "triton":
        getattr(backends.load_triton_kernels("ranking"), op_name)(user_emb, item_emb, *args)
        return None
    if backend in backends.CPU_BACKENDS:
        kernel = getattr(backends.load_extension(backend), op_name)
        if not kernel(user_emb, item_emb, *args, torch.get_num_threads()):
            raise _make_non_finite_error(user_emb, item_emb)
        return None
    nan_flag = numerics.compute_nan_flag(user_emb.dtype, user_emb, item_emb)
    nan_flag += getattr(reference, op_name)(user_emb, item_emb, *args)
    if nan_flag.is_cpu and nan_flag.isnan():
        raise _make_non_finite_error(user_emb, item_emb)
    return nan_flag


def _make_non_finite_error(user_emb: Tensor, item_emb: Tensor) -> ValueError:
    for name, embeddings in (("user_emb", user_emb), ("item_emb", item_emb)):
        if not embeddings.isfinite().all():
            return ValueError(f"{name} contains NaN or infinity, so items cannot be ranked")
    return ValueError("user_emb and item_emb are finite, but their scores overflow")


TOP_K = register_constant_op("top_k", _top_k_impl, _top_k_fake)
RANK_OF = register_constant_op("rank_of", _rank_of_impl, _rank_of_fake)
SCORE_PAIRS = register_constant_op("score_pairs", _score_pairs_impl, _score_pairs_fake)
