"""The definition of a tree ensemble's prediction."""

import torch
from torch import Tensor


def evaluate_trees(
    features: Tensor,
    split_features: Tensor,
    thresholds: Tensor,
    left_leaves: Tensor,
    leaf_values: Tensor,
) -> Tensor:
    """A row's leaf is the first that is in the left subtree of no split that it fails."""
    output = features.new_zeros(features.shape[1])
    leaves = torch.arange(leaf_values.shape[1], device=features.device)
    for tree in range(len(thresholds)):
        fails_split = features[split_features[tree]] > thresholds[tree, :, None]
        is_left_leaf = left_leaves[tree, :, None] >> leaves & 1
        is_eliminated = fails_split.T.float() @ is_left_leaf.float() > 0
        output += leaf_values[tree, is_eliminated.byte().argmin(1)]
    return output
