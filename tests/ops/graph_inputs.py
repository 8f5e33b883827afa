"""Inputs for the graph ops, and the comparison with a float64 definition."""

import torch

from fastmb import BipartiteGraph, edge_dot, edge_softmax, spmm
from tests import graph_reference
from tests.reference import assert_close


def make_graph(device="cpu", shape=(12, 9), density=0.4):
    """A graph whose first user and first item are isolated, and its expected `edge_index`."""
    adjacency = torch.rand(shape) < density
    adjacency[:1], adjacency[:, :1] = False, False
    graph = BipartiteGraph(adjacency.to_sparse()).to(device)
    return graph, graph_reference.get_edge_index(adjacency).to(device)


def make_tables(graph, count, dim=8, dtype=torch.float32):
    """`count` node tables whose rows' dot products are about N(0, 1)."""
    shape, device = (graph.num_users + graph.num_items, dim), graph.indptr.device
    tables = [torch.randn(shape, device=device) * dim**-0.25 for _ in range(count)]
    return [table.to(dtype).requires_grad_() for table in tables]


def make_values(graph, dtype=torch.float32):
    return torch.randn_like(graph.values, dtype=dtype).requires_grad_()


def attend(graph, queries, keys, x, backend="auto"):
    scores = edge_dot(graph, queries, keys, backend=backend)
    return spmm(graph, x, edge_softmax(graph, scores, backend=backend), backend=backend)


def assert_matches_definition(function, definition, inputs, tolerance=2e-5):
    """The output and the gradients match those of `definition` in float64. Returns the output."""
    actual, expected = function(*inputs), definition(*(tensor.double() for tensor in inputs))
    assert_close(actual, expected, tolerance)
    grad_output = torch.randn_like(actual)
    grads = (torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected))
    for actual_grad, expected_grad in zip(*grads, strict=True):
        assert_close(actual_grad, expected_grad, tolerance)
    return actual
