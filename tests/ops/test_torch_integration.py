"""The ops under opcheck, torch.compile, Python threads, streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fastmb import CascadeGCN, CHCFLoss, rank_of, top_k
from tests.ops.inputs import assert_loss_passes_opcheck, make_loss_inputs
from tests.reference import assert_close, make_pairs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_loss_and_ranking_ops_pass_opcheck(device):
    tensors, observed = make_loss_inputs(device, dim=16)
    pairs, ops = make_pairs(observed).arrays, torch.ops.fastmb
    options = ([0.5, 0.5], 0.5, 0.1, "square", True, False)
    for grads, reduction in ((True, "mean"), (False, "none")):
        arguments = (*pairs, None, grads, reduction, "auto", *options)
        assert_loss_passes_opcheck(ops.chcf_loss, tensors, arguments)
    detached = [tensor.detach() for tensor in tensors[:2]]
    torch.library.opcheck(ops.top_k, (*detached, *pairs, 3, "auto"))
    torch.library.opcheck(ops.rank_of, (*detached, *pairs, pairs.rows[:, None], "auto"))
    torch.library.opcheck(ops.score_pairs, (*detached, pairs.rows, pairs.rows, "auto"))


def make_full_step(device):
    """A step function that calls every op on a batch, and its parameters."""
    observed = torch.rand(2, 30, 40) < 0.2
    observed[:, 0] = False
    model = CascadeGCN([matrix.to_sparse() for matrix in observed], dim=16, layers=2).to(device)
    criterion, pairs = CHCFLoss(30, 40, 2).to(device), make_pairs(observed).to(device)

    def step(batch):
        users, items = model()
        users, positives = users[batch], pairs[batch]
        top_indices = top_k(users, items, 3, exclude=positives)[1]
        ranks = rank_of(users, items, top_indices, exclude=positives)
        return criterion(users, items, positives), ranks

    return step, [*model.parameters(), *criterion.parameters()]


def run_step(step, parameters, batch):
    loss, ranks = step(batch)
    return [loss.detach(), ranks, *torch.autograd.grad(loss, parameters)]


def assert_all_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor)


@pytest.mark.parametrize("device", DEVICES)
def test_ops_fullgraph_compile_does_not_recompile_per_batch(device):
    step, parameters = make_full_step(device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for first, size in [(0, 8), (8, 8), (16, 8), (0, 5), (3, 11)]:
        batch = torch.arange(first, first + size, device=device)
        assert_all_close(run_step(compiled, parameters, batch), run_step(step, parameters, batch))
    assert counter.frame_count == 2  # once more when the batch size first changes


def test_ops_concurrent_threads_match_serial_calls():
    step, parameters = make_full_step("cpu")
    batches = [torch.randperm(30)[:20] for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: run_step(step, parameters, batch), batches))
    for batch, result in zip(batches, results, strict=True):
        assert_all_close(result, run_step(step, parameters, batch))


@pytest.mark.gpu
def test_ops_side_stream_and_graph_replay_match_eager():
    step, parameters = make_full_step("cuda")
    batch, stream = torch.arange(8, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        side_stream_result = run_step(step, parameters, batch)
    torch.cuda.current_stream().wait_stream(stream)
    assert_all_close(side_stream_result, run_step(step, parameters, batch))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any sync
        captured = run_step(step, parameters, batch)
    batch += 11
    graph.replay()
    assert_all_close(captured, run_step(step, parameters, batch))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ops_non_current_device_matches_current_device():
    results = []
    for device in ("cuda:0", "cuda:1"):
        torch.manual_seed(0)
        results.append(
            [t.cpu() for t in run_step(*make_full_step(device), torch.arange(8, device=device))]
        )
    assert_all_close(*results)
