"""The ops under forward-mode autograd and `torch.func`, eagerly and compiled."""

import pytest
import torch
from torch import Tensor, func
from torch.autograd import forward_ad

from fastmb import CHCFLoss, chcf_loss, chcf_loss_from_scores, top_k
from fastmb.ops.registration import register_autograd, register_op
from tests import reference
from tests.ops.inputs import make_loss_inputs
from tests.reference import assert_close, make_pairs


def run_forward_ad(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def run_double_backward(function, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(function(x), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum() + x.sum(), x)[0]


def run_forward_ad_over_backward(function, x):
    x = x.clone().requires_grad_()
    return run_forward_ad(lambda dual: torch.autograd.grad(function(dual), dual)[0], x)


def run_jvp(function, x):
    return func.jvp(function, (x,), (x.cos(),))[1]


FIRST_ORDER = {
    "jvp": run_jvp,
    "forward_ad": run_forward_ad,
    "grad": lambda f, x: func.grad(f)(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](torch.tensor(2.0))[0],
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, 2 * x])),
    "vmap_of_grad": lambda f, x: func.vmap(func.grad(f))(torch.stack([x, 2 * x])),
    "grad_of_vmap": lambda f, x: func.grad(lambda y: func.vmap(f)(y).sum())(torch.stack([x, -x])),
}
SECOND_ORDER = {
    "double_backward": run_double_backward,
    "forward_ad_over_backward": run_forward_ad_over_backward,
    "hessian": lambda f, x: func.hessian(f)(x),
    "jacrev_of_grad": lambda f, x: func.jacrev(func.grad(f))(x),
    "grad_of_jvp": lambda f, x: func.grad(lambda y: run_jvp(f, y))(x),
    "jvp_of_jvp": lambda f, x: run_jvp(lambda y: run_jvp(f, y), x),
}


def make_loss_functions(variant):
    """The loss and its definition as functions of one tensor, and a value for that tensor."""
    tensors, observed = make_loss_inputs(num_users=3, num_items=7, dim=2)
    users, items, user_bounds, item_bounds = (tensor.detach() for tensor in tensors)
    pairs, criterion = make_pairs(observed), CHCFLoss(3, 7, 2)
    row_weights = torch.tensor([1.0, -2.0, 3.0])

    def expand_inputs(x):
        return x, items * x[0], user_bounds + x, item_bounds * x[1]

    def compute_from_scores(x):
        user_emb, item_emb, *bounds = expand_inputs(x)
        return chcf_loss_from_scores(user_emb @ item_emb.T, *bounds, pairs, reduction="mean")

    def compute_per_user(loss_function, x, positives):
        inputs = (x, items, user_bounds + x, item_bounds)
        return loss_function(*inputs, positives, reduction="none").float() @ row_weights

    actual, expected = {
        "embeddings": (
            lambda x: chcf_loss(*expand_inputs(x), pairs),
            lambda x: reference.chcf_loss(*expand_inputs(x), observed),
        ),
        "scores": (
            compute_from_scores,
            lambda x: reference.chcf_loss(*expand_inputs(x), observed, reduction="mean"),
        ),
        "per_user": (
            lambda x: compute_per_user(chcf_loss, x, pairs),
            lambda x: compute_per_user(reference.chcf_loss, x, observed),
        ),
        "module": (
            lambda x: criterion(x, items, pairs),
            lambda x: reference.chcf_loss(x, items, *criterion.parameters(), observed),
        ),
    }[variant]
    return actual, expected, users


VARIANTS = ["embeddings", "scores", "per_user", "module"]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("transform", FIRST_ORDER)
def test_chcf_loss_first_order_transform_matches_reference(transform, variant):
    actual, expected, x = make_loss_functions(variant)
    assert_close(FIRST_ORDER[transform](actual, x), FIRST_ORDER[transform](expected, x))


@pytest.mark.parametrize("transform", ["jvp", "forward_ad", "grad", "vmap_of_grad"])
def test_chcf_loss_compiled_transform_matches_reference(transform):
    actual, expected, x = make_loss_functions("embeddings")
    compiled = torch.compile(FIRST_ORDER[transform], fullgraph=True, backend="aot_eager")
    assert_close(compiled(actual, x), FIRST_ORDER[transform](expected, x))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("transform", SECOND_ORDER)
def test_chcf_loss_second_derivative_raises(transform, variant):
    actual, _, x = make_loss_functions(variant)
    with pytest.raises(RuntimeError, match="no second derivative"):
        SECOND_ORDER[transform](actual, x)


def test_chcf_loss_per_user_item_tangent_raises():
    (users, items, *bounds), observed = make_loss_inputs()
    pairs = make_pairs(observed)
    with pytest.raises(NotImplementedError, match="item_emb"):
        run_jvp(lambda x: chcf_loss(users, x, *bounds, pairs, reduction="none"), items)


@pytest.mark.parametrize("transform", ["jvp", "forward_ad", "grad", "vmap", "vmap_of_grad"])
def test_top_k_under_transform_equals_detached_scores(transform):
    users, items = torch.randn(3, 4), torch.randn(9, 4)

    def compute_with_top_k(x):
        scores, indices = top_k(x, items, 2)
        return (scores * (items[indices] * x[:, None]).sum(2)).sum()

    def compute_with_torch(x):
        scores = (x @ items.T).topk(2).values
        return (scores.detach() * scores).sum()

    run_transform = FIRST_ORDER[transform]
    assert_close(run_transform(compute_with_top_k, users), run_transform(compute_with_torch, users))


def multiply_tensors(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    return [tensor * factor for tensor in tensors]


def register_multiply(name, has_jvp):
    """An op on lists whose derivatives call the op itself."""

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[0], inputs[1])

    def backward(ctx, grads):
        *tensors, factor = ctx.saved_tensors
        return multiply(grads, factor), sum(map(torch.mul, grads, tensors))

    def jvp(inputs, tangents):
        terms = multiply(tangents[0], inputs[1]), multiply(inputs[0], tangents[1])
        return list(map(torch.add, *terms))

    op = register_op(name, multiply_tensors, multiply_tensors)
    multiply = register_autograd(
        op, multiply_tensors, setup_context, backward, jvp if has_jvp else None
    )
    return multiply


MULTIPLY = register_multiply("test_multiply", has_jvp=True)
MULTIPLY_WITHOUT_JVP = register_multiply("test_multiply_without_jvp", has_jvp=False)


@pytest.mark.parametrize("transform", FIRST_ORDER | SECOND_ORDER)
def test_register_autograd_list_op_matches_torch(transform):
    def compose(multiply):
        return lambda x: torch.dot(*multiply([x.sin(), x.exp()], x))

    run_transform, x = (FIRST_ORDER | SECOND_ORDER)[transform], torch.randn(3)
    assert_close(run_transform(compose(MULTIPLY), x), run_transform(compose(multiply_tensors), x))


@pytest.mark.parametrize("transform", [run_jvp, run_forward_ad])
def test_register_autograd_without_jvp_raises_in_forward_mode(transform):
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        transform(lambda x: MULTIPLY_WITHOUT_JVP([x], x)[0], torch.randn(3))
