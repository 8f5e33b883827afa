"""The loss's rounding errors, against float64 and against eager PyTorch's own."""

import functools

import pytest
import torch

from fastmb import chcf_loss
from tests import reference
from tests.ops.inputs import make_loss_inputs
from tests.reference import make_pairs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def make_inputs(backend, dim=64):
    shape = (300, 5000) if backend.device == "cuda" else (40, 130)
    return make_loss_inputs(backend.device, *shape, dim, density=0.02, bound=2)


def compute_errors(loss, tensors, observed, **options):
    """The relative errors of `loss` and its four gradients, each by its largest element."""
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected_loss = reference.chcf_loss(*doubles, observed, **options)
    actual = [loss, *torch.autograd.grad(loss, tensors)]
    expected = [expected_loss, *torch.autograd.grad(expected_loss, doubles)]
    return [
        ((a - e).abs().max() / e.abs().max()).item() for a, e in zip(actual, expected, strict=True)
    ]


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize(
    ("user_scale", "item_scale"),
    [(1, 1), (1e-7, 1e-4), (1e6, 1e4), (1e-25, 1e25), (1e25, 1e-25)],
)
def test_chcf_loss_float32_is_accurate_at_any_magnitude(backend, dim, user_scale, item_scale):
    tensors, observed = make_inputs(backend, dim)
    scales = [user_scale, item_scale] * 2
    tensors = [(t.detach() * s).requires_grad_() for t, s in zip(tensors, scales, strict=True)]
    loss = chcf_loss(*tensors, make_pairs(observed), backend=backend.name)
    assert max(compute_errors(loss, tensors, observed)) <= 3e-6


@pytest.mark.parametrize("side", [0, 1])
def test_chcf_loss_outlier_row_preserves_accuracy_of_other_rows(backend, side):
    """One row is 10^12 times the others, with scores so negative that it adds nothing."""
    tensors, observed = make_inputs(backend)
    with torch.no_grad():
        tensors[1 - side][:, 0].abs_().add_(0.1)
        tensors[side][3] = 0
        tensors[side][3, 0] = -1e12
    observed.select(1 + side, 3).fill_(False)
    loss = chcf_loss(*tensors, make_pairs(observed), backend=backend.name)
    assert max(compute_errors(loss, tensors, observed)) <= 3e-6


def test_chcf_loss_finite_inputs_with_overflowing_sum_give_finite_loss(backend):
    tensors, observed = make_loss_inputs(backend.device, density=0)
    tensors = [tensor.detach() for tensor in tensors]
    tensors[0].abs_().mul_(1e-3)
    tensors[1].fill_(-1e38)
    assert chcf_loss(*tensors, make_pairs(observed), backend=backend.name) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
def test_chcf_loss_reduced_precision_error_is_within_eager_error(precision, request):
    tensors, observed = make_loss_inputs("cuda", 1024, 8000, 64, density=0.002, bound=2)
    if precision == "tf32":
        matmul = torch.backends.cuda.matmul
        request.addfinalizer(
            functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        )
        matmul.fp32_precision = "tf32"
    else:
        tensors[:2] = [
            t.detach().to(getattr(torch, precision)).requires_grad_() for t in tensors[:2]
        ]
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = torch.autograd.grad(reference.chcf_loss(*doubles, observed), doubles)
    scores = tensors[0] @ tensors[1].T  # eager PyTorch's only rounding is in its three products
    eager_loss = reference.chcf_loss_from_scores(scores, *tensors[2:], observed)
    actual_grads, eager_grads = (
        torch.autograd.grad(loss, tensors)
        for loss in (chcf_loss(*tensors, make_pairs(observed)), eager_loss)
    )
    for actual, eager, exact in zip(actual_grads, eager_grads, expected, strict=True):
        # TF32 and float16 round to the same 11 bits, so the errors differ only by chance.
        assert (actual - exact).norm() <= 1.05 * (eager - exact).norm()
