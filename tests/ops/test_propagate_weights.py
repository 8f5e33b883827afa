"""Layer weights, edge weights by direction, repeated edges and weighted graphs."""

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import BipartiteGraph, CascadeGCN, propagate, spmm
from tests import graph_reference
from tests.ops.graph_inputs import assert_matches_definition, make_graph, make_tables
from tests.reference import assert_close

SIZES = {"num_users": 12, "num_items": 9}


def assert_matches_pyg(backend, graph, edge_index, weights, expected_layer_weights, **options):
    assert_matches_definition(
        lambda x: torch.cat(propagate(graph, x[:12], x[12:], backend=backend.name, **options)),
        lambda x: graph_reference.propagate(edge_index, weights, x, expected_layer_weights),
        make_tables(graph, 1),
    )


def make_directed_edges(device, repeat_count=0):
    """A shuffled edge index with both directions and `repeat_count` repeats, and its weights."""
    edge_index = make_graph(device)[1]
    repeats = edge_index[:, torch.randint(edge_index.shape[1], (repeat_count,))]
    edge_index = torch.cat([edge_index, repeats], 1)
    edge_index = edge_index[:, torch.randperm(edge_index.shape[1])]
    weights = torch.rand(edge_index.shape[1], device=device)
    return edge_index, weights * (weights > 0.3)


@given(layer_weights=st.lists(st.sampled_from([0, 1, 0.25, -1.5]), min_size=1, max_size=5))
@pytest.mark.sanitize
def test_propagate_layer_weights_match_definition(graph_backend, layer_weights):
    graph, edge_index = make_graph(graph_backend.device)
    weights = torch.ones_like(edge_index[0])
    assert_matches_pyg(
        graph_backend, graph, edge_index, weights, layer_weights, layer_weights=layer_weights
    )


@pytest.mark.parametrize("layers", [0, 1, 3])
def test_propagate_combine_last_equals_repeated_spmm(graph_backend, layers):
    graph, _ = make_graph(graph_backend.device)
    (x,) = make_tables(graph, 1)
    options = {"layers": layers, "combine": "last", "backend": graph_backend.name}
    actual = torch.cat(propagate(graph, x[:12], x[12:], **options))
    for _ in range(layers):
        x = spmm(graph, x, backend=graph_backend.name)
    assert torch.equal(actual, x)


@pytest.mark.parametrize(
    "options",
    [
        {"layer_weights": ()},
        {"layer_weights": (1, float("nan"))},
        {"layer_weights": (1, float("inf"))},
        {"layer_weights": "12"},
        {"layer_weights": torch.ones(3, requires_grad=True)},
        {"layer_weights": list(torch.ones(3, requires_grad=True))},
        {"layer_weights": (1, 1), "layers": 2},
        {"layer_weights": (1, 1), "combine": "sum"},
    ],
)
def test_propagate_invalid_layer_weights_raise_with_name(options):
    with pytest.raises((ValueError, TypeError), match="layer_weights"):
        propagate(make_graph()[0], torch.ones(12, 2), torch.ones(9, 2), **options)


@pytest.mark.parametrize("repeat_count", [0, 40])
@pytest.mark.sanitize
def test_propagate_edge_weights_by_direction_match_pyg(graph_backend, repeat_count):
    edge_index, weights = make_directed_edges(graph_backend.device, repeat_count)
    graph = BipartiteGraph(edge_index, **SIZES).to(graph_backend.device)
    assert_matches_pyg(graph_backend, graph, edge_index, weights, [0.25] * 4, edge_weight=weights)


def test_propagate_subnormal_degrees_match_pyg(graph_backend):
    """Weights that decay with age can be subnormal on all edges of a user and of an item."""
    edge_index, weights = make_directed_edges(graph_backend.device)
    graph = BipartiteGraph(edge_index, **SIZES).to(graph_backend.device)
    weights *= 2.0**-135
    assert_matches_pyg(graph_backend, graph, edge_index, weights, [0.25] * 4, edge_weight=weights)


@pytest.mark.parametrize("create_graph", [False, True])
def test_cascade_edge_weights_by_direction_match_pyg(graph_backend, create_graph):
    edges = [make_directed_edges(graph_backend.device, 5) for _ in range(2)]
    edge_indices, edge_weights = zip(*edges, strict=True)
    model = CascadeGCN(
        edge_indices, dim=8, layers=2, transform=False, backend=graph_backend.name, **SIZES
    ).to(graph_backend.device)

    def compute_gradient(output, x):
        return torch.autograd.grad(output.sin().sum(), x, create_graph=create_graph)[0]

    (x,) = make_tables(model.graphs[0], 1)
    first_block = graph_reference.propagate(*edges[0], x.double(), [1 / 3] * 3)
    expected = first_block + graph_reference.propagate(*edges[1], first_block, [1 / 3] * 3)
    actual = torch.cat(model(x[:12], x[12:], edge_weights=edge_weights))
    assert_close(actual, expected)
    grads = compute_gradient(actual, x), compute_gradient(expected, x)
    assert_close(*grads)
    if create_graph:
        assert_close(*(compute_gradient(grad, x) for grad in grads))


@pytest.mark.parametrize("library", ["scipy", "torch"])
@pytest.mark.parametrize("has_mask", [False, True])
def test_graph_weighted_matrix_with_repeats_and_stored_zeros_matches_pyg(
    graph_backend, library, has_mask
):
    pairs = torch.stack([torch.randint(1, 12, (70,)), torch.randint(9, (70,))])
    counts = torch.randint(4, (70,))
    if library == "scipy":
        matrix = scipy.sparse.coo_array((counts.numpy(), pairs.numpy()), shape=(12, 9))
    else:
        matrix = torch.sparse_coo_tensor(pairs, counts.bfloat16(), (12, 9), check_invariants=True)
    graph = BipartiteGraph(matrix, weighted=True).half().to(graph_backend.device)
    edge_index = (pairs[:, counts > 0] + torch.tensor([[0], [12]])).to(graph_backend.device)
    weights = counts[counts > 0].to(graph_backend.device)
    mask = torch.rand(graph.num_edges, device=graph_backend.device) > 0.3 if has_mask else None
    assert_matches_pyg(
        graph_backend,
        graph,
        torch.cat([edge_index, edge_index.flip(0)], 1),
        (weights * mask if has_mask else weights).repeat(2),
        [0.25] * 4,
        edge_weight=mask,
    )


@pytest.mark.parametrize("shape", [(0, 0), (3, 2)])
def test_graph_weighted_without_edges_has_no_values(shape):
    graph = BipartiteGraph(scipy.sparse.csr_array(shape), weighted=True)
    assert graph.values.shape == (0,)
    assert graph.edge_index.shape == (2, 0)


@pytest.mark.parametrize("value", [-1.0, np.nan, np.inf, 1j])
def test_graph_weighted_rejects_invalid_value(value):
    with pytest.raises((ValueError, TypeError), match=r"source must have .* if weighted=True"):
        BipartiteGraph(scipy.sparse.csr_array([[1, value]]), weighted=True)


def test_graph_weighted_rejects_edge_index():
    with pytest.raises(TypeError, match="edge_weight"):
        BipartiteGraph(torch.tensor([[0], [1]]), weighted=True, **SIZES)


@pytest.mark.parametrize("edges", [[(0, 20)], [(0, 20), (20, 0), (20, 20)]])
def test_graph_offset_items_with_one_direction_or_self_loop_raises_with_cause(edges):
    with pytest.raises(IndexError, match="both directions, and no self-loop"):
        BipartiteGraph(torch.tensor(edges).T, **SIZES)
