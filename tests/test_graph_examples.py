import copy

import pytest
import torch

from examples import edge_attention, normalized_cascade
from tests import graph_twins
from tests.ops.graph_inputs import make_graph
from tests.reference import assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_gradients_match(loss, model, twin_loss, twin):
    assert_close(loss, twin_loss)
    grads = torch.autograd.grad(loss, list(model.parameters()))
    twin_grads = torch.autograd.grad(twin_loss, list(twin.parameters()))
    for grad, twin_grad in zip(grads, twin_grads, strict=True):
        assert_close(grad, twin_grad)


@pytest.mark.parametrize("example", [normalized_cascade, edge_attention], ids=lambda m: m.__name__)
def test_graph_example_passes_assertions(example, capsys):
    example.main()
    assert "training purchase" in capsys.readouterr().out


@pytest.mark.parametrize("device", DEVICES)
def test_normalized_cascade_with_isolated_nodes_has_gradients_of_twin(device):
    cases = [make_graph(device, (40, 30), density) for density in (0.3, 0.05, 0.02)]
    graphs, edge_indices = zip(*cases, strict=True)
    model = normalized_cascade.NormalizedCascade(list(graphs), dim=16).to(device)
    twin = copy.deepcopy(model).double()
    layers = [graph_twins.make_sparse_layer(index, 70, torch.float64) for index in edge_indices]
    batches = [normalized_cascade.sample_triples(graph, 64) for graph in graphs]
    loss = normalized_cascade.compute_loss(model(), batches)
    twin_blocks = graph_twins.run_normalized_cascade(twin, layers)
    assert_gradients_match(loss, model, normalized_cascade.compute_loss(twin_blocks, batches), twin)


@pytest.mark.parametrize("device", DEVICES)
def test_edge_attention_with_isolated_nodes_has_gradients_of_twin(device):
    graph, edge_index = make_graph(device, (40, 30), 0.2)
    model = edge_attention.EdgeAttention(graph, dim=16).to(device)
    torch.nn.init.normal_(model.embedding, std=0.5)  # far from uniform attention
    twin = copy.deepcopy(model).double()
    batch = edge_attention.sample_batch(graph.get_edge_index(), 30, 64)
    loss = edge_attention.compute_loss(*model(), *batch)
    twin_embeddings = graph_twins.run_edge_attention(twin, edge_index)
    assert_gradients_match(loss, model, edge_attention.compute_loss(*twin_embeddings, *batch), twin)
