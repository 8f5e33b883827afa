"""An ensemble of regression trees as four tensors, and its evaluation. CPU only."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastmb.ops import backends
from fastmb.ops.reference import trees as reference

MAX_LEAVES = 32


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """Trees whose leaves are numbered from left to right. Splits are in any order.

    Attributes:
        split_features: (num_trees, num_splits) int32 feature indices.
        thresholds: (num_trees, num_splits) float32; a row goes left if its feature is at most this.
        left_leaves: (num_trees, num_splits) int32; bit i is set if leaf i is in the split's left
            subtree. An unused split has 0.
        leaf_values: (num_trees, `MAX_LEAVES`) float32.
    """

    split_features: Tensor
    thresholds: Tensor
    left_leaves: Tensor
    leaf_values: Tensor

    def __post_init__(self) -> None:
        num_trees, num_splits = self.thresholds.shape
        dtypes = (torch.int32, torch.float32, torch.int32, torch.float32)
        for (name, array), dtype in zip(vars(self).items(), dtypes, strict=True):
            shape = (num_trees, MAX_LEAVES if name == "leaf_values" else num_splits)
            is_dense_cpu = array.is_cpu and array.is_contiguous()
            if array.dtype != dtype or array.shape != shape or not is_dense_cpu:
                raise ValueError(
                    f"{name} must be a contiguous {dtype} CPU tensor of shape {shape}; "
                    f"got {array.dtype} with shape {tuple(array.shape)}"
                )

    def predict(self, features: Tensor, backend: str = "auto") -> Tensor:
        """Return the (num_rows,) float32 predictions for (num_features, num_rows) `features`."""
        features = features.to("cpu", torch.float32).contiguous()
        if (module := backends.load_cpu_module(backend)) is None:
            return reference.evaluate_trees(features, **vars(self))
        output = features.new_empty(features.shape[1])
        module.evaluate_trees(self, features, output, torch.get_num_threads())
        return output
