"""Inputs for the loss, and the comparison with the reference."""

import pytest
import torch

from fastmb import chcf_loss
from tests import reference


def make_loss_inputs(
    device="cpu", num_users=9, num_items=37, dim=8, num_behaviors=2, density=0.15, bound=0.5
):
    """Four tensors and the observed pairs. Scores are about N(0, 1); a higher `bound` leaves
    fewer of them past the hinge."""
    tensors = [
        torch.randn(num_users, dim) / dim**0.5,
        torch.randn(num_items, dim),
        torch.rand(num_users, num_behaviors) * 0.4 + 0.8,
        (torch.rand(num_items, num_behaviors) * 0.4 + 0.8) * bound,
    ]
    observed = torch.rand(num_behaviors, num_users, num_items) < density
    return [tensor.to(device).requires_grad_() for tensor in tensors], observed.to(device)


def skip_unsupported_dim(backend, dim):
    if backend.name == "triton" and dim > 256:
        pytest.skip("Triton supports dim up to 256")


def assert_loss_matches_reference(backend, tensors, observed, tolerance=2e-5, **options):
    """The loss and all four gradients, for a random grad_output, match the reference."""
    loss = chcf_loss(*tensors, reference.make_pairs(observed), backend=backend.name, **options)
    expected = reference.chcf_loss(*tensors, observed, **options)
    reference.assert_close(loss, expected)
    grad_output = torch.randn_like(loss)
    grads = torch.autograd.grad(loss, tensors, grad_output)
    for grad, expected_grad in zip(
        grads, torch.autograd.grad(expected, tensors, grad_output), strict=True
    ):
        assert grad.dtype == expected_grad.dtype
        reference.assert_close(grad, expected_grad, tolerance)
    return loss


def assert_loss_passes_opcheck(op, tensors, arguments):
    """opcheck's tracing test differentiates every output, which for the gradients would be a second
    derivative, so it gets detached `tensors`."""
    torch.library.opcheck(op, (*[tensor.detach() for tensor in tensors], *arguments))
    torch.library.opcheck(op, (*tensors, *arguments), test_utils="test_autograd_registration")
