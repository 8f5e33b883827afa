"""One score for each pair, in `score_pairs`, `top_k` and `rank_of`, whatever else is in a call."""

import pytest
import torch

from fastmb import rank_of, top_k
from fastmb.ops.ranking import score_pairs
from tests.reference import assert_close, make_pairs


def score_all_pairs(user_emb, item_emb, backend_name):
    shape = (len(user_emb), len(item_emb))
    indices = torch.cartesian_prod(*[torch.arange(size, device=user_emb.device) for size in shape])
    return score_pairs(user_emb, item_emb, *indices.T, backend=backend_name).view(shape)


def assert_ranking_follows_scores(users, items, k, backend_name):
    excluded = torch.rand(len(users), len(items), device=users.device) < 0.05
    options = {"exclude": make_pairs(excluded[None]), "backend": backend_name}
    all_scores = score_all_pairs(users, items, backend_name)
    assert_close(all_scores, users.double() @ items.double().T)
    eligible_scores = all_scores.masked_fill(excluded, -torch.inf)
    expected = eligible_scores.sort(descending=True, stable=True)
    scores, indices = top_k(users, items, k, **options)
    assert torch.equal(scores, expected.values[:, :k])
    assert torch.equal(indices, expected.indices[:, :k])
    targets = torch.randint(len(items), (len(users), 3), device=users.device)
    counts = (eligible_scores[:, None] >= all_scores.gather(1, targets)[:, :, None]).sum(2)
    assert torch.equal(
        rank_of(users, items, targets, **options), counts + excluded.gather(1, targets)
    )


# Each shape takes another path of the C++ `top_k`: rows, tiles, rows for a large k, and bounds.
@pytest.mark.parametrize(
    ("num_users", "dim", "k"), [(1, 64, 5), (20, 50, 5), (70, 7, 200), (260, 64, 5), (9, 200, 5)]
)
@pytest.mark.parametrize("spread", [1e-7, 1e-5, 1.0])
@pytest.mark.sanitize
def test_ranking_near_ties_follow_score_pairs(backend, num_users, dim, k, spread):
    num_items = 500
    if backend == ("triton", "cpu"):
        if (num_users, spread) != (1, 1e-7):
            pytest.skip("too slow to interpret")
        num_items = 60
    users = torch.randn(num_users, dim)
    items = torch.randn(dim) + spread * torch.randn(num_items, dim)
    assert_ranking_follows_scores(
        users.to(backend.device), items.to(backend.device), k, backend.name
    )


def test_ranking_float64_near_ties_follow_score_pairs():
    users = torch.randn(20, 50, dtype=torch.float64)
    items = torch.randn(50).double() + 1e-16 * torch.randn(301, 50, dtype=torch.float64)
    assert_ranking_follows_scores(users, items, 5, "auto")


def test_ranking_cancelling_products_follow_score_pairs(backend):
    if backend == ("triton", "cpu"):
        pytest.skip("too slow to interpret")
    users, items = torch.ones(20, 40), torch.randn(300, 40)
    items[:, 3], items[:, 30] = 1e12, -1e12
    users, items = users.to(backend.device), items.to(backend.device)
    expected = score_all_pairs(users, items, backend.name).sort(descending=True, stable=True)
    assert torch.equal(top_k(users, items, 5, backend=backend.name)[1], expected.indices[:, :5])


@pytest.mark.parametrize("num_users", [2, 40, 260])
@pytest.mark.parametrize("sign", [1, -1])
def test_ranking_single_overflowing_score_raises(backend, num_users, sign):
    if backend.name == "triton" or backend.device == "cuda":
        pytest.skip("a GPU cannot raise")
    users, items = torch.rand(num_users, 8), torch.rand(400, 8)
    users[-1, 0], items[205, 1] = 1e30, 1e15
    assert_ranking_follows_scores(users, items, 3, backend.name)
    items[205, 0] = sign * 1e15
    with pytest.raises(ValueError, match="overflow"):
        top_k(users, items, 3, backend=backend.name)
    with pytest.raises(ValueError, match="overflow"):
        rank_of(users, items, torch.zeros(num_users, dtype=torch.int64), backend=backend.name)


@pytest.mark.parametrize(("user", "item"), [(3, 0), (-1, 0), (0, 5), (0, -1)])
@pytest.mark.sanitize
def test_score_pairs_index_out_of_range_raises_or_gives_nan(backend, user, item):
    embeddings = [torch.ones(row_count, 4, device=backend.device) for row_count in (3, 5)]
    indices = torch.tensor([[2, user], [4, item]], device=backend.device)
    if backend.device == "cuda":
        scores = score_pairs(*embeddings, *indices, backend=backend.name)
        assert scores.nan_to_num(-1).tolist() == [4, -1]
    else:
        with pytest.raises(IndexError, match=r"there are (3 users|5 items)"):
            score_pairs(*embeddings, *indices, backend=backend.name)


def test_score_pairs_no_pairs_returns_empty_scores(backend):
    embeddings = torch.ones(2, 4, device=backend.device)
    indices = torch.zeros(0, dtype=torch.int64, device=backend.device)
    assert score_pairs(embeddings, embeddings, indices, indices, backend=backend.name).shape == (0,)


def test_score_pairs_mismatched_lengths_raise():
    with pytest.raises(ValueError, match=r"got \(2,\) and \(1,\)"):
        score_pairs(torch.ones(2, 4), torch.ones(2, 4), torch.tensor([0, 1]), torch.tensor([0]))
