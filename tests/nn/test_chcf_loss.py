import pytest
import torch
from torch import nn

from fastmb import CHCFLoss
from fastmb.data.holdout import split_holdout
from fastmb.data.ids import IdIndex
from fastmb.evaluation.metrics import compute_dot_product_ranks, index_held_out_pairs
from fastmb.inference import baselines
from fastmb.inference.catalog import Catalog
from fastmb.inference.history import History
from tests import reference
from tests.factories import make_small_dataset


def test_chcf_module_defaults_with_adam_outperform_popularity():
    data, held_out = split_holdout(make_small_dataset(), "random", seed=0)
    users, items = nn.Embedding(data.num_users, 32), nn.Embedding(data.num_items, 32)
    criterion = CHCFLoss(data.num_users, data.num_items, 3)
    optimizer = torch.optim.Adam(nn.ModuleList([users, items, criterion]).parameters(), lr=0.01)
    for _ in range(100):
        for batch in torch.randperm(data.num_users).split(64):
            optimizer.zero_grad()
            criterion(users(batch), items.weight, data.pairs[batch]).backward()
            optimizer.step()

    held_out_pairs = index_held_out_pairs(
        held_out, IdIndex(data.user_ids), IdIndex(data.item_ids), data.pairs
    )
    catalog = Catalog(torch.empty(data.num_items, 0), History.from_interactions(data))
    popularity_ranker = baselines.build_popularity_ranker(catalog, data.pairs)
    hit_rate, baseline_hit_rate = (
        (compute_dot_product_ranks(*vectors, held_out_pairs, data.pairs.only(-1)) <= 10)
        .float()
        .mean()
        for vectors in [
            (users.weight, criterion.ranking_vectors(items.weight)),
            (popularity_ranker.user_vectors, popularity_ranker.item_vectors),
        ]
    )
    assert hit_rate > 2 * baseline_hit_rate
    assert (criterion.user_bounds.mean(0) * criterion.item_bounds.mean(0))[-1] > 0.5


@pytest.mark.parametrize(
    ("bounds", "learned"),
    [
        ("both", {"user_bounds", "item_bounds"}),
        ("user", {"user_bounds"}),
        ("item", {"item_bounds"}),
    ],
)
def test_chcf_module_bounds_option_selects_learned_parameters(bounds, learned):
    observed, batch = torch.rand(2, 6, 9) < 0.3, torch.tensor([4, 0, 4])
    users, items = torch.randn(3, 5), torch.randn(9, 5)
    criterion = CHCFLoss(6, 9, 2, bounds=bounds, initial_bounds=[1, 2], alpha=0.3)
    loss = criterion(users, items, reference.make_pairs(observed)[batch])
    initial_bounds = torch.tensor([1.0, 2.0]).expand(9, 2)
    expected = reference.chcf_loss(
        users, items, torch.ones(3, 2), initial_bounds, observed[:, batch], alpha=0.3
    )
    reference.assert_close(loss, expected)
    loss.backward()
    assert {name for name, p in criterion.named_parameters() if p.grad.any()} == learned


def test_ranking_vectors_clamps_non_positive_bounds():
    criterion = CHCFLoss(1, 3, 1)
    criterion.item_bounds.data = torch.tensor([[2.0], [0.0], [-1.0]])
    assert criterion.ranking_vectors(torch.ones(3, 1)).flatten().tolist() == [0.5, 100, 100]


def test_chcf_module_rejects_pairs_shape_mismatch():
    pairs = reference.make_pairs(torch.rand(2, 6, 9) < 0.3)
    with pytest.raises(ValueError, match="positives"):
        CHCFLoss(7, 9, 2)(torch.randn(6, 4), torch.randn(9, 4), pairs)


@pytest.mark.parametrize(
    ("name", "value"), [("reduction", "max"), ("backend", "fastest"), ("backend", "cuda")]
)
def test_chcf_module_invalid_option_raises_in_constructor(name, value):
    with pytest.raises(ValueError, match=f"{name} must be one of .*; got '{value}'"):
        CHCFLoss(6, 9, 2, **{name: value})
