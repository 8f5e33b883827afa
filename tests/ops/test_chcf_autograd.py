"""The loss under autograd and autocast, and with non-contiguous inputs."""

import pytest
import torch

from fastmb import chcf_loss
from tests import reference
from tests.ops.inputs import assert_loss_matches_reference, make_loss_inputs
from tests.reference import assert_close, make_pairs


def test_chcf_loss_row_weights_scale_user_gradients(backend):
    tensors, observed = make_loss_inputs(backend.device, num_users=3)
    loss = chcf_loss(*tensors, make_pairs(observed), reduction="none", backend=backend.name)
    # The gradient of a sum has stride 0.
    (unweighted,) = torch.autograd.grad(loss.sum(), tensors[0], retain_graph=True)
    weights = torch.tensor([0.0, 1.0, 2.0], device=backend.device)
    (weighted,) = torch.autograd.grad(-2.5 * loss @ weights, tensors[0])
    assert_close(weighted, -2.5 * weights[:, None] * unweighted)
    assert not weighted[0].any()


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_chcf_loss_repeated_backward_accumulates_gradients(backend, reduction):
    tensors, observed = make_loss_inputs(backend.device)
    initial_values = [tensor.detach().clone() for tensor in tensors]
    loss = chcf_loss(
        *tensors, make_pairs(observed), reduction=reduction, backend=backend.name
    ).sum()
    loss.backward(retain_graph=True)
    first_grads = [tensor.grad.clone() for tensor in tensors]
    for call_count in (2, 3):
        loss.backward(retain_graph=True)
        for tensor, grad in zip(tensors, first_grads, strict=True):
            assert_close(tensor.grad, call_count * grad)
    assert all(map(torch.equal, tensors, initial_values))


def test_chcf_loss_in_place_update_keeps_gradient():
    tensors, observed = make_loss_inputs()
    loss = chcf_loss(*tensors, make_pairs(observed))
    loss += 1
    loss /= 2
    expected = torch.autograd.grad(reference.chcf_loss(*tensors, observed) / 2, tensors[0])
    assert_close(torch.autograd.grad(loss, tensors[0])[0], expected[0])


def test_chcf_loss_non_contiguous_inputs_match_reference(backend):
    (users, items, user_bounds, item_bounds), observed = make_loss_inputs(backend.device)
    views = [
        users.T.contiguous().T,
        items.repeat_interleave(2, 1)[:, ::2],
        user_bounds[:1].expand_as(user_bounds),
        torch.cat([item_bounds.new_zeros(1), item_bounds.flatten()])[1:].view_as(item_bounds),
    ]
    assert_loss_matches_reference(backend, views, observed)


def test_chcf_loss_autocast_mixed_dtypes_return_float32(backend):
    tensors, observed = make_loss_inputs(backend.device)
    tensors[0] = tensors[0].detach().bfloat16().requires_grad_()
    with torch.autocast(backend.device, torch.bfloat16):
        loss = assert_loss_matches_reference(backend, tensors, observed, tolerance=1e-2)
    assert loss.dtype == torch.float32


@pytest.mark.parametrize("penalty", ["square", "exp"])
def test_chcf_loss_float64_passes_gradcheck(penalty):
    tensors, observed = make_loss_inputs(num_users=3, num_items=5, dim=2)
    tensors, pairs = (
        [tensor.detach().double().requires_grad_() for tensor in tensors],
        make_pairs(observed),
    )
    assert chcf_loss(*tensors, pairs).dtype == torch.float64
    assert torch.autograd.gradcheck(lambda *t: chcf_loss(*t, pairs, penalty=penalty), tensors)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_chcf_loss_grad_mode_disabled_matches_reference(backend, mode):
    tensors, observed = make_loss_inputs(backend.device)
    with mode():
        loss = chcf_loss(*tensors, make_pairs(observed), backend=backend.name)
    assert not loss.requires_grad
    assert_close(loss, reference.chcf_loss(*tensors, observed))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("input_index", range(4))
def test_chcf_loss_non_finite_input_propagates_to_loss_and_gradients(backend, input_index, value):
    tensors, observed = make_loss_inputs(backend.device, density=0)
    with torch.no_grad():
        tensors[input_index][-1, -1] = value
    loss = chcf_loss(*tensors, make_pairs(observed), backend=backend.name)
    assert not loss.isfinite()
    assert not any(grad.isfinite().all() for grad in torch.autograd.grad(loss, tensors))


@pytest.mark.parametrize("has_private_query", [True, False])
def test_backward_scales_gradients_with_or_without_private_query(
    backend, has_private_query, monkeypatch
):
    if not has_private_query:
        monkeypatch.delattr(torch._C._autograd, "_get_current_graph_task_keep_graph")
    assert_loss_matches_reference(backend, *make_loss_inputs(backend.device))
