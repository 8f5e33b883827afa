"""`softmax_loss` and `logsumexp_scores` against their float64 definitions, on every backend."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastmb import logsumexp_scores, softmax_loss
from tests.ops.inputs import skip_unsupported_dim
from tests.ops.softmax_inputs import (
    assert_matches_definition,
    compute_definition,
    compute_outputs,
    make_softmax_inputs,
    run_op,
)
from tests.reference import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy's, interpreted


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("num_queries", "num_keys", "dim", "reduction"),
    [
        (9, 37, 8, "sum"),
        (131, 203, 64, "mean"),  # several blocks and tiles, each with a remainder
        (70, 130, 50, "none"),  # padded rows
        (70, 130, 24, None),  # logsumexp_scores
        (5, 70, 130, "mean"),  # several slices of columns
        (3, 20, 300, "none"),
        (1, 65, 1, "mean"),
        (4, 1, 8, "mean"),  # every key is a target
        (4, 1, 8, None),
        (0, 5, 8, "mean"),
        (0, 5, 8, None),
    ],
)
def test_softmax_shapes_match_definition(backend, num_queries, num_keys, dim, reduction):
    skip_unsupported_dim(backend, dim)
    inputs = make_softmax_inputs(backend.device, num_queries, num_keys, dim)
    assert_matches_definition(backend.name, *inputs, temperature=0.5, reduction=reduction)


@settings(max_examples=10)
@given(
    num_queries=st.integers(1, 140),
    num_keys=st.integers(2, 700),
    dim=st.integers(1, 70),
    temperature=st.floats(0.1, 10),
    reduction=st.sampled_from(["mean", "none", None]),
    num_threads=st.integers(1, 3),
)
def test_softmax_random_shapes_and_thread_counts_match_definition(
    set_num_threads, num_queries, num_keys, dim, temperature, reduction, num_threads
):
    set_num_threads(num_threads)
    inputs = make_softmax_inputs("cpu", num_queries, num_keys, dim)
    assert_matches_definition("cpp", *inputs, temperature=temperature, reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", None])
@pytest.mark.parametrize("temperature", [0.2, 0.01])
def test_softmax_same_tensor_matches_definition(backend, temperature, reduction):
    table = F.normalize(torch.randn(100, 8, device=backend.device)).requires_grad_()
    targets = torch.arange(100, device=backend.device)
    options = {"temperature": temperature, "reduction": reduction}
    assert_matches_definition(backend.name, table, table, targets, 5e-5, **options)


def test_softmax_loss_dominant_target_keeps_relative_accuracy(backend):
    """The target's logit is 100 and the other two are 60, so 1 − p is far below float32's ulp."""
    keys = torch.tensor([[0.6, 0.8], [1, 0], [0.6, -0.8]], device=backend.device)
    queries, targets = keys[1:2].clone().requires_grad_(), keys.new_ones(1).long()
    loss = softmax_loss(queries, keys, targets, temperature=0.01, backend=backend.name)
    expected_loss = 2 * torch.tensor(-40.0, device=backend.device).exp()
    assert_close(loss, expected_loss, 1e-4)
    expected_grad = expected_loss * keys.new_tensor([[-40, 0]])
    assert_close(torch.autograd.grad(loss, queries)[0], expected_grad, 1e-4)


@pytest.mark.parametrize("reduction", ["sum", None])
@pytest.mark.parametrize("sign", [1, -1])
def test_softmax_logits_of_millions_match_definition(backend, sign, reduction):
    """Integers give exact scores. With `sign` = −1 all lie below the score 0 of padding."""
    queries, keys, targets = make_softmax_inputs(backend.device, 9, 100)
    queries = (sign * (100 * queries.detach()).abs().ceil()).requires_grad_()
    keys = (100 * keys.detach()).abs().ceil().requires_grad_()
    options = {"temperature": 0.01, "reduction": reduction}
    assert_matches_definition(backend.name, queries, keys, targets, **options)


def test_softmax_loss_zero_rows_and_repeated_targets_match_definition(backend):
    queries, keys, targets = make_softmax_inputs(backend.device)
    queries.data[0], keys.data[3], targets[:5] = 0, 0, 3
    assert_matches_definition(backend.name, queries, keys, targets.to(torch.uint8))


@pytest.mark.parametrize("reduction", ["mean", None])
@pytest.mark.parametrize("frozen_index", [0, 1])
def test_softmax_one_frozen_table_matches_definition(backend, frozen_index, reduction):
    inputs = make_softmax_inputs(backend.device)
    inputs[frozen_index].requires_grad_(False)
    assert_matches_definition(backend.name, *inputs, reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", None])
def test_softmax_tensor_temperature_gets_gradient(backend, reduction):
    temperature = torch.tensor([0.3], device=backend.device, requires_grad=True)
    inputs = make_softmax_inputs(backend.device)
    assert_matches_definition(backend.name, *inputs, temperature=temperature, reduction=reduction)


def test_softmax_loss_row_weights_scale_each_row(backend):
    queries, keys, targets = make_softmax_inputs(backend.device, 3)
    losses = softmax_loss(queries, keys, targets, reduction="none", backend=backend.name)
    (unit_grad,) = torch.autograd.grad(losses.sum(), queries, retain_graph=True)  # stride 0
    weights = torch.arange(3.0, device=backend.device)
    (grad,) = torch.autograd.grad(losses, queries, weights)
    assert_close(grad, unit_grad * weights[:, None])
    assert not grad[0].any()


def test_softmax_loss_backward_twice_doubles_gradient(backend):
    queries, keys, targets = make_softmax_inputs(backend.device)
    copies = [queries.detach().clone(), keys.detach().clone()]
    loss = -2.5 * softmax_loss(queries, keys, targets, backend=backend.name)
    loss.backward(retain_graph=True)
    loss.backward()
    expected = torch.autograd.grad(-5 * compute_definition(queries, keys, targets), (queries, keys))
    for table, copy, expected_grad in zip((queries, keys), copies, expected, strict=True):
        assert torch.equal(table, copy)
        assert_close(table.grad, expected_grad)


def test_softmax_loss_strided_inputs_match_definition(backend):
    queries, keys, targets = make_softmax_inputs(backend.device, 18, 37, 17)
    assert_matches_definition(
        backend.name, queries[::2, 1:], keys.T.contiguous().T[:, 1:], targets[::2]
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("table_index", [0, 1])
def test_softmax_loss_non_finite_input_gives_nan_loss_and_grads(backend, table_index, value):
    queries, keys, targets = make_softmax_inputs(backend.device)
    queries.data.abs_()  # so that the key's scores are all −∞
    (queries, keys)[table_index].data[1, 0] = value
    loss = softmax_loss(queries, keys, targets * 0, backend=backend.name)
    assert all(t.isnan().all() for t in (loss, *torch.autograd.grad(loss, (queries, keys))))


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float16,) * 2])
def test_softmax_loss_autocast_gives_float32_loss_and_input_dtype_grads(backend, dtypes):
    queries, keys, targets = make_softmax_inputs(backend.device, 60)
    tables = [(40 * table).to(dtype) for table, dtype in zip((queries, keys), dtypes, strict=True)]
    with torch.autocast(backend.device, dtypes[0]):
        loss = softmax_loss(*tables, targets, reduction="sum", backend=backend.name)
    expected = compute_definition(*tables, targets, reduction="sum")
    assert loss.dtype == torch.float32
    assert loss > 65_504
    assert_close(loss, expected)
    grads = (torch.autograd.grad(output, tables) for output in (loss, expected))
    for grad, expected_grad, dtype in zip(*grads, dtypes, strict=True):
        assert grad.dtype == dtype
        assert_close(grad, expected_grad, 1e-2)


@pytest.mark.parametrize("reduction", ["mean", None])
def test_softmax_default_dtype_float64_matches_definition(backend, reduction):
    inputs = make_softmax_inputs(backend.device)
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches_definition(backend.name, *inputs, reduction=reduction)
    finally:
        torch.set_default_dtype(torch.float32)


def test_softmax_loss_repeated_calls_are_bitwise_equal(backend, set_num_threads):
    set_num_threads(3)
    queries, keys, targets = make_softmax_inputs(backend.device, 70, 400, 64)
    first, second = (
        compute_outputs(run_op(queries, keys, targets, backend=backend.name), [queries, keys])
        for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.sanitize
def test_softmax_loss_keys_exceed_cache_match_definition(backend):
    if backend.device == "cpu" and backend.name == "triton":
        pytest.skip("too slow in the interpreter")
    queries, keys, targets = make_softmax_inputs(backend.device, 3, 140_000, 4)
    targets[0] = len(keys) - 1
    assert_matches_definition(backend.name, queries, keys, targets, temperature=0.5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_softmax_element_count_above_int32_matches_definition(device):
    dim = 1024 if device == "cpu" else 128
    num_keys, last_rows = 2**31 // dim + 5, torch.randn(5, dim, device=device)
    # NumPy's zeros take no memory until they are written.
    keys = torch.from_numpy(np.zeros((num_keys, dim), np.float32)).to(device)
    keys[-5:], queries = last_rows, last_rows[[4, 1]]
    targets = torch.tensor([0, 4], device=device)
    expected = compute_definition(queries, last_rows, targets)  # the zero rows add under e⁻⁵⁰
    assert_close(softmax_loss(queries, keys, targets + num_keys - 5), expected)


@pytest.mark.gpu
def test_softmax_loss_pair_count_above_int32_matches_float64():
    queries, keys, targets = make_softmax_inputs("cuda", 4096, 600_000, 16)
    targets[-1] = len(keys) - 1
    actual, expected = (
        compute_outputs(softmax_loss(queries.to(dtype), keys, targets), [queries, keys])
        for dtype in (torch.float32, torch.float64)
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor)


def test_softmax_cpu_kernel_restores_subnormal_arithmetic():
    logsumexp_scores(*make_softmax_inputs()[:2])
    assert torch.tensor(1e-30) * 1e-10 > 0
