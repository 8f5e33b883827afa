"""The graph ops under gradcheck, torch.func, opcheck, torch.compile and a float64 default dtype."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from fastmb import BipartiteGraph, CascadeGCN, propagate, spmm
from tests import graph_reference
from tests.ops.graph_inputs import attend, make_graph, make_tables, make_values
from tests.reference import assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CASES = ["attention", "spmm", "propagate", "cascade"]


def make_case(name, device="cpu", dtype=torch.float32, dim=4):
    """A function of the ops, its definition, and their inputs. Edge weights differ by direction."""
    graph, edge_index = make_graph(device, (5, 4), 0.7)
    edge_weight = torch.rand(edge_index.shape[1], device=device)
    directed_graph = BipartiteGraph(edge_index, num_users=5, num_items=4).to(device)
    tables = make_tables(graph, 3, dim, dtype)
    if name == "attention":
        return partial(attend, graph), partial(graph_reference.attend, edge_index), tables
    if name == "spmm":
        layer = partial(graph_reference.propagate, edge_index, torch.ones_like(edge_weight))
        return partial(spmm, graph), lambda x: layer(x, (0, 1)), tables[:1]
    layers = partial(graph_reference.propagate, edge_index, edge_weight)
    embeddings = [emb.detach().requires_grad_() for emb in tables[0].split([5, 4])]
    if name == "propagate":
        options = {"layer_weights": (0.5, 0, 2), "edge_weight": edge_weight}
        return (
            lambda *emb: torch.cat(propagate(directed_graph, *emb, **options)),
            lambda *emb: layers(torch.cat(emb), (0.5, 0, 2)),
            embeddings,
        )
    model = CascadeGCN([directed_graph] * 3, dim=dim, layers=1, embeddings=False).to(device, dtype)

    def run_model(users, items, user_transforms, item_transforms):
        parameters = {"user_transforms": user_transforms, "item_transforms": item_transforms}
        options = {"edge_weights": [edge_weight] * 3}
        return torch.cat(torch.func.functional_call(model, parameters, (users, items), options))

    def run_definition(users, items, *transforms):
        x = total = layers(torch.cat([users, items]), (0.5, 0.5))
        for user_weight, item_weight in zip(*transforms, strict=True):
            x = layers(torch.cat([x[:5] @ user_weight, x[5:] @ item_weight]), (0.5, 0.5))
            total = total + x
        return total

    transforms = [torch.randn_like(p).requires_grad_() for p in model.parameters()]
    return run_model, run_definition, [*embeddings, *transforms]


@pytest.mark.parametrize("name", CASES)
def test_graph_ops_float64_pass_gradcheck_in_both_modes(name):
    function, definition, inputs = make_case(name, dtype=torch.float64, dim=2)
    assert_close(function(*inputs), definition(*inputs), 1e-14)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def compute_dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "forward_ad": compute_dual_tangent,
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    "grad": lambda function, x: torch.func.grad(function)(x),
    "vmap": lambda function, x: torch.func.vmap(function)(torch.stack([x, x.cos()])),
    "jvp of grad": lambda function, x: TRANSFORMS["jvp"](torch.func.grad(function), x),
    "grad of jvp": lambda function, x: torch.func.grad(partial(TRANSFORMS["jvp"], function))(x),
    "jvp of jvp": lambda function, x: TRANSFORMS["jvp"](partial(TRANSFORMS["jvp"], function), x),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
def test_graph_ops_transform_of_each_input_matches_definition(name, transform, device):
    function, definition, inputs = make_case(name, device)
    inputs = [tensor.detach() for tensor in inputs]

    def compute_loss(implementation, index, x):
        arguments = [x if i == index else tensor.to(x.dtype) for i, tensor in enumerate(inputs)]
        return implementation(*arguments).square().sum()

    for index, x in enumerate(inputs):
        actual = TRANSFORMS[transform](partial(compute_loss, function, index), x)
        expected = TRANSFORMS[transform](partial(compute_loss, definition, index), x.double())
        assert_close(actual, expected, 2e-4)


@pytest.mark.parametrize("transform", ["forward_ad", "jvp", "grad"])
@pytest.mark.parametrize("layer_counts", [(1,), (1, 1)])
def test_edge_weight_derivative_raises(transform, layer_counts):
    graph, _ = make_graph()
    model = CascadeGCN([graph] * len(layer_counts), dim=4, layers=layer_counts)
    with pytest.raises((NotImplementedError, ValueError), match="edge_weight"):
        TRANSFORMS[transform](
            lambda weights: model(edge_weights=[weights] * len(layer_counts))[0].sum(),
            torch.rand(graph.num_edges),
        )


@pytest.mark.parametrize("device", DEVICES)
def test_edge_ops_pass_opcheck(device):
    graph, _ = make_graph(device)
    x, y, values, ops = *make_tables(graph, 2, 16), make_values(graph), torch.ops.fastmb
    arrays = (graph.reverse_entries, graph.indptr, graph.indices, graph.tasks, graph.long_blocks)
    torch.library.opcheck(ops.spmm, (x, values, *arrays, 12, "auto"))
    torch.library.opcheck(ops.edge_dot, (x, y, *arrays, 12, "auto"))
    for op in (ops.edge_softmax, ops.broadcast_row_sums):
        torch.library.opcheck(op, (values, graph.indptr, graph.tasks, 12, "auto"))


@pytest.mark.parametrize("device", DEVICES)
def test_graph_ops_fullgraph_compile_matches_eager(device):
    _, edge_index = make_graph(device)
    edge_index = torch.cat([edge_index, edge_index[:, :3]], 1)
    graph = BipartiteGraph(edge_index, num_users=12, num_items=9).to(device)

    def compute_loss(x, edge_weight):
        options = {"layer_weights": (0.5, 0, 2), "edge_weight": edge_weight}
        x = spmm(graph, torch.cat(propagate(graph, x[:12], x[12:], **options)))
        x = attend(graph, x, x.sin(), x)
        return (x[graph.edge_index[1], 0] * graph.values).sum() + x.square().sum()

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    (x,), edge_weight = make_tables(graph, 1), torch.rand(graph.num_edges, device=device)
    losses = compiled(x, edge_weight), compute_loss(x, edge_weight)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, x)[0] for loss in losses))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_graph_ops_float64_default_dtype_keeps_input_dtype(name, dtype):
    torch.set_default_dtype(torch.float64)
    try:
        function, definition, inputs = make_case(name, dtype=dtype)
        actual, expected = function(*inputs), definition(*inputs)
        grads = [torch.autograd.grad(output.sum(), inputs)[-1] for output in (actual, expected)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.dtype == dtype
    assert_close(actual, expected)
    assert_close(*grads)
