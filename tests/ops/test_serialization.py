"""`torch.save`, and `torch.load` with its default `weights_only=True`."""

import dataclasses
import io

import pytest
import torch

from fastmb import BipartiteGraph, CHCFLoss, spmm
from tests.ops.inputs import make_loss_inputs
from tests.reference import make_pairs


def save_and_load(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_torch_load_pairs_and_criterion_give_same_loss():
    (users, items, *_), observed = make_loss_inputs()
    pairs, criterion = make_pairs(observed), CHCFLoss(9, 37, 2, bounds="user", alpha=0.2)
    loaded_pairs, loaded_batch, loaded_criterion = save_and_load([pairs, pairs[[4, 1]], criterion])
    expected = criterion(users[:2], items, pairs[[4, 1]])
    assert loaded_criterion(users[:2], items, loaded_pairs[[4, 1]]) == expected
    assert loaded_criterion(users[:2], items, loaded_batch) == expected


def test_torch_load_malformed_pairs_raises():
    pairs = make_pairs(make_loss_inputs()[1])
    with pytest.raises(ValueError, match="the loaded Pairs is malformed"):
        save_and_load(dataclasses.replace(pairs, masks=pairs.masks[1:]))


@pytest.mark.parametrize("initial_device", ["meta", "cpu"])
def test_chcf_module_to_empty_keeps_fixed_bounds(initial_device):
    with torch.device(initial_device):
        criterion = CHCFLoss(9, 37, 2, bounds="user")
    assert torch.equal(criterion.to_empty(device="cpu").item_bounds, torch.ones(37, 2))


def test_torch_load_graph_round_trips_and_rejects_invalid_indices(tmp_path):
    graph = BipartiteGraph(torch.tensor([[0, 1, 1], [2, 0, 2]]), num_users=2, num_items=3)
    torch.save(graph, tmp_path / "graph.pt")
    x = torch.randn(5, 4)
    assert torch.equal(spmm(torch.load(tmp_path / "graph.pt"), x), spmm(graph, x))
    graph.indices[0] = 3
    torch.save(graph, tmp_path / "graph.pt")
    with pytest.raises(ValueError, match="out of range"):
        torch.load(tmp_path / "graph.pt")
