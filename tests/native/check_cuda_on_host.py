"""Run by test_sanitizers.py, in a process that has the sanitizers loaded."""

import contextlib
import itertools
import sys
from functools import partial
from unittest import mock

import torch

from fastmb import BipartiteGraph, CascadeGCN, propagate
from fastmb.ops import cascade, cascade_backward, edge_softmax, graph_tasks, normalize_edges, spmm
from fastmb.ops import propagate as propagate_module
from fastmb.ops.executor import Executor
from tests import graph_reference, reference
from tests.native.build import load_module
from tests.ops.graph_inputs import attend

OP_MODULES = (cascade, cascade_backward, edge_softmax, normalize_edges, propagate_module, spmm)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
extension = load_module(sys.argv[1])
torch.manual_seed(0)
# Fills torch.empty with NaN, which exposes an element that no thread writes.
torch.use_deterministic_algorithms(True)


def run_in_both_orders(function, *args, **kwargs):
    """`function`'s tensors from the CUDA source, which must not depend on the order of threads."""
    results = []
    for is_reversed in (0, 1):
        executor = Executor("cuda", extension, (0, is_reversed))
        with contextlib.ExitStack() as stack:
            for module in OP_MODULES:
                stack.enter_context(
                    mock.patch.object(module, "choose_executor", return_value=executor)
                )
            results.append(function(*args, **kwargs))
    assert all(map(torch.equal, *results))
    return results[0]


def build_graph(adjacency, tasks_per_block):
    # Short segments give a small graph rows that span a warp, a block and several blocks.
    settings = graph_tasks.TaskSettings(tasks_per_block, segment_length=4)
    with (
        mock.patch.object(graph_tasks, "choose_task_settings", return_value=settings),
        mock.patch.object(graph_tasks, "MAX_SEGMENT_LENGTH", 11),
    ):
        return BipartiteGraph(adjacency.to_sparse())


def make_table(row_count, dim, dtype, offset):
    return torch.randn(row_count * dim + offset, dtype=dtype)[offset:].view(row_count, dim)


def differentiate(output, inputs, grad_output):
    return output, *torch.autograd.grad(output, inputs, grad_output)


def check_propagate(adjacency, dim, dtype, *, layers=2, offset=0, tasks_per_block=16):
    graph = build_graph(adjacency, tasks_per_block)
    edge_weight = adjacency[adjacency != 0] if adjacency.is_floating_point() else None
    embeddings = [make_table(n, dim, dtype, offset) for n in adjacency.shape]
    actual = run_in_both_orders(
        propagate, graph, *embeddings, layers=layers, edge_weight=edge_weight
    )
    expected = reference.propagate(adjacency, *embeddings, layers)
    reference.assert_close(torch.cat(actual), torch.cat(expected), TOLERANCES[dtype])


def check_edge_dot(adjacency, dim, dtype, *, offset):
    graph = build_graph(adjacency, 16)
    x, y = (make_table(sum(adjacency.shape), dim, dtype, offset) for _ in range(2))
    (actual,) = run_in_both_orders(lambda: [spmm.edge_dot(graph, x, y)])
    expected = graph_reference.edge_dot(graph.edge_index, x.double(), y.double())
    reference.assert_close(actual, expected)


def check_edge_softmax_non_finite(adjacency):
    graph = build_graph(adjacency, 16)
    scores, targets = 50 * torch.randn_like(graph.values), graph.edge_index[1]
    scores[(targets == 11) | (torch.rand_like(scores) < 0.1)] = -torch.inf
    scores[(targets == 1).nonzero()[-1]] = torch.nan
    expected = edge_softmax.edge_softmax(graph, scores, backend="reference")
    # NaN does not equal itself, so it becomes -1.
    (actual,) = run_in_both_orders(
        lambda: [edge_softmax.edge_softmax(graph, scores).nan_to_num(-1)]
    )
    reference.assert_close(actual, expected.nan_to_num(-1))


def check_attention(adjacency, tasks_per_block):
    graph = build_graph(adjacency, tasks_per_block)
    *inputs, grad_output = (torch.randn(sum(adjacency.shape), 4).requires_grad_() for _ in range(4))
    compute_results = partial(differentiate, inputs=inputs, grad_output=grad_output)
    actual = run_in_both_orders(lambda: compute_results(attend(graph, *inputs)))
    expected = compute_results(graph_reference.attend(graph.edge_index, *inputs))
    for tensors in zip(actual, expected, strict=True):
        reference.assert_close(*tensors)


def check_cascade(shape, dim, dtype, layers):
    observed = torch.rand(len(layers), *shape) < 0.1
    model = CascadeGCN([matrix.to_sparse() for matrix in observed], dim=dim, layers=layers)
    parameters = [torch.nn.init.normal_(p, std=dim**-0.5) for p in model.to(dtype).parameters()]
    grad_output = torch.randn(sum(shape), dim, dtype=dtype)
    actual = run_in_both_orders(lambda: differentiate(torch.cat(model()), parameters, grad_output))
    expected = differentiate(reference.cascade(model, observed), parameters, grad_output)
    for tensors in zip(actual, expected, strict=True):
        reference.assert_close(*tensors, TOLERANCES[dtype])


adjacency = torch.rand(12, 200) < torch.linspace(0, 0.3, 12)[:, None] ** 1.5
adjacency[1] = True
# Each access size, a partial slice, and a view that breaks the alignment.
for (dim, offset), dtype in itertools.product([(72, 0), (34, 0), (1, 0), (8, 1)], TOLERANCES):
    check_propagate(adjacency, dim, dtype, offset=offset, layers=1 + (dim == 8))
    check_edge_dot(adjacency[:, :100], dim, dtype, offset=offset)
check_propagate(adjacency.T, 130, torch.float32, layers=1, tasks_per_block=4)
check_propagate(adjacency, 4, torch.float32, layers=3, tasks_per_block=128)
check_propagate(adjacency * torch.rand(adjacency.shape), 4, torch.float32)
check_propagate(adjacency[:, :20] * 2.0**-140, 4, torch.float32, layers=1)  # subnormal degrees
check_propagate(torch.zeros(3, 2), 4, torch.float32)

check_edge_softmax_non_finite(adjacency)
check_attention(adjacency, tasks_per_block=16)
check_attention(adjacency.T[:40], tasks_per_block=4)
check_attention(torch.zeros(3, 2), tasks_per_block=4)

check_cascade((70, 9), 68, torch.float32, (1, 1))  # partial tiles on every axis
check_cascade((9, 130), 7, torch.float32, (1, 0, 2))
check_cascade((9, 5), 16, torch.bfloat16, (1, 1, 1, 1, 1))  # more addends than a launch takes
check_cascade((9, 5), 6, torch.float16, (1, 1))
print("checked")
