"""The second stage of ranking: scores candidates by trees or, on small data, by a rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmb.inference.catalog import NEIGHBOR_EXPONENTS
from fastmb.ops.trees import TreeEnsemble

TIMED_RULES = ("recent carts", "most recent")
UNTOUCHED_RULES = ("model", "item neighbors")

# Unless trees score both, touched items come first, then the walk's items, then the rest.
_TOUCHED_OFFSET = 128
_WALK_OFFSET = 50
_REMOVED_OFFSET = 2**14
_TIE_BREAK_WEIGHT = 0.01  # of the model's score, so that the order of ids decides no tie


@dataclass(frozen=True, eq=False)
class SecondStage:
    """What orders each user's touched items, and what orders the untouched ones.

    Attributes:
        touched: "trees", "cart rule", one of `TIMED_RULES`, or "none" to treat them as untouched.
        untouched: "trees" or one of `UNTOUCHED_RULES`.
        feature_names: the input of `trees`.
        exponents: those of the `Catalog` whose walks it was selected with.
        is_validated: whether it was selected on held-out purchases, and is not a mere default.
    """

    touched: str
    untouched: str
    trees: TreeEnsemble | None = None
    feature_names: tuple[str, ...] = ()
    exponents: tuple[float, ...] = NEIGHBOR_EXPONENTS[0]
    is_validated: bool = False

    @classmethod
    def get_default(cls, has_times: bool) -> "SecondStage":
        """Return the rule that applies without evidence from held-out purchases."""
        return cls("most recent" if has_times else "cart rule", "model")

    def score(self, get_feature: Callable[[str], np.ndarray]) -> np.ndarray:
        """Return the (num_candidates,) float32 scores, from the features of `Features`."""
        scores = self._score_pairs(get_feature)
        if "is_removed" in self.feature_names:
            return scores
        # With no examples of how often a removed item is still bought, it goes last.
        return np.where(get_feature("is_removed") > 0, scores - _REMOVED_OFFSET, scores)

    def _score_pairs(self, get_feature: Callable[[str], np.ndarray]) -> np.ndarray:
        model_scores = get_feature("model_score")
        bounded_scores = 0.5 + 0.5 * model_scores / (1 + np.abs(model_scores))  # in (0, 1)
        tie_breaks = _TIE_BREAK_WEIGHT * bounded_scores
        if self.trees is not None:
            matrix = np.empty((len(self.feature_names), len(model_scores)), np.float32)
            for row, name in zip(matrix, self.feature_names, strict=True):
                row[:] = get_feature(name)
            tree_scores = self.trees.predict(torch.from_numpy(matrix)).numpy() + tie_breaks
            if self.untouched == "trees":
                return tree_scores

        scores = bounded_scores
        if self.untouched == "item neighbors":
            walk = get_feature("walk")
            log_walk = np.log(walk.clip(min=1e-20), dtype=np.float64).astype(np.float32)
            scores = np.where(walk > 0, _WALK_OFFSET + log_walk + tie_breaks, scores)
        if self.touched == "none":
            return scores
        if self.trees is None:
            touched_scores = get_feature(f"rule/{self.touched}") + bounded_scores / 2
        else:
            touched_scores = tree_scores
        return np.where(get_feature("is_touched") > 0, _TOUCHED_OFFSET + touched_scores, scores)

    def describe(self) -> str:
        """Return a phrase such as "most recent for touched items, then model"."""
        if self.touched in ("none", self.untouched):
            return self.untouched
        return f"{self.touched} for touched items, then {self.untouched}"

    def serialize(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return JSON-serializable metadata and the trees' tensors."""
        metadata = {name: value for name, value in vars(self).items() if name != "trees"}
        return metadata, {} if self.trees is None else dict(vars(self.trees))

    @classmethod
    def deserialize(cls, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> "SecondStage":
        trees = TreeEnsemble(**tensors) if metadata["touched"] == "trees" else None
        fields = metadata.copy()
        for name in ("feature_names", "exponents"):
            fields[name] = tuple(fields[name])
        return cls(**fields, trees=trees)
