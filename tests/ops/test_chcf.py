"""`chcf_loss` matches the dense reference on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Pairs, chcf_loss
from tests import reference
from tests.ops.inputs import assert_loss_matches_reference, make_loss_inputs, skip_unsupported_dim
from tests.reference import assert_close, make_pairs


@pytest.mark.parametrize("penalty", ["square", "linear", "exp"])
@pytest.mark.parametrize("hinge", [True, False])
@pytest.mark.parametrize("clamp_scores", [True, False])
def test_chcf_loss_options_match_reference(backend, penalty, hinge, clamp_scores):
    options = {"penalty": penalty, "hinge": hinge, "clamp_scores": clamp_scores}
    weights = {"alpha": 0.3, "negative_weight": 0.2, "behavior_weights": [0.25, 2.0]}
    assert_loss_matches_reference(backend, *make_loss_inputs(backend.device), **options, **weights)


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
def test_chcf_loss_reductions_match_reference(backend, reduction):
    assert_loss_matches_reference(backend, *make_loss_inputs(backend.device), reduction=reduction)


@pytest.mark.parametrize(
    ("num_users", "num_items", "dim", "num_behaviors"),
    [
        (0, 5, 4, 1),  # an empty batch
        (3, 0, 4, 1),  # an empty catalogue
        (1, 1, 1, 1),
        (5, 40, 50, 3),  # rows that need padding
        (70, 70, 128, 5),
        (5, 70, 130, 2),  # three slices of columns
        (70, 70, 256, 3),  # Triton's maximum dim
        (5, 20, 300, 2),  # rows wider than the registers
        (3, 20, 1024, 1),
        (4, 33, 16, 16),  # the sign bit of the masks
        (131, 200, 64, 2),  # several tiles each way, with ragged edges
    ],
)
def test_chcf_loss_shapes_match_reference(backend, num_users, num_items, dim, num_behaviors):
    skip_unsupported_dim(backend, dim)
    assert_loss_matches_reference(
        backend, *make_loss_inputs(backend.device, num_users, num_items, dim, num_behaviors)
    )


@pytest.mark.parametrize("num_threads", [1, 3])
@pytest.mark.parametrize("dim", [7, 64, 200])
@pytest.mark.sanitize
def test_chcf_loss_low_active_fraction_matches_reference(
    backend, dim, num_threads, set_num_threads
):
    """The C++ kernel switches between its quantized, sparse and dense paths along the items."""
    if backend == ("triton", "cpu"):
        pytest.skip("Triton has one path for all active fractions")
    skip_unsupported_dim(backend, dim)
    set_num_threads(num_threads)
    tensors, observed = make_loss_inputs(backend.device, 150, 4000, dim, density=0.002, bound=4.5)
    with torch.no_grad():
        tensors[3][1000:1300] *= 0.3
        tensors[3][2000:2200] *= -1
    assert_loss_matches_reference(
        backend, tensors, observed, clamp_scores=dim == 64, reduction="none"
    )


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e12])
@pytest.mark.parametrize("shape", ["gaussian", "flat", "spike", "parallel"])
@pytest.mark.sanitize
def test_chcf_loss_quantized_bounds_keep_marginally_active_pairs(backend, shape, scale):
    """Each item's bound is slightly below its highest score, and the linear penalty counts the pair
    in full. The shapes are the extremes of 8-bit rounding."""
    if backend == ("triton", "cpu"):
        pytest.skip("Triton does not use quantized bounds")
    users, items = torch.randn(128, 64), torch.randn(600, 64)
    if shape == "flat":
        users, items = users.sign() * (1 + 0.1 * torch.rand(128, 1)), items.sign()
    elif shape == "spike":
        users, items = users**5, items**5
    elif shape == "parallel":
        items = users[torch.arange(600) % 128] * (0.5 + torch.rand(600, 1))
    items = items * scale
    scores = users.double() @ items.double().T
    max_scores, second_scores = scores.topk(2, dim=0).values
    bound = torch.where(
        max_scores - second_scores > 1e-3 * max_scores.abs(),
        max_scores - 3e-4 * max_scores.abs(),
        3 * max_scores.abs(),
    )
    tensors = [users, items, torch.ones(128, 1), bound.float()[:, None]]
    tensors = [tensor.to(backend.device).requires_grad_() for tensor in tensors]
    empty_pairs = make_pairs(torch.zeros(1, 128, 600, dtype=torch.bool, device=backend.device))
    options = {"alpha": 1, "negative_weight": 1, "penalty": "linear", "backend": backend.name}
    chcf_loss(*tensors, empty_pairs, **options).backward()
    assert torch.equal(-tensors[3].grad[:, 0].cpu(), (scores > bound).sum(0).float())


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 110), st.integers(1, 70), st.integers(1, 5)),
    density=st.sampled_from([0, 0.02, 0.5]),
    bound=st.sampled_from([-1, 0, 0.5, 4]),
    hinge=st.booleans(),
    clamp_scores=st.booleans(),
    seed=st.integers(0, 1000),
)
@pytest.mark.sanitize
def test_chcf_loss_random_inputs_match_reference(
    backend, shape, density, bound, hinge, clamp_scores, seed
):
    torch.manual_seed(seed)
    if backend.name == "triton":  # each new width or option costs a compilation
        shape, hinge, clamp_scores = (*shape[:2], 20, 2), True, True
    tensors, observed = make_loss_inputs(backend.device, *shape, density, bound)
    assert_loss_matches_reference(
        backend, tensors, observed, 1e-4, hinge=hinge, clamp_scores=clamp_scores
    )


def test_chcf_loss_signed_bounds_and_full_row_match_reference(backend):
    tensors, observed = make_loss_inputs(backend.device)
    observed[:, 0], observed[:, 1] = True, False
    with torch.no_grad():
        tensors[2].normal_()[2] = 0
        tensors[3].normal_()
    assert_loss_matches_reference(backend, tensors, observed, clamp_scores=True)


@pytest.mark.parametrize("penalty", ["square", "linear", "exp"])
@pytest.mark.parametrize("score", [20.0, 100.0])
def test_chcf_loss_large_positive_score_preserves_other_terms(backend, penalty, score):
    observed = torch.tensor([[[True, False]]], device=backend.device)
    for negative_score in (2.0, 0.25):
        tensors = [[[1.0]], [[score], [negative_score]], [[1.0]], [[1.0], [1.0]]]
        tensors = [torch.tensor(t, device=backend.device, requires_grad=True) for t in tensors]
        loss = assert_loss_matches_reference(backend, tensors, observed, penalty=penalty)
        assert (loss == 0) == (negative_score < 0.5)


@pytest.mark.parametrize("penalty", ["linear", "exp"])
@pytest.mark.parametrize("hinge", [True, False])
def test_chcf_loss_zero_violation_has_zero_gradient(backend, penalty, hinge):
    tensors = [torch.ones(1, 1, device=backend.device, requires_grad=True) for _ in range(4)]
    pairs = make_pairs(torch.ones(1, 1, 1, dtype=torch.bool, device=backend.device))
    chcf_loss(*tensors, pairs, penalty=penalty, hinge=hinge, backend=backend.name).backward()
    assert all(tensor.grad == 0 for tensor in tensors)


@pytest.mark.parametrize("violation", [1e-7, 1e-3, 0.12, 0.35, 5.0, 80.0])
def test_chcf_loss_exp_penalty_keeps_relative_precision(backend, violation):
    tensors = [
        torch.tensor([[x]], device=backend.device, requires_grad=True)
        for x in (1.0, 0.0, 1.0, violation)
    ]
    assert_loss_matches_reference(
        backend,
        tensors,
        torch.ones(1, 1, 1, dtype=torch.bool, device=backend.device),
        penalty="exp",
    )


def test_chcf_loss_duplicate_user_counts_twice(backend):
    tensors, observed = make_loss_inputs(backend.device)
    rows = torch.tensor([4, 0, 4], device=backend.device)
    batch = [tensors[0][rows], tensors[1], tensors[2][rows], tensors[3]]
    loss = chcf_loss(*batch, make_pairs(observed)[rows], backend=backend.name)
    assert_close(loss, reference.chcf_loss(*batch, observed[:, rows]))


def test_chcf_loss_sparse_matrix_positives_match_reference(backend):
    tensors, observed = make_loss_inputs(backend.device)
    loss = chcf_loss(*tensors, [matrix.to_sparse() for matrix in observed], backend=backend.name)
    assert_close(loss, reference.chcf_loss(*tensors, observed))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.sanitize
def test_chcf_loss_16_bit_inputs_return_float32_without_overflow(backend, dtype):
    tensors, observed = make_loss_inputs(backend.device, dim=16, bound=100)
    tensors = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
    loss = assert_loss_matches_reference(backend, tensors, observed, tolerance=2e-2)
    assert loss.dtype == torch.float32
    assert loss > 65504


def test_chcf_loss_is_deterministic(backend):
    tensors, observed = make_loss_inputs(
        backend.device, 70, 60 if backend.name == "triton" else 2000, 16
    )
    pairs = make_pairs(observed)
    first, second = (
        torch.autograd.grad(chcf_loss(*tensors, pairs, backend=backend.name), tensors)
        for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chcf_loss_pair_count_exceeds_int32(device):
    """Only the last user and the last item are non-zero, so the loss is that of one pair."""
    num_users, num_items = 4200, 520_000
    small_inputs, observed = make_loss_inputs(device, 1, 1, 4, 1, density=1, bound=9)
    tensors = [
        torch.nn.functional.pad(tensor, (0, 0, count - 1, 0))
        for tensor, count in zip(small_inputs, [num_users, num_items] * 2, strict=True)
    ]
    pairs = Pairs.from_edges(
        [[[num_users - 1], [num_items - 1]]], num_users=num_users, num_items=num_items
    )
    loss, expected = (
        chcf_loss(*tensors, pairs.to(device)),
        reference.chcf_loss(*small_inputs, observed),
    )
    assert_close(loss, expected)
    for grad, expected_grad in zip(
        *(torch.autograd.grad(x, small_inputs) for x in (loss, expected)), strict=True
    ):
        assert_close(grad, expected_grad)
