"""Trains ranking trees with LightGBM and converts them to a `TreeEnsemble`."""

from typing import Any

import numpy as np
import torch

from fastmb.ops.trees import MAX_LEAVES, TreeEnsemble

ROUND_COUNT = 150
NEGATIVE_SAMPLE_RATE = 0.25  # trains faster than with every negative, and ranks as well
MIN_ROWS_FOR_SAMPLING = 100_000
MAX_MIN_LEAF_ROWS = 200
PARAMETERS = {
    "objective": "lambdarank",
    "learning_rate": 0.08,
    "num_leaves": 15,
    "lambda_l2": 10,
    "feature_fraction": 0.6,
    "max_bin": 63,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "metric": "None",
    "verbosity": -1,
}
# The direction in which a feature may move a score, by the start of its name. `score` applies the
# trees to untouched pairs that would never be candidates, and these keep such pairs low.
MONOTONE_DIRECTIONS = {"model_score": 1, "walk": 1, "is_removed": -1, "age": -1, "recency_rank": -1}


def train_trees(
    features: dict[str, np.ndarray],
    is_positive: np.ndarray,
    queries: np.ndarray,
    seed: int,
    *,
    is_monotone: bool,
) -> TreeEnsemble:
    """Train on (n,) `features` and labels, with rows grouped by the ascending (n,) `queries`."""
    import lightgbm

    rng = np.random.default_rng(seed)
    sample_rate = max(NEGATIVE_SAMPLE_RATE, MIN_ROWS_FOR_SAMPLING / max(len(queries), 1))
    rows = np.flatnonzero(is_positive | (rng.random(len(queries)) < sample_rate))
    # Shuffled within each query, because LightGBM breaks ties by position, which is the item index.
    rows = rows[np.argsort(queries[rows] + rng.random(len(rows)))]
    parameters = PARAMETERS | {
        "seed": int(rng.integers(2**31)),
        "num_threads": torch.get_num_threads(),
        "min_data_in_leaf": int(np.clip(len(rows) // 200, 20, MAX_MIN_LEAF_ROWS)),
    }
    if is_monotone:
        parameters["monotone_constraints"] = [
            sum(sign for prefix, sign in MONOTONE_DIRECTIONS.items() if name.startswith(prefix))
            for name in features
        ]
    matrix = np.stack([values[rows] for values in features.values()], 1)
    group_sizes = np.bincount(queries[rows])
    dataset = lightgbm.Dataset(
        matrix, is_positive[rows].astype(np.float32), group=group_sizes[group_sizes > 0]
    )
    return convert_booster(lightgbm.train(parameters, dataset, ROUND_COUNT))


def convert_booster(booster: Any) -> TreeEnsemble:
    """Convert a `lightgbm.Booster` with numerical splits and no handling of missing values."""
    roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    shape = len(roots), MAX_LEAVES - 1
    split_features, left_leaves = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    thresholds, leaf_values = np.zeros(shape), np.zeros((len(roots), MAX_LEAVES), np.float32)

    def add_subtree(tree: int, node: dict[str, Any], first_leaf: int) -> int:
        """Number the leaves of `node` from `first_leaf`, and return the next number."""
        if "leaf_value" in node:
            leaf_values[tree, first_leaf] = node["leaf_value"]
            return first_leaf + 1
        first_right_leaf = add_subtree(tree, node["left_child"], first_leaf)
        split = tree, node["split_index"]
        split_features[split], thresholds[split] = node["split_feature"], node["threshold"]
        left_leaves[split] = (1 << first_right_leaf) - (1 << first_leaf)
        return add_subtree(tree, node["right_child"], first_right_leaf)

    for tree, root in enumerate(roots):
        add_subtree(tree, root, 0)
    # Rounded down, so that a float32 feature takes the same branch as under the float64 threshold.
    rounded = thresholds.astype(np.float32)
    rounded = np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return TreeEnsemble(*map(torch.from_numpy, (split_features, rounded, left_leaves, leaf_values)))
