import pytest
import torch

from examples import contrastive_lightgcn as example
from fastmb import BipartiteGraph
from tests.contrastive_twin import make_twin_loss
from tests.reference import assert_close


def test_contrastive_example_script_passes_assertions(capsys):
    example.main()
    assert "median viewed item" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_contrastive_example_gradients_match_twin(device):
    observed = torch.rand(90, 120) < 0.04
    observed[0], observed[:, 0] = False, False  # isolated nodes
    edges = observed.nonzero().T
    graph = BipartiteGraph(edges, num_users=90, num_items=120).to(device)
    tables = [torch.randn(count, 16, device=device, requires_grad=True) for count in (90, 120)]
    batch = torch.randint(90, (3, 70), device=device)
    batch[:, 0] = 0
    edge_masks = example.sample_edge_masks(graph, device)

    actual = example.compute_loss(graph, tables, batch, edge_masks)
    expected = make_twin_loss(edges.to(device), 90, 120)(tables, batch, edge_masks)
    assert_close(actual, expected)
    grads = (torch.autograd.grad(loss, tables) for loss in (actual, expected))
    for grad, expected_grad in zip(*grads, strict=True):
        assert_close(grad, expected_grad)
