"""`CHCFLoss`: the CHCF loss with its learned bounds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastmb.kernels.arguments import LossOptions
from fastmb.ops import backends, checks
from fastmb.ops.chcf import chcf_loss, chcf_loss_from_scores, validate_options
from fastmb.ops.fused_loss import REDUCTIONS
from fastmb.ops.pairs import MAX_BEHAVIORS, Pairs
from fastmb.settings import BOUNDS

MIN_ITEM_BOUND = 1e-2


class CHCFLoss(nn.Module):
    """`chcf_loss` with a learned bound for every user and every item under each behaviour.

    Give its parameters to the optimiser, and rank with `ranking_vectors`::

        criterion = CHCFLoss(num_users, num_items, num_behaviors)
        optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], lr=0.01)
        loss = criterion(user_emb(users), item_emb.weight, pairs[users])

    Args:
        num_users, num_items, num_behaviors: as in the `Pairs`; the last behaviour is the target.
        bounds: "both"; "user" learns only the users' bounds (the paper's CHCF-I); "item" only the
            items' (CHCF-U).
        initial_bounds: where each behaviour's bound starts. The default is 5, high enough that the
            scores grow to meet the bounds before the bounds can shrink to 0, where the loss is
            trivially 0. With three or more behaviours the first, taken as views, starts at 1.
        sparse: give the users' bounds a sparse gradient, as in `nn.Embedding`.
        group: as for `chcf_loss`; `num_items` is then this rank's number of items.
        alpha, negative_weight, behavior_weights, penalty, hinge, clamp_scores, reduction, backend:
            as for `chcf_loss`.

    Attributes:
        user_bounds: (num_users, num_behaviors); a buffer of ones if it is not learned.
        item_bounds: (num_items, num_behaviors), likewise.
    """

    user_bounds: Tensor
    item_bounds: Tensor

    def __init__(
        self,
        num_users: int,
        num_items: int,
        num_behaviors: int,
        *,
        bounds: str = "both",
        initial_bounds: Sequence[float] | None = None,
        sparse: bool = False,
        alpha: float = 0.5,
        negative_weight: float = 0.1,
        behavior_weights: Sequence[float] | None = None,
        penalty: str = "square",
        hinge: bool = True,
        clamp_scores: bool = False,
        reduction: str = "sum",
        backend: str = "auto",
        group: Any = None,
    ) -> None:
        super().__init__()
        if checks.check_integer("num_behaviors", num_behaviors, minimum=1) > MAX_BEHAVIORS:
            raise ValueError(f"num_behaviors must be at most {MAX_BEHAVIORS}; got {num_behaviors}")
        checks.check_choice("bounds", bounds, BOUNDS)
        checks.check_choice("reduction", reduction, REDUCTIONS)
        backends.check_backend_name(backend, "triton")
        if initial_bounds is None:
            initial_bounds = [1.0 if num_behaviors > 2 else 5.0] + [5.0] * (num_behaviors - 1)
        if len(initial_bounds) != num_behaviors:
            raise ValueError(
                f"initial_bounds must have length {num_behaviors}; got {len(initial_bounds)}"
            )
        self.options = validate_options(
            num_behaviors, behavior_weights, alpha, negative_weight, penalty, hinge, clamp_scores
        )
        self.sparse, self.reduction, self.backend = sparse, reduction, backend
        self.group = group

        scaled_side = "user" if bounds == "user" else "item"
        for side, row_count in (("user", num_users), ("item", num_items)):
            initial_values = torch.ones(
                checks.check_integer(f"num_{side}s", row_count, minimum=0), num_behaviors
            )
            if side == scaled_side:
                initial_values *= torch.tensor(initial_bounds)
            if bounds in ("both", side):
                self.register_parameter(f"{side}_bounds", nn.Parameter(initial_values))
            else:
                self.register_buffer(f"{side}_bounds", initial_values, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """No `state_dict` restores the bounds that are not learned, so they survive `to_empty`."""
        old_buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old_buffer in old_buffers.items():
            if (buffer := self.get_buffer(name)) is not old_buffer:
                buffer.copy_(torch.ones_like(buffer) if old_buffer.is_meta else old_buffer)
        return self

    def forward(self, user_emb: Tensor, item_emb: Tensor, positives: Pairs) -> Tensor:
        """Compute the loss of a batch of users.

        Args:
            user_emb: (B, d).
            item_emb: (num_items, d).
            positives: `pairs[users]`, whose B rows also select the users' bounds.

        Returns:
            A scalar, or (B,) if `reduction` is "none".
        """
        return self._compute_loss(
            functools.partial(chcf_loss, group=self.group), positives, user_emb, item_emb
        )

    def from_scores(self, scores: Tensor, positives: Pairs) -> Tensor:
        """As `forward`, on precomputed (B, num_items) `scores`."""
        if self.group is not None:
            raise ValueError("from_scores does not support sharded items; group must be None")
        return self._compute_loss(chcf_loss_from_scores, positives, scores)

    def _compute_loss(self, op: Callable[..., Tensor], positives: Pairs, *inputs: Tensor) -> Tensor:
        if not isinstance(positives, Pairs):
            raise TypeError(
                "positives must be pairs[users], which selects the users' bounds; "
                f"got {type(positives).__name__}"
            )
        num_users, num_behaviors = self.user_bounds.shape
        expected = (num_users, self.item_bounds.shape[0], num_behaviors)
        actual = (positives.indptr.shape[0] - 1, positives.num_items, positives.num_behaviors)
        if actual != expected:
            raise ValueError(
                f"positives has (users, items, behaviours) = {actual}, but this loss was built "
                f"for {expected}"
            )
        checks.check_device("positives", positives.device, inputs[0])
        checks.check_device("this CHCFLoss", self.user_bounds.device, inputs[0])
        # Clamp so that the op, not F.embedding, reports a user index that is out of range.
        rows = positives.rows.clamp(0, num_users - 1)
        return op(
            *inputs,
            F.embedding(rows, self.user_bounds, sparse=self.sparse),
            self.item_bounds,
            positives,
            **self.options._asdict(),
            reduction=self.reduction,
            backend=self.backend,
        )

    def ranking_vectors(self, item_emb: Tensor, behavior: int = -1) -> Tensor:
        """Divide the (num_items, d) `item_emb` by each item's bound for `behavior`.

        Dot products with the (num_items, d) result rank items by score ÷ bound.
        """
        return item_emb / self.item_bounds[:, behavior, None].clamp_min(MIN_ITEM_BOUND)

    def ranking_scores(self, scores: Tensor, behavior: int = -1) -> Tensor:
        """Divide the (B, num_items) `scores` by each item's bound for `behavior`."""
        return self.ranking_vectors(scores.T, behavior).T

    def extra_repr(self) -> str:
        num_users, num_behaviors = self.user_bounds.shape
        return f"{num_users}, {len(self.item_bounds)}, {num_behaviors}"


torch.serialization.add_safe_globals([CHCFLoss, LossOptions])
