"""The Triton backend's chunks, splits and windows, and the scratch memory that they bound."""

import pytest
import torch
import torch.nn.functional as F

from fastmb import Pairs, chcf_loss, chcf_loss_from_scores, rank_of, top_k
from tests import reference
from tests.ops.inputs import assert_loss_matches_reference, make_loss_inputs
from tests.reference import assert_close, make_pairs

chcf_kernels = pytest.importorskip("fastmb.kernels.chcf")
plan = pytest.importorskip("fastmb.kernels.plan")
ranking_kernels = pytest.importorskip("fastmb.kernels.ranking")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chcf_kernels, "SCRATCH_BYTES", 1)
    monkeypatch.setattr(chcf_kernels, "MIN_CHUNK_ITEMS", 128)
    monkeypatch.setattr(ranking_kernels, "SCRATCH_BYTES", 20_000)
    plan.clear_plans()
    yield
    plan.clear_plans()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_chcf_loss_in_chunks_matches_reference(triton_backend, small_chunks, reduction):
    assert_loss_matches_reference(
        triton_backend, *make_loss_inputs(triton_backend.device, 70, 290), reduction=reduction
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_chcf_loss_from_scores_in_chunks_matches_reference(triton_backend, small_chunks, reduction):
    (users, items, *bounds), observed = make_loss_inputs(triton_backend.device, 40, 290)
    inputs = [(users @ items.T).detach().requires_grad_(), *bounds]
    actual = chcf_loss_from_scores(
        *inputs, make_pairs(observed), reduction=reduction, backend="triton"
    )
    expected = reference.chcf_loss_from_scores(*inputs, observed, reduction=reduction)
    assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    grads = (torch.autograd.grad(loss, inputs, grad_output) for loss in (actual, expected))
    for actual_grad, expected_grad in zip(*grads, strict=True):
        assert_close(actual_grad, expected_grad)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("item", [0, 289])
def test_chcf_loss_nan_in_any_chunk_reaches_every_user(triton_backend, small_chunks, item):
    tensors, observed = make_loss_inputs(triton_backend.device, 5, 290, density=0)
    tensors[3].data[item] = torch.inf
    assert (
        chcf_loss(*tensors, make_pairs(observed), reduction="none", backend="triton").isnan().all()
    )


@pytest.mark.parametrize("k", [5, 1100])
def test_ranking_in_chunks_matches_reference(triton_backend, small_chunks, k):
    users, items = (
        torch.randint(-9, 9, (n, 20), device=triton_backend.device).float() for n in (7, 400)
    )
    excluded = torch.rand(7, 400, device=users.device) < 0.1
    options = {"exclude": make_pairs(excluded[None]), "backend": "triton"}
    scores, indices = top_k(users, items, k, **options)
    expected_scores, expected_indices = reference.top_k(users, items, k, excluded)
    assert torch.equal(scores.double(), expected_scores)
    assert torch.equal(indices, expected_indices)
    targets = torch.randint(-1, 400, (7, 3), device=users.device)
    ranks = rank_of(users, items, targets, **options)
    assert torch.equal(ranks, reference.rank_of(users, items, targets, excluded))


def measure_peak_memory(function):
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - baseline


@pytest.mark.gpu
def test_scratch_memory_is_bounded_at_million_items():
    num_users, num_items = 4096, 10**6
    edges = [(torch.arange(num_users), torch.randint(num_items, (num_users,)))] * 2
    pairs = Pairs.from_edges(edges, num_users=num_users, num_items=num_items).to("cuda")
    shapes = [(num_users, 64), (num_items, 64), (num_users, 2), (num_items, 2)]
    tensors = [torch.rand(shape, device="cuda", requires_grad=True) for shape in shapes]
    grad_bytes = sum(tensor.nbytes for tensor in tensors)
    assert measure_peak_memory(lambda: chcf_loss(*tensors, pairs).backward()) < grad_bytes + 100e6
    # Ranking also holds the items in float16.
    limit = tensors[1].nbytes / 2 + 200e6
    assert measure_peak_memory(lambda: top_k(*tensors[:2], 100, exclude=pairs)) < limit


@pytest.mark.gpu
def test_rank_of_target_count_exceeds_grid_axis():
    users, items = (torch.randint(-9, 9, (n, 20), device="cuda").float() for n in (2, 50))
    targets = torch.randint(-1, 50, (2, 70_000), device="cuda")
    excluded = torch.zeros(2, 50, dtype=torch.bool, device="cuda")
    assert torch.equal(
        rank_of(users, items, targets), reference.rank_of(users, items, targets, excluded)
    )


@pytest.mark.parametrize("op", [chcf_loss, chcf_loss_from_scores, top_k, rank_of])
def test_cached_plan_uses_each_calls_tensors(triton_backend, small_chunks, op):
    """Later calls reuse the first one's plan, except the last, whose tensors are not aligned."""
    for offset in (0, 4, 8, 1):
        tensors, observed = make_loss_inputs(triton_backend.device, 9, 290)
        tensors = [(4 * tensor.detach()).round() for tensor in tensors]  # exact in float32
        if op is chcf_loss_from_scores:
            tensors[:2] = [tensors[0] @ tensors[1].T]
        tensors = [
            F.pad(tensor.flatten(), (offset, 0))[offset:].view_as(tensor).requires_grad_()
            for tensor in tensors
        ]
        pairs, results = make_pairs(observed), []
        for backend in ("triton", "reference"):
            if op in (top_k, rank_of):
                argument = 5 if op is top_k else pairs.rows
                results.append(op(*tensors[:2], argument, exclude=pairs, backend=backend))
            else:
                loss = op(*tensors, pairs, negative_weight=0.5, backend=backend)
                results.append([loss, *torch.autograd.grad(2 * loss, tensors)])
        torch.testing.assert_close(*results)
