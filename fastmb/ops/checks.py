"""Validation of the ops' arguments."""

import numbers
from typing import Any

import torch
from torch import Tensor

from fastmb.settings import MAX_DIM

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_integer(name: str, value: int, minimum: int) -> int:
    if not isinstance(value, (int, numbers.Integral)) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}; got {value!r}")
    return value if isinstance(value, int) else int(value)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_matrix(name: str, matrix: Tensor) -> None:
    if (
        not isinstance(matrix, Tensor)
        or matrix.layout != torch.strided
        or matrix.dtype not in _FLOAT_DTYPES
    ):
        actual = f"{matrix.dtype}, {matrix.layout}" if isinstance(matrix, Tensor) else type(matrix)
        raise TypeError(f"{name} must be a dense floating-point tensor; got {actual}")
    if matrix.dim() != 2:
        raise ValueError(f"{name} must have two dimensions; got shape {tuple(matrix.shape)}")


def check_embedding_table(name: str, table: Tensor) -> int:
    """Check that `table` is a matrix of vectors that the kernels take, and return their dim."""
    check_matrix(name, table)
    if not 1 <= (dim := table.shape[1]) <= MAX_DIM:
        raise ValueError(f"{name} must have dim from 1 to {MAX_DIM}; got {dim}")
    return dim


def check_indices(name: str, indices: Tensor) -> None:
    if indices.dtype not in _INTEGER_DTYPES and indices.numel():
        raise TypeError(f"{name} must have an integer dtype; got {indices.dtype}")


def convert_indices(name: str, indices: Any) -> Tensor:
    """`indices` as an int64 tensor: on its own device, or on the CPU if it is not a tensor."""
    if not isinstance(indices, Tensor):
        indices = torch.as_tensor(indices, device="cpu")
    if indices.dtype == torch.int64:
        return indices
    check_indices(name, indices)
    return indices.long()


def check_device(name: str, device: torch.device, first_argument: Tensor) -> None:
    if device != (expected := first_argument.device):
        raise ValueError(f"{name} is on {device}, but the first argument is on {expected}")


def check_embeddings(user_emb: Tensor, item_emb: Tensor) -> None:
    dim = check_embedding_table("user_emb", user_emb)
    check_matrix("item_emb", item_emb)
    check_device("item_emb", item_emb.device, user_emb)
    if item_emb.shape[1] != dim:
        raise ValueError(f"item_emb has dim {item_emb.shape[1]}, but user_emb has dim {dim}")
