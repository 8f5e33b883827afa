"""One forward and backward pass of a `CascadeGCN`, or of its plain-PyTorch equivalent."""

import functools

import torch

from bench import torch_ops


def make_step(model, forward, dtype=torch.float32):
    """Return a function that returns the outputs of `forward` and the parameters' gradients."""
    parameters, generator = list(model.parameters()), torch.Generator().manual_seed(0)
    grad_outputs = [
        torch.randn(row_count, model.dim, generator=generator).to(parameters[0].device, dtype)
        for row_count in (model.num_users, model.num_items)
    ]

    def run_step():
        outputs = forward()
        grads = torch.autograd.grad(outputs, parameters, grad_outputs)
        # An autograd graph that outlives the call would tie the parameters to this stream.
        return *(output.detach() for output in outputs), *grads

    return run_step


def make_baseline_step(model, method, dtype=torch.float32):
    layers = [
        torch_ops.make_propagation_layer(graph, method, dtype=dtype) for graph in model.graphs
    ]
    return make_step(model, functools.partial(torch_ops.run_cascade, model, layers, dtype), dtype)
