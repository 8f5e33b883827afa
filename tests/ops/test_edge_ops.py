"""`spmm`, `edge_dot` and `edge_softmax` on every backend."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import BipartiteGraph, edge_dot, edge_softmax, spmm
from tests import graph_reference
from tests.ops.graph_inputs import (
    assert_matches_definition,
    attend,
    make_graph,
    make_tables,
    make_values,
)
from tests.reference import assert_close


def assert_ops_match_definitions(backend, graph, edge_index, x, y, values, tolerance=2e-5):
    for op, definition, inputs in (
        (spmm, graph_reference.spmm, (x, values)),
        (edge_dot, graph_reference.edge_dot, (x, y)),
        (edge_softmax, partial(graph_reference.edge_softmax, num_nodes=len(x)), (values,)),
    ):
        function = partial(op, graph, backend=backend.name)
        assert_matches_definition(function, partial(definition, edge_index), inputs, tolerance)


@given(
    shape=st.tuples(st.integers(0, 40), st.integers(0, 40)),
    dim=st.integers(1, 150) | st.sampled_from([64, 300, 1024]),
    density=st.sampled_from([0.3, 0, 0.05, 1]),
)
@pytest.mark.sanitize
def test_edge_ops_random_inputs_match_definitions(graph_backend, shape, dim, density):
    torch.manual_seed(dim)
    graph, edge_index = make_graph(graph_backend.device, shape, density)
    assert torch.equal(graph.edge_index, edge_index)
    inputs = (*make_tables(graph, 2, dim), make_values(graph))
    assert_ops_match_definitions(graph_backend, graph, edge_index, *inputs)


@pytest.mark.parametrize("dim", [5, 33, 64])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_edge_ops_16_bit_inputs_match_definitions(graph_backend, dtype, tolerance, dim):
    graph, edge_index = make_graph(graph_backend.device, (6, 400), 0.9)
    inputs = (*make_tables(graph, 2, dim, dtype), make_values(graph, dtype))
    assert_ops_match_definitions(graph_backend, graph, edge_index, *inputs, tolerance)


def test_edge_ops_strided_inputs_and_gradients_equal_contiguous_ones(graph_backend):
    graph, _ = make_graph(graph_backend.device)
    x, y = (table.T.contiguous().T[:, 1::2] for table in make_tables(graph, 2, 32))
    values = make_values(graph).repeat_interleave(2)[1::2]
    for op, inputs in ((spmm, (x, values)), (edge_dot, (x, y)), (edge_softmax, (values,))):
        actual = op(graph, *inputs, backend=graph_backend.name)
        expected = op(graph, *(t.contiguous() for t in inputs), backend=graph_backend.name)
        assert torch.equal(actual, expected)
        grads = torch.autograd.grad(actual, inputs, actual.new_ones(()).expand_as(actual))
        expected_grads = torch.autograd.grad(expected, inputs, torch.ones_like(expected))
        assert all(map(torch.equal, grads, expected_grads))


def test_spmm_default_values_are_normalized(graph_backend):
    graph, edge_index = make_graph(graph_backend.device)
    values = graph_reference.normalize(edge_index, torch.ones_like(edge_index[0]).double(), 21)
    assert_close(graph.values, values, 1e-7)
    assert_matches_definition(
        partial(spmm, graph, backend=graph_backend.name),
        partial(graph_reference.spmm, edge_index, values=values),
        make_tables(graph, 1),
    )


@pytest.mark.parametrize("fill_value", [1e30, torch.inf, torch.nan])
def test_spmm_isolated_nodes_get_exactly_zero(graph_backend, fill_value):
    graph, _ = make_graph(graph_backend.device)
    (x,) = make_tables(graph, 1)
    x.data[[0, 12]] = fill_value
    output = spmm(graph, x, backend=graph_backend.name)
    assert output.isfinite().all()
    assert not output[[0, 12]].any()


def test_attention_is_independent_of_thread_count(graph_backend, set_num_threads):
    graph, edge_index = make_graph(graph_backend.device, (150, 700), 0.3)
    inputs, results = make_tables(graph, 3, 24), []
    function = partial(attend, graph, backend=graph_backend.name)
    for num_threads in (1, 3):
        set_num_threads(num_threads)
        output = function(*inputs)
        results.append([output, *torch.autograd.grad(output, inputs, inputs[0])])
    assert all(map(torch.equal, *results))
    assert_matches_definition(function, partial(graph_reference.attend, edge_index), inputs)


def test_attention_shared_input_and_retained_graph_doubles_gradient(graph_backend):
    graph, edge_index = make_graph(graph_backend.device)
    (x,) = make_tables(graph, 1)
    original, loss = x.detach().clone(), -2.5 * attend(graph, x, x, x, graph_backend.name).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    expected = -5 * graph_reference.attend(edge_index, *[x.double()] * 3).sum()
    assert_close(x.grad, torch.autograd.grad(expected, x)[0])
    assert torch.equal(x, original)


def test_edge_ops_autocast_and_mixed_dtypes_have_documented_dtypes(graph_backend):
    graph, edge_index = make_graph(graph_backend.device)
    queries, keys, x = make_tables(graph, 3, 64)
    with torch.autocast(graph_backend.device, torch.bfloat16):
        assert edge_dot(graph, queries, keys).dtype == torch.float32
        assert edge_softmax(graph, make_values(graph, torch.bfloat16)).dtype == torch.float32
        output = assert_matches_definition(
            partial(attend, graph, backend=graph_backend.name),
            partial(graph_reference.attend, edge_index),
            (queries.bfloat16(), keys, x),
            2e-2,
        )
    assert output.dtype == torch.bfloat16


def test_edge_dot_float16_result_exceeds_float16_range(graph_backend):
    graph, _ = make_graph(graph_backend.device)
    x = torch.full((21, 64), 64, dtype=torch.float16, device=graph_backend.device)
    assert (edge_dot(graph, x, x, backend=graph_backend.name) == 64**3).all()


@pytest.mark.parametrize("scale", [30, 1e4, 5e37])
def test_edge_softmax_large_scores_match_definition(graph_backend, scale):
    graph, edge_index = make_graph(graph_backend.device, (30, 30))
    scores = make_values(graph).detach() * scale
    expected = graph_reference.edge_softmax(edge_index, scores.double(), 60)
    assert_close(edge_softmax(graph, scores, backend=graph_backend.name), expected, 1e-6)


@pytest.mark.sanitize
def test_edge_softmax_non_finite_scores_affect_only_their_target(graph_backend):
    graph = BipartiteGraph(torch.ones(5, 2).to_sparse()).to(graph_backend.device)
    inf, nan = torch.inf, torch.nan
    scores = [-inf, 3, -inf, -inf, nan, 1, 1, inf, 2, 2] + [0] * 10
    scores = torch.tensor(scores, device=graph_backend.device, requires_grad=True)
    actual = edge_softmax(graph, scores, backend=graph_backend.name)
    expected = actual.new_tensor([0, 1, 0, 0, nan, nan, nan, nan, 0.5, 0.5] + [0.2] * 10)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not torch.autograd.grad(actual, scores, torch.randn_like(actual))[0][:4].any()


@pytest.mark.parametrize("dim", [3, 50])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_edge_dot_non_finite_row_reaches_only_its_edges(graph_backend, value, dim):
    graph, edge_index = make_graph(graph_backend.device)
    x, y = make_tables(graph, 2, dim)
    x.data[3, -3], y.data[15, -3] = value, value
    is_affected = (edge_index[1] == 3) | (edge_index[0] == 15)
    assert torch.equal(edge_dot(graph, x, y, backend=graph_backend.name).isfinite(), ~is_affected)


@pytest.mark.parametrize(
    ("field", "value"), [("indices", 99), ("indices", -1), ("indptr", 10**9), ("indptr", -3)]
)
@pytest.mark.sanitize
def test_edge_ops_reject_malformed_graph(graph_backend, field, value):
    if graph_backend.name == "cuda":
        pytest.skip("a graph is checked when it is built")
    graph, _ = make_graph(graph_backend.device)
    x, values = *make_tables(graph, 1), make_values(graph)
    getattr(graph, field)[2] = value
    calls = [(spmm, x, values), (edge_dot, x, x), (edge_softmax, values)]
    for op, *inputs in calls if field == "indptr" else calls[:2]:
        with pytest.raises((IndexError, ValueError), match="graph"):
            op(graph, *inputs, backend=graph_backend.name)


def test_edge_ops_invalid_argument_raises_with_name():
    graph, _ = make_graph()
    x, values = *make_tables(graph, 1), make_values(graph)
    invalid_tables = [x[1:], x[:, :0], x[0], x.long(), x.to("meta"), x.to_sparse(), None]
    invalid_vectors = [values[1:], values[:, None], values.to("meta"), values.cfloat(), [1.0]]
    invalid_values = {
        "graph": [None, graph.edge_index],
        "x": invalid_tables,
        "y": [*invalid_tables, x[:, 1:]],
        "values": invalid_vectors,
        "scores": invalid_vectors,
        "backend": ["triton"],
    }
    for op, kwargs in (
        (spmm, {"x": x, "values": values}),
        (edge_dot, {"x": x, "y": x}),
        (edge_softmax, {"scores": values}),
    ):
        kwargs |= {"graph": graph, "backend": "auto"}
        for name in kwargs:
            for value in invalid_values[name]:
                with pytest.raises((ValueError, TypeError), match=f"^{name} "):
                    op(**kwargs | {name: value})
