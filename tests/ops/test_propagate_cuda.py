"""The paths that only the CUDA kernels have, against the reference in float64."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from fastmb import BipartiteGraph, CascadeGCN, edge_dot, edge_softmax, propagate, spmm
from fastmb.ops import backends, graph_tasks
from tests import graph_reference
from tests.ops.graph_inputs import assert_matches_definition, attend, make_tables
from tests.reference import assert_close

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float32: 3e-6, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def make_graph(num_users=60, num_items=33_000):
    """Degrees from 0 to `num_items`: rows that span a thread group, a warp, a block and more."""
    degrees = torch.logspace(0, np.log10(num_items), num_users).round() - 1
    adjacency = torch.rand(num_users, num_items) < degrees[:, None] / (num_items - 1)
    return BipartiteGraph(adjacency.to_sparse()).cuda()


def make_embeddings(graph, dim, dtype=torch.float32, offset=0):
    return [
        torch.randn(n * dim + offset, device="cuda", dtype=dtype)[offset:].view(n, dim)
        for n in (graph.num_users, graph.num_items)
    ]


def assert_matches_reference(graph, embeddings, tolerance=None, **options):
    actual = propagate(graph, *embeddings, layers=2, backend="cuda", **options)
    expected = propagate(graph, *(emb.double() for emb in embeddings), layers=2, **options)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, tolerance or TOLERANCES[embeddings[0].dtype])
    repeated = propagate(graph, *embeddings, layers=2, backend="cuda", **options)
    assert all(map(torch.equal, actual, repeated))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_propagate_dims_and_alignments_match_reference(dtype):
    graph = make_graph()
    assert len(graph.long_blocks)
    for dim, offset in itertools.product([1, 2, 7, 32, 50, 64, 72, 301, 1024], [0, 1, 2]):
        assert_matches_reference(graph, make_embeddings(graph, dim, dtype, offset))


@pytest.mark.parametrize("settings", [(4, 1), (32, 16), (128, 256)], ids=str)
def test_propagate_task_settings_match_reference(settings):
    settings = graph_tasks.TaskSettings(*settings)
    with mock.patch.object(graph_tasks, "choose_task_settings", return_value=settings):
        graph = make_graph()
    edge_weight = torch.rand(2 * graph.num_edges, device="cuda")[::2]
    for weights in (None, edge_weight, edge_weight > 0.5, edge_weight.half()):
        assert_matches_reference(graph, make_embeddings(graph, 40), edge_weight=weights)


def test_propagate_row_of_millions_of_edges_matches_reference():
    num_users = 3_000_000
    edge_index = torch.stack([torch.arange(num_users), torch.zeros(num_users, dtype=torch.int64)])
    graph = BipartiteGraph(edge_index, num_users=num_users, num_items=2).cuda()
    for weights in (None, torch.rand(num_users, device="cuda")):
        # The second layer sums millions of equal terms, whose rounding errors do not cancel.
        assert_matches_reference(graph, make_embeddings(graph, 8), 3e-5, edge_weight=weights)


def test_propagate_table_size_exceeds_int32():
    num_items, dim = 2**21 + 5, 1024
    edge_index = torch.tensor([[0], [num_items - 1]])
    graph = BipartiteGraph(edge_index, num_users=1, num_items=num_items).cuda()
    users, items = make_embeddings(graph, dim, torch.bfloat16)
    outputs = propagate(graph, users, items, layers=1, combine="sum", backend="cuda")
    assert torch.equal(outputs[0][0], users[0] + items[-1])
    assert torch.equal(outputs[1][-2:], torch.stack([items[-2], users[0] + items[-1]]))


def test_propagate_non_finite_row_reaches_only_neighbors():
    graph = BipartiteGraph(torch.eye(40).to_sparse()).cuda()
    users, items = make_embeddings(graph, 64)
    users[0], items[0] = torch.nan, torch.inf
    for output in propagate(graph, users, items, backend="cuda"):
        assert output.isfinite().all(1).tolist() == [False] + [True] * 39


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_edge_dot_dims_and_alignments_match_reference(dtype):
    graph = make_graph()
    for dim, offset in itertools.product([1, 7, 50, 64, 301, 1024], [0, 1, 2]):
        x, y = torch.randn(2 * 33_060 * dim + offset, device="cuda", dtype=dtype)[offset:].view(
            2, -1, dim
        )
        expected = edge_dot(graph, x.double(), y.double())
        assert_close(edge_dot(graph, x, y, backend="cuda"), expected, 3e-6)


def test_attention_long_rows_match_definition():
    graph = make_graph()
    assert_matches_definition(
        partial(attend, graph, backend="cuda"),
        partial(graph_reference.attend, graph.edge_index),
        make_tables(graph, 3, 64),
    )


def test_edge_ops_table_size_exceeds_int32():
    num_items = 2**21 + 5
    edge_index = torch.tensor([[0], [num_items - 1]])
    graph = BipartiteGraph(edge_index, num_users=1, num_items=num_items).cuda()
    x = torch.randn(1 + num_items, 1024, device="cuda", dtype=torch.bfloat16)
    values = edge_softmax(graph, scores := edge_dot(graph, x, x, backend="cuda"))
    assert_close(scores, (x[0].double() @ x[-1].double()).expand(2), 1e-4)
    assert torch.equal(spmm(graph, x, values, backend="cuda")[[0, -1]], x[[-1, 0]])


def test_attention_side_stream_and_graph_replay_equal_eager():
    graph, cuda_graph, stream = make_graph(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    tables = [table.detach() for table in make_tables(graph, 3, 64)]

    def run_attention():
        inputs = [table.detach().requires_grad_() for table in tables]
        output = attend(graph, *inputs, backend="cuda")
        return [output.detach(), *torch.autograd.grad(output, inputs, tables[0])]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        side_stream_results = run_attention()
    torch.cuda.current_stream().wait_stream(stream)
    assert all(map(torch.equal, side_stream_results, run_attention()))
    with torch.cuda.graph(cuda_graph):  # capture fails on any sync
        captured = run_attention()
    for _ in range(3):
        for table in tables:
            table.uniform_()
        cuda_graph.replay()
        assert all(map(torch.equal, captured, run_attention()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_attention_non_current_device_equals_current_device():
    graph = make_graph()
    tables = make_tables(graph, 3, 64)
    expected = attend(graph, *tables)
    actual = attend(graph.to("cuda:1"), *(table.to("cuda:1") for table in tables))
    assert torch.equal(actual.cpu(), expected.cpu())


def make_cascade():
    model = CascadeGCN([make_graph() for _ in range(3)], dim=64, layers=(2, 1, 3), backend="cuda")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.125)
    return model.cuda(), [torch.rand(graph.num_edges, device="cuda") for graph in model.graphs]


def run_step(model, edge_weights, embeddings):
    embeddings = [emb.detach().requires_grad_() for emb in embeddings]
    outputs = model(*embeddings, edge_weights=edge_weights)
    inputs = [*embeddings, model.user_transforms, model.item_transforms]
    grads = torch.autograd.grad(outputs, inputs, embeddings)
    return [*(output.detach() for output in outputs), *grads]


def test_cascade_float32_matches_float64():
    model, edge_weights = make_cascade()
    embeddings = make_embeddings(model, 64)
    actual = run_step(model, edge_weights, embeddings)
    model.backend = "reference"
    expected = run_step(model.double(), edge_weights, [emb.double() for emb in embeddings])
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 3e-6)


def test_cascade_graph_replay_equals_eager():
    model, edge_weights = make_cascade()
    embeddings, cuda_graph = make_embeddings(model, 64), torch.cuda.CUDAGraph()
    run_step(model, edge_weights, embeddings)
    with torch.cuda.graph(cuda_graph):  # capture fails on any sync
        backends.load_extension("cuda").probe(0, torch.cuda.current_stream().cuda_stream)
        captured = run_step(model, edge_weights, embeddings)
    for _ in range(10):
        for tensor in (*embeddings, *edge_weights):
            tensor.uniform_()
        cuda_graph.replay()
        assert all(map(torch.equal, captured, run_step(model, edge_weights, embeddings)))


def test_cascade_concurrent_streams_equal_serial_calls():
    model, edge_weights = make_cascade()
    inputs = [make_embeddings(model, 64) for _ in range(16)]
    expected = [run_step(model, edge_weights, embeddings) for embeddings in inputs]
    torch.cuda.synchronize()

    def run_on_new_stream(embeddings):
        with torch.cuda.stream(torch.cuda.Stream()):
            return run_step(model, edge_weights, embeddings)

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(run_on_new_stream, inputs))
    torch.cuda.synchronize()
    assert all(map(torch.equal, itertools.chain(*actual), itertools.chain(*expected)))


def test_probe_invalid_device_raises():
    with pytest.raises(RuntimeError, match="invalid device"):
        backends.load_extension("cuda").probe(device_index=torch.cuda.device_count(), stream=0)
