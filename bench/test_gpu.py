"""The loss, ranking and an epoch on a GPU, in eager wall time and as replayed CUDA graphs.

Each `*_case` fixture compiles and checks once for both modes, and returns
(title, function, baselines).
"""

import contextlib
import functools
import itertools

import pytest
import torch

from bench import torch_ops
from bench.datasets import NAMES
from bench.modes import GPU_MODES, compare_in_mode
from bench.utils import (
    assert_close,
    compile_function,
    disable_cuda_graph,
    make_forward_backward,
    sample_targets,
    zero_learning_rates,
)
from fastmb import chcf_loss, chcf_loss_from_scores, rank_of, top_k

pytestmark = pytest.mark.gpu
LOSS_BATCH_SIZE, RANKING_BATCH_SIZE = 1024, 4096
CHUNK_SIZES = (1024, 4096)
MASKED_LABEL = "torch.compile, precomputed masks"
# Tolerances for fastmb and for the baselines. A score that rounding moves across 0 changes the
# clamp's derivative. A bfloat16 baseline also accumulates gradients in bfloat16.
TOLERANCES = {"float32": (1e-4, 1e-4), "tf32": (5e-2, 5e-2), "bfloat16": (5e-2, 0.2)}


@contextlib.contextmanager
def use_matmul_precision(precision):
    """Enable TF32 matrix products inside the block if `precision` is "tf32"."""
    if precision != "tf32":
        yield
        return
    # `monkeypatch` would restore this attribute with `delattr`, which torch does not support.
    matmul = torch.backends.cuda.matmul
    previous_precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision


@pytest.fixture(scope="module", params=list(itertools.product(NAMES, TOLERANCES)), ids="-".join)
def loss_case(request, load_dataset):
    """The precision, followed by the three values of every case."""
    name, precision = request.param
    tensors, positives, options = load_dataset(name).capture_loss_inputs(LOSS_BATCH_SIZE)
    observed = torch_ops.get_observed_indices(positives)
    masks = torch_ops.build_dense_masks(positives)
    if precision == "bfloat16":
        tensors[:2] = [tensor.detach().bfloat16().requires_grad_() for tensor in tensors[:2]]
    float64_tensors = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = make_forward_backward(
        lambda: torch_ops.compute_masked_loss(float64_tensors, masks, options), float64_tensors
    )()

    function = make_forward_backward(lambda: chcf_loss(*tensors, positives, **options), tensors)
    errors = {}
    with use_matmul_precision(precision):
        compute_corrected = compile_function(torch_ops.compute_corrected_loss)
        compute_masked = compile_function(torch_ops.compute_masked_loss)
        variants = {
            "torch.compile, observed pairs corrected": (
                lambda: compute_corrected(tensors, observed, options)
            ),
            MASKED_LABEL: lambda: compute_masked(tensors, masks, options),
            "eager PyTorch": lambda: torch_ops.compute_corrected_loss(tensors, observed, options),
        }
        baselines = {
            label: make_forward_backward(call, tensors) for label, call in variants.items()
        }
        for label, call in ({"fastmb": function} | baselines).items():
            actual = call()
            assert_close(actual, expected, TOLERANCES[precision][label != "fastmb"])
            errors[label] = max(
                (a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)
            )
    accuracy = f"error {errors['fastmb']:.0e}, masked baseline's {errors[MASKED_LABEL]:.0e}"
    return precision, f"chcf_loss, {name}, {precision} ({accuracy})", function, baselines


@pytest.mark.parametrize("mode", GPU_MODES)
def test_chcf_loss_gpu_time(compare, loss_case, mode):
    precision, *case = loss_case
    with use_matmul_precision(precision):
        compare_in_mode(compare, mode, *case)


@pytest.fixture(scope="module")
def scores_case(load_dataset):
    tensors, positives, options = load_dataset("taobao").capture_loss_inputs(LOSS_BATCH_SIZE)
    user_emb, item_emb, *bounds = tensors
    tensors = [(user_emb @ item_emb.T).detach().requires_grad_(), *bounds]
    masks = torch_ops.build_dense_masks(positives)
    compute_loss = compile_function(torch_ops.compute_loss_from_scores)
    function = make_forward_backward(
        lambda: chcf_loss_from_scores(*tensors, positives, **options), tensors
    )
    baseline = make_forward_backward(lambda: compute_loss(*tensors, masks, options), tensors)
    assert_close(function(), baseline())
    return "chcf_loss_from_scores, taobao", function, {MASKED_LABEL: baseline}


@pytest.mark.parametrize("mode", GPU_MODES)
def test_chcf_loss_from_scores_gpu_time(compare, scores_case, mode):
    compare_in_mode(compare, mode, *scores_case)


@pytest.fixture(
    scope="module",
    params=[(RANKING_BATCH_SIZE, 10), (RANKING_BATCH_SIZE, 100), (64, 10), (1, 10), (1, 100)],
    ids=lambda param: "{}-{}".format(*param),
)
def top_k_case(request, load_dataset):
    num_users, k = request.param
    user_emb, item_emb, purchases = load_dataset("taobao").get_ranking_inputs(num_users)
    function = functools.partial(top_k, user_emb, item_emb, k, exclude=purchases)
    baselines = {
        f"GEMM and topk, {chunk_size} users per chunk": torch_ops.make_top_k(
            user_emb, item_emb, k, purchases, chunk_size
        )
        for chunk_size in sorted({min(chunk_size, num_users) for chunk_size in CHUNK_SIZES})
    }
    for baseline in baselines.values():
        assert_close(function()[:1], baseline()[:1], 1e-6)
    return f"top_k, taobao, {num_users:,} users, k = {k}", function, baselines


@pytest.mark.parametrize("mode", GPU_MODES)
def test_top_k_gpu_time(compare, top_k_case, mode):
    compare_in_mode(compare, mode, *top_k_case)


@pytest.fixture(scope="module", params=["like held-out purchases", "uniform"])
def rank_of_case(request, load_dataset):
    """Uniform targets lie where scores are densest, so screening resolves the fewest items."""
    user_emb, item_emb, purchases = load_dataset("taobao").get_ranking_inputs(RANKING_BATCH_SIZE)
    targets = sample_targets(user_emb, item_emb, purchases)
    if request.param == "uniform":
        targets = torch.randint_like(targets, len(item_emb))
    function = functools.partial(rank_of, user_emb, item_emb, targets, exclude=purchases)
    baselines = {
        f"GEMM and count, {chunk_size} users per chunk": torch_ops.make_rank_of(
            user_emb, item_emb, targets, purchases, chunk_size
        )
        for chunk_size in CHUNK_SIZES
    }
    # The baseline scores an excluded target as -inf.
    is_allowed = torch_ops.build_dense_masks(purchases).gather(1, targets[:, None])[:, 0] == 0
    for baseline in baselines.values():
        assert_close([function()[is_allowed]], [baseline()[is_allowed].float()], 1e-3)
    title = f"rank_of, taobao, {RANKING_BATCH_SIZE:,} users, targets {request.param}"
    return title, function, baselines


@pytest.mark.parametrize("mode", GPU_MODES)
def test_rank_of_gpu_time(compare, rank_of_case, mode):
    compare_in_mode(compare, mode, *rank_of_case)


@pytest.mark.parametrize("name", NAMES)
def test_epoch_gpu_time(compare, load_dataset, name):
    replayed_model, eager_model = (load_dataset(name).build_trained_model() for _ in range(2))
    disable_cuda_graph(eager_model)
    for model in (replayed_model, eager_model):
        zero_learning_rates(model)  # every epoch then sees the trained embeddings
    assert replayed_model.train_epoch(1) == pytest.approx(eager_model.train_epoch(1), rel=1e-6)
    epochs = itertools.count(1)
    compare(
        f"gmf-chcf epoch, {name}",
        lambda: replayed_model.train_epoch(next(epochs)),
        {"without graph replay": lambda: eager_model.train_epoch(next(epochs))},
        rounds=5,
        seconds_per_round=0.05,
    )
