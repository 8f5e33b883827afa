import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import CHCFLoss, chcf_loss_from_scores
from tests import reference
from tests.ops.inputs import assert_loss_passes_opcheck, make_loss_inputs


def assert_loss_matches_reference(backend, num_users, num_items, num_behaviors, **options):
    tensors, observed = make_loss_inputs(
        backend.device, num_users, num_items, num_behaviors=num_behaviors
    )
    scores = torch.randn(num_items, num_users, device=backend.device).T.requires_grad_()
    inputs = [scores, tensors[2] - 0.9, tensors[3]]  # bounds of both signs
    pairs = reference.make_pairs(observed)
    loss = chcf_loss_from_scores(*inputs, pairs, backend=backend.name, **options)
    expected = reference.chcf_loss_from_scores(*inputs, observed, **options)
    reference.assert_close(loss, expected)
    grad_output = torch.randn_like(loss)
    grads = (torch.autograd.grad(output, inputs, grad_output) for output in (loss, expected))
    for actual_grad, expected_grad in zip(*grads, strict=True):
        reference.assert_close(actual_grad, expected_grad)


@given(
    shape=st.tuples(st.integers(0, 40), st.integers(1, 70), st.sampled_from([1, 3])),
    penalty=st.sampled_from(["square", "linear", "exp"]),
    hinge=st.booleans(),
    clamp_scores=st.booleans(),
    reduction=st.sampled_from(["sum", "mean", "none"]),
)
@pytest.mark.sanitize
def test_chcf_loss_from_scores_random_inputs_match_reference(
    backend, shape, penalty, hinge, clamp_scores, reduction
):
    if backend == ("triton", "cuda"):  # each new option costs a compilation
        shape, hinge, clamp_scores = (*shape[:2], 3), penalty != "linear", penalty == "square"
    options = {"penalty": penalty, "hinge": hinge, "clamp_scores": clamp_scores}
    assert_loss_matches_reference(backend, *shape, **options, reduction=reduction)


def test_chcf_loss_from_scores_multiple_blocks_and_16_behaviors_match_reference(backend):
    assert_loss_matches_reference(
        backend, *((3, 100) if backend == ("triton", "cpu") else (50, 2100)), 16
    )


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_chcf_loss_from_scores_non_finite_score_returns_nan(backend, value):
    tensors, observed = make_loss_inputs(backend.device)
    scores = torch.randn(9, 37, device=backend.device)
    scores[3, 5] = value
    pairs = reference.make_pairs(observed)
    assert chcf_loss_from_scores(scores, *tensors[2:], pairs, backend=backend.name).isnan()


def test_chcf_module_from_scores_eager_and_compiled_match_forward():
    (users, items, *_), observed = make_loss_inputs()
    criterion, pairs = CHCFLoss(9, 37, 2, initial_bounds=[1, 1]), reference.make_pairs(observed)
    compiled = torch.compile(criterion.from_scores, fullgraph=True, backend="aot_eager")
    losses = [criterion(users, items, pairs)]
    losses += [function(users @ items.T, pairs) for function in (criterion.from_scores, compiled)]
    for loss in losses[1:]:
        reference.assert_close(loss, losses[0])
    for grads in zip(
        *(torch.autograd.grad(loss, [users, *criterion.parameters()]) for loss in losses),
        strict=True,
    ):
        reference.assert_close(torch.stack(grads[1:]), torch.stack([grads[0]] * 2))
    reference.assert_close(
        criterion.ranking_scores(users @ items.T), users @ criterion.ranking_vectors(items).T
    )


@pytest.mark.parametrize(("grads", "reduction"), [(True, "sum"), (False, "none")])
def test_chcf_loss_from_scores_op_passes_opcheck(grads, reduction):
    tensors, observed = make_loss_inputs()
    scores, pairs = torch.randn(9, 37, requires_grad=True), reference.make_pairs(observed)
    options = (None, grads, reduction, "auto", [0.5, 0.5], 0.5, 0.1, "square", True, False)
    assert_loss_passes_opcheck(
        torch.ops.fastmb.chcf_loss_from_scores, (scores, *tensors[2:]), (*pairs.arrays, *options)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("penalty", ["square", "linear", "exp"])
def test_chcf_loss_from_scores_finfo_min_mask_adds_no_loss(backend, dtype, penalty):
    (_, _, *bounds), observed = make_loss_inputs(backend.device)
    scores = torch.randn(9, 37, device=backend.device).to(dtype).requires_grad_()
    pairs, results = reference.make_pairs(observed), []
    for fill_value in (torch.finfo(dtype).min, -1):
        masked_scores = scores.masked_fill(~observed.any(0), fill_value)
        loss = chcf_loss_from_scores(
            masked_scores, *bounds, pairs, penalty=penalty, backend=backend.name
        )
        results.append([loss, *torch.autograd.grad(loss, [scores, *bounds])])
    torch.testing.assert_close(*results)
