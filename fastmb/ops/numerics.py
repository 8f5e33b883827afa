"""The dtype that an op computes in, and its check for non-finite inputs."""

import torch
from torch import Tensor


def get_compute_dtype(*tensors: Tensor) -> torch.dtype:
    """The accumulation dtype: float64 if any input is, else float32."""
    return torch.float64 if torch.float64 in [t.dtype for t in tensors] else torch.float32


def cast_operands(
    user_emb: Tensor, item_emb: Tensor, dtype: torch.dtype, keep_dtype: bool
) -> tuple[Tensor, Tensor]:
    """Contiguous embeddings as `dtype`, unless `keep_dtype` and both have one dtype."""
    if keep_dtype and user_emb.dtype == item_emb.dtype:
        dtype = user_emb.dtype
    if user_emb.dtype != dtype or item_emb.dtype != dtype:
        user_emb, item_emb = user_emb.to(dtype), item_emb.to(dtype)
    return user_emb.contiguous(), item_emb.contiguous()


def compute_nan_flag(dtype: torch.dtype, *tensors: Tensor) -> Tensor:
    """A scalar that is 0, or NaN if any input holds NaN or infinity.

    Hinges and comparisons discard such values, so results have this added to them.
    """
    flag = torch.stack([tensor.sum(dtype=dtype) for tensor in tensors]).sum() * 0
    # A sum is the fastest test, but finite values can overflow it.
    if flag.isnan() and all(tensor.isfinite().all() for tensor in tensors):
        flag.zero_()
    return flag
