"""`chcf_loss` and `chcf_loss_from_scores`: the public functions and their argument checks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmb.kernels.arguments import LossOptions
from fastmb.ops import backends, chcf_dispatch, checks, sharding
from fastmb.ops.fused_loss import REDUCTIONS
from fastmb.ops.pairs import Pairs, validate_pairs
from fastmb.ops.registration import is_forward_ad_active
from fastmb.settings import PENALTIES


def chcf_loss(
    user_emb: Tensor,
    item_emb: Tensor,
    user_bounds: Tensor,
    item_bounds: Tensor,
    positives: Pairs | Sequence[Any],
    *,
    alpha: float = 0.5,
    negative_weight: float = 0.1,
    behavior_weights: Sequence[float] | None = None,
    penalty: str = "square",
    hinge: bool = True,
    clamp_scores: bool = False,
    reduction: str = "sum",
    backend: str = "auto",
    group: Any = None,
) -> Tensor:
    """The CHCF loss of a batch of users against every item, without storing the B × V block.

    With the default options it equals::

        scores = user_emb @ item_emb.T
        for k in range(K):
            bound = torch.outer(user_bounds[:, k], item_bounds[:, k])
            too_low = (bound - scores).relu() ** 2
            too_high = (scores - alpha * bound).relu() ** 2
            loss += torch.where(observed[k], too_low, negative_weight * too_high).sum() / K

    Args:
        user_emb: (B, d), with d from 1 to 1,024.
        item_emb: (V, d).
        user_bounds: (B, K), with K from 1 to 16 behaviours.
        item_bounds: (V, K).
        positives: the batch's observed pairs, `pairs[users]`, or K sparse (B, V) matrices.
        alpha: an unobserved pair should score below this fraction of its bound.
        negative_weight: the weight of each unobserved pair.
        behavior_weights: K numbers; 1 / K each if None.
        penalty: "square", "linear" or "exp" (eˣ − 1).
        hinge: if False, a score is penalised on either side of its bound.
        clamp_scores: treat negative scores as 0.
        reduction: "sum", "mean" over users, or "none" for a (B,) result.
        backend: "auto", "reference", "cpp", "avx512", "avx2", "portable" or "triton".
        group: a process group whose ranks pass the same users and each their own items, with
            `pairs.shard(rank, world_size)`. The loss and the users' gradients are all-reduced.

    Returns:
        A scalar, or (B,) if `reduction` is "none": float32 (float64 if any input is), and NaN if
        any input is not finite. It has first derivatives for all four tensors.
    """
    checks.check_embeddings(user_emb, item_emb)
    options = (behavior_weights, alpha, negative_weight, penalty, hinge, clamp_scores)
    op, num_items = chcf_dispatch.CHCF_LOSS, item_emb.shape[0]
    if group is None:
        tensors = (user_emb, item_emb, user_bounds, item_bounds)
        return _compute_loss(op, tensors, num_items, positives, options, reduction, backend)
    positives = validate_pairs("positives", positives, user_emb, num_items)
    user_emb, user_bounds = sharding.all_reduce_gradients(group, user_emb, user_bounds)
    tensors = (user_emb, item_emb, user_bounds, item_bounds)
    loss = _compute_loss(op, tensors, num_items, positives, options, reduction, backend)
    return sharding.all_reduce_loss(group, loss, positives.rows)


def chcf_loss_from_scores(
    scores: Tensor,
    user_bounds: Tensor,
    item_bounds: Tensor,
    positives: Pairs | Sequence[Any],
    *,
    alpha: float = 0.5,
    negative_weight: float = 0.1,
    behavior_weights: Sequence[float] | None = None,
    penalty: str = "square",
    hinge: bool = True,
    clamp_scores: bool = False,
    reduction: str = "sum",
    backend: str = "auto",
) -> Tensor:
    """`chcf_loss` on precomputed scores, such as an MLP's.

    One pass computes the loss and its gradients. The only B × V tensor that it allocates is the
    gradient of `scores`.

    Args:
        scores: (B, V).
        user_bounds: (B, K), with K from 1 to 16 behaviours.
        item_bounds: (V, K).
        positives: the batch's observed pairs, `pairs[users]`, or K sparse (B, V) matrices.
        alpha, negative_weight, behavior_weights, penalty, hinge, clamp_scores, reduction, backend:
            as for `chcf_loss`.

    Returns:
        A scalar, or (B,) if `reduction` is "none": float32 (float64 if any input is), and NaN if
        any input is not finite. It has first derivatives for all three tensors.
    """
    checks.check_matrix("scores", scores)
    options = (behavior_weights, alpha, negative_weight, penalty, hinge, clamp_scores)
    op, tensors = chcf_dispatch.CHCF_LOSS_FROM_SCORES, (scores, user_bounds, item_bounds)
    return _compute_loss(op, tensors, scores.shape[1], positives, options, reduction, backend)


def _compute_loss(
    op: Callable[..., Sequence[Tensor]],
    tensors: tuple[Tensor, ...],
    num_items: int,
    positives: Pairs | Sequence[Any],
    options: tuple[Any, ...],
    reduction: str,
    backend: str,
) -> Tensor:
    first_input, *_, user_bounds, item_bounds = tensors
    positives = validate_pairs("positives", positives, first_input, num_items)
    num_behaviors = positives.num_behaviors
    for name, bounds, row_count in (
        ("user_bounds", user_bounds, first_input.shape[0]),
        ("item_bounds", item_bounds, num_items),
    ):
        checks.check_matrix(name, bounds)
        checks.check_device(name, bounds.device, first_input)
        if bounds.shape != (row_count, num_behaviors):
            raise ValueError(
                f"{name} must have shape {(row_count, num_behaviors)}, a column for each behaviour "
                f"in positives; got {tuple(bounds.shape)}"
            )
    options = validate_options(num_behaviors, *options)
    checks.check_choice("reduction", reduction, REDUCTIONS)
    backends.check_backend_name(backend, "triton")

    # A reduced loss computes its gradients in the same pass, except in forward mode, where
    # they would need tangents. The op cannot read either mode.
    compute_grads = reduction != "none" and torch.is_grad_enabled() and not is_forward_ad_active()
    compute_grads = compute_grads and any(tensor.requires_grad for tensor in tensors)
    return op(*tensors, *positives.arrays, None, compute_grads, reduction, backend, *options)[0]


def validate_options(
    num_behaviors: int,
    behavior_weights: Sequence[float] | None,
    alpha: float,
    negative_weight: float,
    penalty: str,
    hinge: bool,
    clamp_scores: bool,
) -> LossOptions:
    if behavior_weights is None:
        behavior_weights = [1 / num_behaviors] * num_behaviors
    weights = [_check_nonnegative("behavior_weights", weight) for weight in behavior_weights]
    if len(weights) != num_behaviors:
        raise ValueError(f"behavior_weights must have length {num_behaviors}; got {len(weights)}")
    checks.check_choice("penalty", penalty, PENALTIES)
    alpha, negative_weight = (
        _check_nonnegative("alpha", alpha),
        _check_nonnegative("negative_weight", negative_weight),
    )
    return LossOptions(weights, alpha, negative_weight, penalty, bool(hinge), bool(clamp_scores))


def _check_nonnegative(name: str, value: float) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} has requires_grad=True, but the loss has no gradient for it")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and non-negative; got {value}")
    return float(value)
