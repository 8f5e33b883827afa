"""Inputs for the softmax ops, and their dense float64 definition.

`reduction=None` selects `logsumexp_scores` in place of `softmax_loss`.
"""

import torch
import torch.nn.functional as F

from fastmb import logsumexp_scores, softmax_loss
from tests.reference import assert_close


def make_softmax_inputs(device="cpu", num_queries=9, num_keys=37, dim=8):
    """Queries, keys and targets. Scores are about N(0, 1)."""
    queries, keys = torch.randn(num_queries, dim) / dim**0.5, torch.randn(num_keys, dim)
    targets = torch.randint(num_keys, (num_queries,)).to(device)
    return queries.to(device).requires_grad_(), keys.to(device).requires_grad_(), targets


def compute_definition(queries, keys, targets, temperature=1.0, reduction="mean"):
    logits = queries.double() @ keys.double().T / temperature
    if reduction is None:
        return logits.logsumexp(1)
    return F.cross_entropy(logits, targets.long(), reduction=reduction if len(logits) else "sum")


def run_op(queries, keys, targets, reduction="mean", **options):
    if reduction is None:
        return logsumexp_scores(queries, keys, **options)
    return softmax_loss(queries, keys, targets, reduction=reduction, **options)


def compute_outputs(loss, tensors):
    """`loss` and the gradients of `tensors`, for a grad_output that depends only on the shape."""
    grad_output = torch.arange(2, 2 + loss.numel(), device=loss.device).float().cos()
    return [loss.detach(), *torch.autograd.grad(loss, tensors, grad_output.view_as(loss).to(loss))]


def assert_matches_definition(backend, queries, keys, targets, tolerance=2e-5, **options):
    """The result and the gradient of every input that requires one match the definition."""
    inputs = (queries, keys, options.get("temperature"))
    tensors = [value for value in inputs if getattr(value, "requires_grad", False)]
    actual = compute_outputs(run_op(queries, keys, targets, backend=backend, **options), tensors)
    expected = compute_outputs(compute_definition(queries, keys, targets, **options), tensors)
    assert actual[0].dtype == queries.dtype
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor, tolerance)
