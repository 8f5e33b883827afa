"""Structural checks for model files of format version 1, which have no checksum."""

from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.storage import tensor_file

_MIN_ZERO_RUN = 8  # consecutive zeros that training does not produce
_CHUNK_VALUES = 2**20
_VERSION_1_MIN_ITEM_BOUND = 1e-2


def check_version_1_tensors(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Check the unmodified output of `read_tensors`.

    Raises:
        ValueError: a tensor is inconsistent with the format or with another tensor.
        KeyError: a required tensor or metadata key is missing.
    """
    num_users, num_items = (_count_unique_ids(tensors, side) for side in ("user", "item"))
    _check_layout(metadata, tensors, num_users, num_items)
    _check_pairs(tensors, num_items, len(metadata["behaviors"]))
    for name, tensor in tensors.items():
        # Transforms, bounds and the cart rule's scores may be zero.
        is_dense = name.endswith(("_vectors", "_embedding.weight")) or (
            name == "touched_scores" and bool(metadata["history"])
        )
        if tensor.is_floating_point():
            _check_values(name, tensor, is_dense)
    if metadata["settings"]["model"] in ("mf-chcf", "gmf-chcf"):
        _check_vectors_match_weights(tensors)


def _count_unique_ids(tensors: dict[str, Tensor], side: str) -> int:
    tensor = tensors[f"{side}_ids"]
    is_integer = tensor.dtype == torch.int64
    ids = pd.Index(tensor.numpy() if is_integer else tensor_file.decode_json(tensor))
    if not ids.is_unique:
        raise ValueError(f"{side}_ids has duplicates")
    return len(ids)


def _check_layout(
    metadata: dict[str, Any], tensors: dict[str, Tensor], num_users: int, num_items: int
) -> None:
    settings, num_behaviors = metadata["settings"], len(metadata["behaviors"])
    dim, num_entries = settings["dim"], tensors["indices"].numel()
    is_cascade = settings["model"] in ("mb-cgcn", "cascade-chcf")
    output_dim = dim * num_behaviors if is_cascade and settings["aggregate"] == "concat" else dim
    layouts: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        "indptr": (torch.int64, (num_users + 1,)),
        "indices": (torch.int32, (num_entries,)),
        "masks": (torch.int16, (num_entries,)),
    }
    for side, row_count in (("user", num_users), ("item", num_items)):
        layouts[f"{side}_vectors"] = torch.float32, (row_count, output_dim)
        layouts[f"weights/encoder.{side}_embedding.weight"] = torch.float32, (row_count, dim)
        if (name := f"weights/criterion.{side}_bounds") in tensors:
            layouts[name] = torch.float32, (row_count, num_behaviors)
    if "weights/head" in tensors:
        layouts["weights/head"] = torch.float32, (output_dim,)
    if metadata["history"] is not None:
        layouts["touched_scores"] = torch.float32, (num_entries,)
    if "last_times" in tensors:
        layouts["last_times"] = torch.int64, (num_entries,)
    for name, expected in layouts.items():
        if (actual := (tensors[name].dtype, tuple(tensors[name].shape))) != expected:
            raise ValueError(f"{name} has dtype and shape {actual}, expected {expected}")


def _check_pairs(tensors: dict[str, Tensor], num_items: int, num_behaviors: int) -> None:
    indptr, indices, masks = (tensors[name] for name in ("indptr", "indices", "masks"))
    if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"indptr must be non-decreasing from 0 to {len(indices)}")
    if ((indices < 0) | (indices >= num_items)).any():
        raise ValueError(f"indices must be from 0 to {num_items - 1}")
    is_row_start = torch.zeros(len(indices) + 1, dtype=torch.bool)
    is_row_start[indptr] = True
    if not ((indices[1:] > indices[:-1]) | is_row_start[1:-1]).all():
        raise ValueError("indices must be strictly increasing in each row")
    unsigned_masks = masks.numpy().view("uint16")
    if not unsigned_masks.all() or int(unsigned_masks.max(initial=0)) >> num_behaviors:
        raise ValueError(f"masks must be from 1 to {2**num_behaviors - 1}")


def _check_values(name: str, tensor: Tensor, is_dense: bool) -> None:
    values = tensor.flatten()
    for start in range(0, len(values), _CHUNK_VALUES):
        chunk = values[start : start + _CHUNK_VALUES + _MIN_ZERO_RUN]
        if not chunk.isfinite().all():
            raise ValueError(f"{name} has non-finite values")
        if is_dense:
            zero_indices, span = (chunk == 0).nonzero().flatten(), _MIN_ZERO_RUN - 1
            if (zero_indices[span:] - zero_indices[:-span] == span).any():
                raise ValueError(f"{name} has {_MIN_ZERO_RUN} or more consecutive zeros")


def _check_vectors_match_weights(tensors: dict[str, Tensor]) -> None:
    """Recompute the vectors of a model with no graph, by the formulas of version 1."""
    weights = tensor_file.extract_prefix("weights", tensors)
    for side in ("user", "item"):
        vectors, embeddings = (
            tensors[f"{side}_vectors"],
            weights[f"encoder.{side}_embedding.weight"],
        )
        chunk_rows = _CHUNK_VALUES // vectors.shape[1]
        for start in range(0, len(vectors), chunk_rows):
            rows = slice(start, start + chunk_rows)
            expected = embeddings[rows]
            if side == "user":
                expected = F.normalize(expected, eps=1e-6) * weights.get("head", 1.0)
            elif (bounds := weights.get("criterion.item_bounds")) is not None:
                expected = expected / bounds[rows, -1:].clamp_min(_VERSION_1_MIN_ITEM_BOUND)
            if not torch.allclose(vectors[rows], expected, rtol=1e-3, atol=1e-6):
                raise ValueError(f"{side}_vectors does not match the stored weights")
