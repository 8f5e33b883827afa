"""The softmax ops under autograd's checks, torch.func, torch.compile and CUDA graphs, and their
errors."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fastmb import logsumexp_scores, softmax_loss
from tests.ops.softmax_inputs import (
    compute_definition,
    compute_outputs,
    make_softmax_inputs,
    run_op,
)
from tests.reference import assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_all_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor)


@pytest.mark.parametrize("device", DEVICES)
def test_softmax_op_passes_opcheck(device):
    queries, keys, targets = make_softmax_inputs(device)
    op, options = torch.ops.fastmb.softmax_loss, (0.5, "auto")
    torch.library.opcheck(op, (queries, keys, None, None, False, False, "none", *options))
    # opcheck differentiates every output, and the gradients have no derivative.
    tables = (queries.detach(), keys.detach())
    torch.library.opcheck(op, (*tables, targets, None, True, True, "mean", *options))


@pytest.mark.parametrize("reduction", ["mean", "none", None])
def test_softmax_float64_passes_gradcheck(reduction):
    queries, keys, targets = make_softmax_inputs("cpu", 3, 5, 2)
    inputs = [t.detach().double().requires_grad_() for t in (queries, keys, torch.tensor(0.4))]
    assert torch.autograd.gradcheck(
        lambda q, k, t: run_op(q, k, targets, reduction, temperature=t), inputs
    )


@pytest.mark.parametrize("reduction", ["mean", None])
def test_softmax_second_derivative_raises(reduction):
    queries, keys, targets = make_softmax_inputs()
    loss = run_op(queries, keys, targets, reduction).sum()
    (grad,) = torch.autograd.grad(loss, queries, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (grad.square().sum() + loss).backward()


@pytest.mark.parametrize("reduction", ["mean", None])
def test_softmax_forward_mode_raises(reduction):
    queries, keys, targets = make_softmax_inputs()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda q: run_op(q, keys, targets, reduction), (queries,), (queries,))


@pytest.mark.parametrize("reduction", ["mean", None])
def test_softmax_func_transforms_match_definition(reduction):
    queries, keys, targets = make_softmax_inputs()
    stacked_keys, results = torch.stack([keys, -keys]), []
    for function in (run_op, compute_definition):
        function = functools.partial(function, targets=targets, reduction=reduction)
        jacobians = torch.vmap(torch.func.jacrev(function, (0, 1)), (None, 0))
        losses = torch.vmap(function, (None, 0))(queries, stacked_keys)
        results.append(
            [*jacobians(queries, stacked_keys), *compute_outputs(losses, [queries, keys])]
        )
    assert_all_close(*results)


def compute_both_losses(queries, keys, targets, temperature):
    loss = softmax_loss(queries, keys, targets, temperature=temperature)
    return loss + logsumexp_scores(queries, keys, temperature=0.5).square().mean()


def make_step_inputs(device, num_queries=9):
    temperature = torch.tensor(0.3, device=device, requires_grad=True)
    return [*make_softmax_inputs(device, num_queries), temperature]


def run_step(function, inputs):
    return compute_outputs(function(*inputs), [value for value in inputs if value.requires_grad])


@pytest.mark.parametrize("device", DEVICES)
def test_softmax_fullgraph_compile_does_not_recompile_per_batch(device):
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(compute_both_losses, fullgraph=True, backend=counter)
    for num_queries in (9, 9, 5, 11):
        inputs = make_step_inputs(device, num_queries)
        assert_all_close(run_step(compiled, inputs), run_step(compute_both_losses, inputs))
    assert counter.frame_count == 2  # once more when the batch size first changes


@pytest.mark.gpu
def test_softmax_side_stream_and_graph_replay_match_eager():
    inputs, stream, graph = make_step_inputs("cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        side_stream_result = run_step(compute_both_losses, inputs)
    torch.cuda.current_stream().wait_stream(stream)
    assert_all_close(side_stream_result, run_step(compute_both_losses, inputs))

    with torch.cuda.graph(graph):  # capture fails on any sync
        captured = run_step(compute_both_losses, inputs)
    for tensor, new_tensor in zip(inputs, make_step_inputs("cuda"), strict=True):
        tensor.data.copy_(new_tensor.detach())
    graph.replay()
    assert_all_close(captured, run_step(compute_both_losses, inputs))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_softmax_non_current_device_matches_current_device():
    results = []
    for device in ("cuda:0", "cuda:1"):
        torch.manual_seed(0)
        results.append([t.cpu() for t in run_step(compute_both_losses, make_step_inputs(device))])
    assert_all_close(*results)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("queries", torch.ones(8), ValueError),
        ("queries", torch.ones(9, 0), ValueError),
        ("queries", torch.ones(9, 8, dtype=torch.int64), TypeError),
        ("keys", torch.ones(37, 7), ValueError),
        ("keys", torch.ones(0, 8), ValueError),
        ("keys", torch.ones(37, 8, device="meta"), ValueError),
        ("targets", None, TypeError),
        ("targets", torch.ones(9), TypeError),
        ("targets", torch.ones(9, 1, dtype=torch.int64), ValueError),
        ("targets", torch.ones(9, dtype=torch.int64, device="meta"), ValueError),
        ("temperature", 0, ValueError),
        ("temperature", torch.nan, ValueError),
        ("temperature", "0.2", TypeError),
        ("temperature", torch.ones(9), ValueError),
        ("reduction", "average", ValueError),
        ("backend", "cuda", ValueError),
    ],
)
def test_softmax_loss_bad_argument_raises_with_name(name, value, error):
    arguments = dict(zip(("queries", "keys", "targets"), make_softmax_inputs(), strict=True))
    with pytest.raises(error, match=f"^{name} "):
        softmax_loss(**arguments | {name: value})


@pytest.mark.sanitize
@pytest.mark.parametrize("index", [-100, 37, 2**32 + 1])
def test_softmax_loss_target_out_of_range_raises_or_gives_nan(backend, index):
    queries, keys, targets = make_softmax_inputs(backend.device)
    targets[4] = index
    run = functools.partial(run_op, queries, keys, targets, "none", backend=backend.name)
    if backend.device == "cpu":
        with pytest.raises(IndexError, match=f"targets has index {index}"):
            run()
    else:
        assert run().isnan().nonzero().tolist() == [[4]]


@pytest.mark.parametrize("value", [0.0, -1.0])
def test_softmax_loss_non_positive_tensor_temperature_gives_nan(value):
    assert softmax_loss(*make_softmax_inputs(), temperature=torch.tensor(value)).isnan()
