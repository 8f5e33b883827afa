"""The CHCF loss and its gradients, a tile of items at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastmb.kernels.arguments import LossOptions, LossProblem
from fastmb.ops.reference.tiles import iter_item_tiles


def compute_penalty(violation: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """The penalty of `violation`, and its derivative, which is 0 at the kink."""
    violation = violation.relu() if options.hinge else violation
    if options.penalty == "square":
        return violation.square(), 2 * violation
    if options.penalty == "linear":
        return violation.abs(), violation.sign()
    return violation.abs().expm1(), violation.abs().exp() * violation.sign()


def chcf_loss(problem: LossProblem) -> None:
    """Fill the outputs of `problem`, which has a loss and a weight for each user."""
    users, items = problem.users, problem.items
    if users.emb_grad is not None:
        users.emb_grad.zero_()
    for tile, score_grad in _iter_score_grads(problem, lambda tile: users.emb @ items.emb[tile].T):
        assert users.emb_grad is not None
        assert items.emb_grad is not None
        users.emb_grad.addmm_(score_grad, items.emb[tile])
        items.emb_grad[tile] = score_grad.T @ users.emb


def chcf_loss_from_scores(scores: Tensor, grad_scores: Tensor | None, problem: LossProblem) -> None:
    """As `chcf_loss`, and fill `grad_scores` in place of the embeddings' gradients."""
    for tile, score_grad in _iter_score_grads(problem, lambda tile: scores[:, tile]):
        assert grad_scores is not None
        grad_scores[:, tile] = score_grad


def _iter_score_grads(
    problem: LossProblem, get_scores: Callable[[slice], Tensor]
) -> Iterator[tuple[slice, Tensor]]:
    """Fill the loss. If gradients are computed, fill the bounds' and yield each tile's dR."""
    users, items, positives, options, row_weights, _, loss, _ = problem
    assert row_weights is not None
    loss.zero_()
    if users.bounds_grad is not None:
        users.bounds_grad.zero_()
    for tile, masks in iter_item_tiles("positives", positives, len(items.bounds)):
        scores = get_scores(tile).relu() if options.clamp_scores else get_scores(tile)
        score_grad = torch.zeros_like(scores)
        for k, behavior_weight in enumerate(options.behavior_weights):
            observed = (masks >> k & 1).bool()
            bound = torch.outer(users.bounds[:, k], items.bounds[tile, k])
            violation = torch.where(observed, bound - scores, scores - options.alpha * bound)
            value, derivative = compute_penalty(violation, options)
            loss += behavior_weight * value.where(observed, options.negative_weight * value).sum(1)
            if users.bounds_grad is None or items.bounds_grad is None:
                continue
            derivative = derivative * (behavior_weight * row_weights[:, None])
            negative_derivative = options.negative_weight * derivative
            score_grad += torch.where(observed, -derivative, negative_derivative)
            bound_grad = torch.where(observed, derivative, -options.alpha * negative_derivative)
            users.bounds_grad[:, k] += bound_grad @ items.bounds[tile, k]
            items.bounds_grad[tile, k] = users.bounds[:, k] @ bound_grad
        if users.bounds_grad is not None:
            yield tile, score_grad.where(scores > 0, 0) if options.clamp_scores else score_grad
