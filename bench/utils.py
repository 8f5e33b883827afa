"""Helpers that several benchmarks share."""

import warnings

import numpy as np
import torch

from fastmb import Interactions, top_k
from fastmb.data.interactions import Events

# (num_items, num_pairs) for `generate_power_law_data`.
POWER_LAW_SIZES = [(20_000, 1_000_000), (200_000, 10_000_000), (1_000_000, 50_000_000)]


def make_forward_backward(compute_loss, tensors):
    """Return a function that returns the loss and the gradients of `tensors` and clears `.grad`."""

    def run_forward_backward():
        loss = compute_loss()
        if loss.requires_grad:
            loss.backward()
        results = [loss.detach(), *(tensor.grad for tensor in tensors)]
        for tensor in tensors:
            tensor.grad = None
        return results

    return run_forward_backward


def compile_function(function):
    """Reset Dynamo's cache and return `torch.compile(function)` for static shapes."""
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False)


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that each tensor of `actual` has a relative L2 error of at most `tolerance`."""
    for index, (actual_tensor, expected_tensor) in enumerate(zip(actual, expected, strict=True)):
        error_norm = (actual_tensor.float() - expected_tensor).norm()
        expected_norm = expected_tensor.float().norm()
        assert error_norm <= tolerance * expected_norm, (
            f"tensor {index} has relative error {error_norm / expected_norm:.2e}, "
            f"expected at most {tolerance=}"
        )


def sample_targets(user_emb, item_emb, exclude):
    """Return (num_users,) items with log-uniform ranks: median about 100, as in held-out data."""
    positions = (torch.rand(len(user_emb), 1, device=user_emb.device) * 9).exp().long()
    return top_k(user_emb, item_emb, 8200, exclude=exclude)[1].gather(1, positions)[:, 0]


def generate_power_law_data(num_items, num_pairs):
    """Return `Interactions` with num_users = `num_items` and power-law user and item degrees."""
    rng = np.random.default_rng(0)
    users, items = (
        rng.permutation(num_items).astype(np.int32)[
            (rng.random(num_pairs) ** exponent * num_items).astype(np.int32)
        ]
        for exponent in (1.5, 2.5)
    )
    behaviors = rng.choice(np.arange(3, dtype=np.uint8), num_pairs, p=[0.8, 0.13, 0.07])
    ids, events = np.arange(num_items), Events(users, items, behaviors)
    return Interactions.from_events(("view", "cart", "buy"), ids, ids, events)


def zero_learning_rates(model):
    """Make the steps of `model` do all their work without changing its parameters."""
    model.optimizer.learning_rates = dict.fromkeys(model.optimizer.learning_rates, 0.0)


def disable_cuda_graph(model):
    """Make `model` run its steps eagerly."""
    model._graph_runner = None


def warn_skipped_baseline(name):
    warnings.warn(
        f"skipped baseline {name}: not importable; `make bench-peers` installs it", stacklevel=2
    )


def make_layer_step(layer, *tables):
    """Return a function that returns the output of `layer` and the gradients of `tables`."""
    grad_output = tables[0].flip(0)

    def run_step():
        inputs = [table.detach().requires_grad_() for table in tables]
        output = layer(*inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, grad_output)

    return run_step
