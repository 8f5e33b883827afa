"""The softmax loss and its gradients, a block of queries at a time."""

import torch

from fastmb.kernels.arguments import SoftmaxProblem
from fastmb.ops.reference.tiles import DEFAULT_TILE_PAIRS, TILE_PAIRS


def softmax_loss(problem: SoftmaxProblem) -> None:
    """Fill the outputs of `problem`, which has a loss and a weight for each query."""
    queries, keys, targets, row_weights, queries_grad, keys_grad, loss, *_ = problem
    assert row_weights is not None
    num_keys, dim = keys.shape
    # A block of `dim` rows is no larger than `keys`.
    block_size = max(dim, TILE_PAIRS.get(keys.device.type, DEFAULT_TILE_PAIRS) // num_keys)
    if keys_grad is not None:
        keys_grad.zero_()
    for start in range(0, len(queries), block_size):
        rows = slice(start, start + block_size)
        logits = (queries[rows] @ keys.T).mul_(problem.inverse_temperature)
        if targets is None:
            loss[rows], score_grad = logits.logsumexp(1), logits.softmax(1)
        else:
            # A GPU cannot raise without a sync, so a target that is out of range gives NaN.
            indices = targets[rows, None].clamp(0, num_keys - 1)
            score_grad = logits.softmax(1).scatter_(1, indices, 0)
            other_probability = score_grad.sum(1, keepdim=True)
            score_grad.scatter_(1, indices, -other_probability)  # p - 1, without cancellation
            losses = torch.where(
                other_probability < 0.5,
                -torch.log1p(-other_probability),
                -logits.log_softmax(1).gather(1, indices),
            )
            loss[rows] = losses.where(indices == targets[rows, None], torch.nan)[:, 0]
        score_grad *= row_weights[rows, None] * problem.inverse_temperature
        if queries_grad is not None:
            queries_grad[rows] = score_grad @ keys
        if keys_grad is not None:
            keys_grad.addmm_(score_grad.T, queries[rows])
