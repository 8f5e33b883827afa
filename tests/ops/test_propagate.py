import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import BipartiteGraph, propagate
from fastmb.ops import backends
from tests import reference
from tests.reference import assert_close


def make_embeddings(adjacency, dim, device="cpu", dtype=torch.float32):
    return [
        torch.randn(n, dim, device=device, dtype=dtype, requires_grad=True) for n in adjacency.shape
    ]


def assert_matches_reference(
    backend,
    adjacency,
    embeddings,
    layers,
    combine="mean",
    graph=None,
    edge_weight=None,
    tolerance=2e-5,
):
    graph = (graph or BipartiteGraph(adjacency.to_sparse())).to(backend.device)
    options = {"layers": layers, "combine": combine, "edge_weight": edge_weight}
    actual = torch.cat(propagate(graph, *embeddings, **options, backend=backend.name))
    expected = torch.cat(
        reference.propagate(adjacency.to(backend.device), *embeddings, layers, combine)
    )
    assert actual.dtype == embeddings[0].dtype
    assert_close(actual, expected, tolerance)
    grad_output = torch.randn_like(actual)
    grads = [
        torch.cat(torch.autograd.grad(output, embeddings, grad_output))
        for output in (actual, expected)
    ]
    assert_close(*grads, tolerance)


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    dim=st.integers(1, 150),
    density=st.sampled_from([0, 0.05, 1]),
    layers=st.integers(0, 4),
    combine=st.sampled_from(["mean", "sum"]),
)
@pytest.mark.sanitize
def test_propagate_random_inputs_match_reference(
    graph_backend, shape, dim, density, layers, combine
):
    torch.manual_seed(dim)
    adjacency = torch.rand(shape) < density
    assert_matches_reference(
        graph_backend,
        adjacency,
        make_embeddings(adjacency, dim, graph_backend.device),
        layers,
        combine,
    )


@pytest.mark.parametrize("dim", [64, 1024])
def test_propagate_high_degree_rows_are_independent_of_thread_count(
    graph_backend, dim, set_num_threads
):
    adjacency = torch.rand(300, 700) < 0.01
    adjacency[5], adjacency[:, 9] = True, True
    embeddings = make_embeddings(adjacency, dim, graph_backend.device)
    assert_matches_reference(graph_backend, adjacency, embeddings, 3)
    graph, results = BipartiteGraph(adjacency.to_sparse()).to(graph_backend.device), []
    for num_threads in (1, 3):
        set_num_threads(num_threads)
        results.append(torch.cat(propagate(graph, *embeddings, backend=graph_backend.name)))
    assert torch.equal(*results)


@pytest.mark.parametrize("is_bidirectional", [False, True])
@pytest.mark.sanitize
def test_propagate_edge_weights_follow_input_order(graph_backend, is_bidirectional):
    weighted = torch.rand(12, 9) * (torch.rand(12, 9) < 0.4)
    index = weighted.nonzero().T
    weighted[0] = 0  # dropout removes all of a user's edges
    weights = weighted[index[0], index[1]]
    if is_bidirectional:
        index = index + torch.tensor([[0], [12]])
        index, weights = torch.cat([index, index.flip(0)], 1), weights.repeat(2)
    order = torch.randperm(len(weights))
    graph = BipartiteGraph(index[:, order], num_users=12, num_items=9)
    embeddings, weights = (
        make_embeddings(weighted, 10, graph_backend.device),
        weights[order].to(graph_backend.device),
    )
    assert_matches_reference(
        graph_backend, weighted, embeddings, 2, graph=graph, edge_weight=weights
    )


def test_propagate_strided_inputs_match_reference(graph_backend):
    adjacency = torch.rand(12, 9) < 0.4
    assert_matches_reference(
        graph_backend,
        adjacency,
        [t[:, 1::2] for t in make_embeddings(adjacency, 16, graph_backend.device)],
        2,
    )


@pytest.mark.parametrize("dim", [16, 32, 33, 64, 150])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.sanitize
def test_propagate_16_bit_inputs_match_reference(graph_backend, dtype, tolerance, dim):
    adjacency = torch.rand(30, 200) < 0.7  # rows long enough that 16-bit sums would fail
    assert_matches_reference(
        graph_backend,
        adjacency,
        make_embeddings(adjacency, dim, graph_backend.device, dtype),
        2,
        tolerance=tolerance,
    )


def test_propagate_autocast_returns_bfloat16_and_preserves_nan():
    adjacency = torch.eye(4, 5).bool()
    graph, (users, items) = BipartiteGraph(adjacency.to_sparse()), make_embeddings(adjacency, 64)
    items.data[0, :2] = torch.tensor([torch.nan, torch.inf])
    with torch.autocast("cpu"):
        output = propagate(graph, users, items)[0]
    assert output.dtype == torch.bfloat16
    assert output[0, 0].isnan()
    assert output[0, 1].isinf()
    assert_close(output[1:], propagate(graph, users, items)[0][1:], 1e-2)
    assert torch.autograd.grad(output.sum(), users)[0].dtype == torch.float32


def test_graph_merges_duplicate_edges():
    graph = BipartiteGraph(
        scipy.sparse.coo_array(([1] * 6, ([0] * 6, [0] * 5 + [1])), shape=(1, 2))
    )
    embeddings = make_embeddings(torch.ones(1, 2), 3)
    assert_close(
        propagate(graph, *embeddings)[0], reference.propagate(torch.ones(1, 2), *embeddings, 3)[0]
    )


def test_propagate_float64_passes_gradcheck_and_gradgradcheck():
    adjacency = torch.rand(4, 5) < 0.5
    graph, embeddings = (
        BipartiteGraph(adjacency.to_sparse()),
        make_embeddings(adjacency, 2, dtype=torch.float64),
    )
    assert_close(
        propagate(graph, *embeddings)[0], reference.propagate(adjacency, *embeddings, 3)[0], 1e-14
    )
    assert torch.autograd.gradcheck(lambda *t: propagate(graph, *t), embeddings)
    assert torch.autograd.gradgradcheck(lambda *t: propagate(graph, *t), embeddings)


def test_graph_dtype_cast_preserves_values():
    adjacency = torch.rand(12, 9) < 0.4
    graph, embeddings = BipartiteGraph(adjacency.to_sparse()), make_embeddings(adjacency, 4)
    expected = propagate(graph, *embeddings)[0]
    assert torch.equal(propagate(graph.bfloat16().float(), *embeddings)[0], expected)
    assert not graph.state_dict()


@pytest.mark.parametrize(
    ("field", "value"), [("indices", 99), ("indices", -1), ("indptr", 10**9), ("indptr", -3)]
)
@pytest.mark.sanitize
def test_propagate_rejects_malformed_graph(graph_backend, field, value):
    if graph_backend.name == "cuda":
        pytest.skip("a graph is checked when it is built")
    graph = BipartiteGraph(torch.ones(3, 4).to_sparse()).to(graph_backend.device)
    getattr(graph, field)[2] = value
    with pytest.raises((IndexError, ValueError), match="graph"):
        propagate(
            graph,
            *make_embeddings(torch.ones(3, 4), 8, graph_backend.device),
            backend=graph_backend.name,
        )


@pytest.mark.parametrize("field", ["indptr", "indices", "edge_ids"])
@pytest.mark.parametrize("value", [-3, 10**9])
@pytest.mark.sanitize
def test_normalize_edges_rejects_malformed_graph(graph_backend, field, value):
    if graph_backend.name not in backends.CPU_BACKENDS:
        pytest.skip("only the CPU kernels check these indices")
    graph = BipartiteGraph(torch.ones(3, 4).to_sparse())
    getattr(graph, field)[2] = value
    with pytest.raises((IndexError, ValueError), match="graph"):
        graph.get_arrays(torch.float32, torch.ones(12), graph_backend.name)


@pytest.mark.parametrize("via_meta", [False, True])
def test_graph_to_empty_keeps_edges(graph_backend, via_meta):
    adjacency = torch.rand(12, 9) < 0.4
    graph = BipartiteGraph(adjacency.to_sparse())
    graph = (graph.to("meta").half() if via_meta else graph).to_empty(device=graph_backend.device)
    assert_matches_reference(
        graph_backend,
        adjacency,
        make_embeddings(adjacency, 4, graph_backend.device),
        2,
        graph=graph,
    )


def test_propagate_mixed_dtypes_keep_their_dtypes(graph_backend):
    adjacency = torch.rand(12, 9) < 0.4
    graph = BipartiteGraph(adjacency.to_sparse()).to(graph_backend.device)
    users, items = make_embeddings(adjacency, 8, graph_backend.device)
    users = users.bfloat16()
    actual = propagate(graph, users, items, backend=graph_backend.name)
    assert [output.dtype for output in actual] == [torch.bfloat16, torch.float32]
    assert_close(actual[1], reference.propagate(adjacency.to(items.device), users, items, 3)[1])


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0)])
def test_propagate_without_users_or_items_scales_input(graph_backend, shape):
    adjacency = torch.zeros(shape)
    assert_matches_reference(
        graph_backend, adjacency, make_embeddings(adjacency, 4, graph_backend.device), 2
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_propagate_ops_pass_opcheck(device):
    adjacency = torch.rand(12, 9) < 0.4
    graph = BipartiteGraph(adjacency.to_sparse()).to(device)
    inputs = (*make_embeddings(adjacency, 16, device), *graph.get_arrays(torch.float32))
    torch.library.opcheck(torch.ops.fastmb.propagate, (*inputs, None, [0.5, 0.0, 2.0], "auto"))
    edge_weight = torch.rand(graph.num_edges, device=device)
    inputs = (edge_weight, graph.indptr, graph.indices, graph.edge_ids, graph.tasks)
    torch.library.opcheck(torch.ops.fastmb.normalize_edges, (*inputs, 12, "auto"))


def test_propagate_invalid_argument_raises_with_name():
    graph, (users, items) = (
        BipartiteGraph(torch.ones(3, 4).to_sparse()),
        make_embeddings(torch.ones(3, 4), 2),
    )
    for name, value in [
        ("user_emb", items),
        ("item_emb", users),
        ("graph", torch.ones(3, 4)),
        ("layers", -1),
        ("combine", "max"),
        ("edge_weight", torch.ones(11)),
        ("edge_weight", -torch.ones(12)),
        ("edge_weight", torch.ones(12, requires_grad=True)),
    ]:
        with pytest.raises((ValueError, TypeError), match=name):
            propagate(**{"graph": graph, "user_emb": users, "item_emb": items, name: value})
    with pytest.raises(IndexError, match="item index 4"):
        BipartiteGraph(torch.tensor([[0], [4]]), num_users=3, num_items=4)
    with pytest.raises(TypeError, match="num_users"):
        BipartiteGraph(torch.tensor([[0], [1]]))
