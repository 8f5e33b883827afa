import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import rank_of, top_k
from tests import reference
from tests.reference import assert_close, make_pairs


def make_integer_embeddings(device, num_users, num_items, dim, density, max_value=3):
    """Scores that every backend computes exactly, with many ties."""
    embeddings = [
        torch.randint(-max_value, max_value + 1, (n, dim), device=device).float()
        for n in (num_users, num_items)
    ]
    return *embeddings, torch.rand(num_users, num_items, device=device) < density


def assert_matches_reference(backend, users, items, excluded, k):
    options = {"exclude": make_pairs(excluded[None]), "backend": backend.name}
    scores, top_indices = top_k(users, items, k, **options)
    expected = reference.top_k(users, items, k, excluded)
    assert torch.equal(top_indices, expected[1])
    assert torch.equal(scores.double(), expected[0])
    targets = torch.randint(-1, len(items), (len(users), 2), device=backend.device)
    ranks = rank_of(users, items, targets, **options)
    assert torch.equal(ranks, reference.rank_of(users, items, targets, excluded))


@given(
    shape=st.tuples(st.integers(0, 70), st.integers(1, 130), st.integers(1, 40)),
    density=st.sampled_from([0, 0.1, 0.97]),
    k=st.sampled_from([1, 3, 20, 200]),
    seed=st.integers(0, 1000),
)
@pytest.mark.sanitize
def test_ranking_random_inputs_match_reference(backend, shape, density, k, seed):
    torch.manual_seed(seed)
    if backend.name == "triton":
        shape = (
            (*shape[:2], 20) if backend.device == "cuda" else (shape[0] // 8, shape[1] // 2 + 1, 20)
        )
    assert_matches_reference(backend, *make_integer_embeddings(backend.device, *shape, density), k)


def test_ranking_multiple_tiles_match_reference(backend):
    assert_matches_reference(
        backend, *make_integer_embeddings(backend.device, 70, 300, 40, 0.02), 4
    )


@pytest.mark.parametrize("num_threads", [1, 3])
@pytest.mark.parametrize(
    ("num_users", "dim"),
    [(1, 64), (2, 50), (7, 3), (40, 50), (260, 50), (260, 64), (140, 130), (100, 256)],
)
@pytest.mark.sanitize
def test_ranking_quantized_and_split_paths_match_reference(
    backend, num_users, dim, num_threads, set_num_threads
):
    if backend == ("triton", "cpu") or (backend.name == "triton" and dim > 256):
        pytest.skip("too slow to interpret, or dim is unsupported")
    set_num_threads(num_threads)
    assert_matches_reference(
        backend,
        *make_integer_embeddings(backend.device, num_users, 5000, dim, 0.01, max_value=200),
        25,
    )


@pytest.mark.parametrize("slope", [1, 0, -1])
def test_ranking_items_sorted_by_score_match_reference(backend, slope):
    num_users, num_items = (40, 100) if backend == ("triton", "cpu") else (260, 3000)
    items = slope * torch.arange(num_items, device=backend.device).float()[:, None]
    excluded = torch.zeros(num_users, num_items, dtype=torch.bool, device=backend.device)
    assert_matches_reference(
        backend, torch.ones(num_users, 1, device=backend.device), items, excluded, 10
    )


@pytest.mark.parametrize("batch_size", [2, 37, 260])
def test_ranking_duplicate_items_tie_at_any_index(backend, batch_size):
    if backend == ("triton", "cpu") and batch_size > 2:
        pytest.skip("too slow to interpret")
    num_items = 1101
    users = torch.randn(batch_size, 50, device=backend.device)
    items = torch.randn(1, 50, device=backend.device).repeat(num_items, 1)
    targets = torch.randint(num_items, (batch_size,), device=backend.device)
    assert (rank_of(users, items, targets, backend=backend.name) == num_items).all()
    assert (
        top_k(users, items, 5, backend=backend.name)[1].tolist() == [[0, 1, 2, 3, 4]] * batch_size
    )


@given(
    batch_size=st.sampled_from([1, 40, 260]),
    side=st.integers(0, 1),
    value=st.sampled_from([torch.nan, torch.inf, -torch.inf]),
    seed=st.integers(0, 1000),
)
@pytest.mark.sanitize
def test_ranking_single_non_finite_value_raises(backend, batch_size, side, value, seed):
    if backend.name == "triton" or backend.device == "cuda":
        pytest.skip("a GPU cannot raise")
    torch.manual_seed(seed)
    embeddings = [torch.randn(row_count, 19).relu() for row_count in (batch_size, 700)]
    embeddings[side].view(-1)[torch.randint(embeddings[side].numel(), ())] = value
    message = f"{('user_emb', 'item_emb')[side]} contains NaN or infinity"
    with pytest.raises(ValueError, match=message):
        top_k(*embeddings, 3, backend=backend.name)
    with pytest.raises(ValueError, match=message):
        rank_of(*embeddings, torch.zeros(batch_size, dtype=torch.int64), backend=backend.name)


def test_top_k_too_few_eligible_items_returns_padding(backend):
    items = torch.arange(5.0, device=backend.device)[:, None]
    excluded = make_pairs(torch.tensor([[[1, 0, 1, 0, 1]]], device=backend.device))
    scores, top_indices = top_k(items[1:2], items, 4, exclude=excluded, backend=backend.name)
    assert top_indices.tolist() == [[3, 1, -1, -1]]
    assert scores.tolist() == [[3, 1, -torch.inf, -torch.inf]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_top_k_strided_float_inputs_match_reference(backend, dtype):
    users, items = (torch.randn(24, n, device=backend.device).to(dtype).T for n in (6, 90))
    scores, top_indices = top_k(users.requires_grad_(), items, 7, backend=backend.name)
    exact = users.double() @ items.double().T
    assert scores.dtype == torch.float32
    assert_close(scores, exact.topk(7).values)
    assert_close(exact.gather(1, top_indices), exact.topk(7).values)


def test_top_k_large_batch_matches_reference():
    users, items, _ = make_integer_embeddings("cpu", 1, 50_000, 16, 0, max_value=100)
    users = torch.randint(-100, 101, (20_000, 16)).float()
    sampled_users = torch.arange(0, 20_000, 199)
    expected = reference.top_k(users[sampled_users], items, 10, torch.tensor(False))[1]
    assert torch.equal(top_k(users, items, 10)[1][sampled_users], expected)


@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
@pytest.mark.parametrize("k", [30, 1100])
def test_rank_of_agrees_with_top_k_on_near_ties(backend, scale, k):
    """The items differ by less than float16 resolves, so rounding decides their order."""
    num_users, num_items = (2, 330) if backend == ("triton", "cpu") else (150, 1200)
    users = torch.randn(num_users, 50, device=backend.device) * scale
    items = (torch.randn(50) + 1e-6 * torch.randn(num_items, 50)).to(backend.device) * scale
    all_scores, all_indices = top_k(users, items, max(num_items, 1100), backend=backend.name)
    scores, indices = top_k(users, items, k, backend=backend.name)
    assert torch.equal(scores, all_scores[:, :k])
    assert torch.equal(indices, all_indices[:, :k])
    positions = [0, 7, 29]
    expected = (all_scores[:, None] >= scores[:, positions, None]).sum(2)
    assert torch.equal(rank_of(users, items, indices[:, positions], backend=backend.name), expected)


def test_ranking_zero_users_and_items_tie_by_index(backend):
    users, items, excluded = make_integer_embeddings(backend.device, 4, 700, 20, 0.05)
    users[1], items[:650] = 0, 0
    assert_matches_reference(backend, users, items, excluded, 60)


def test_ranking_items_with_widely_varying_norms_are_exact(backend):
    users, items, excluded = make_integer_embeddings(
        backend.device, 5, 400, 20, 0.05, max_value=100
    )
    items *= 2.0 ** torch.randint(-40, 40, (400, 1), device=backend.device)
    assert_matches_reference(backend, users, items, excluded, 250)


def test_top_k_empty_catalogue_returns_padding(backend):
    users, items = (torch.ones(row_count, 20, device=backend.device) for row_count in (2, 0))
    scores, indices = top_k(users, items, 3, backend=backend.name)
    assert (scores == -torch.inf).all()
    assert (indices == -1).all()


def test_ranking_scores_that_underflow_to_zero_tie(backend):
    users, items = (
        torch.randn(row_count, 20, device=backend.device) * 1e-25 for row_count in (2, 200)
    )
    scores, indices = top_k(users, items, 3, backend=backend.name)
    assert not scores.any()
    assert indices.tolist() == [[0, 1, 2]] * 2
    assert (rank_of(users, items, indices, backend=backend.name) == 200).all()
