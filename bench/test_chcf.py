"""The loss, forward and backward, on the tensors of a real training step."""

import functools

import pytest
import torch

from bench import torch_ops
from bench.cache import get_cache_path, hash_tensors
from bench.datasets import EPOCHS, NAMES
from bench.timing import select_fastest
from bench.utils import assert_close, compile_function, make_forward_backward
from fastmb import Pairs, Settings, chcf_loss, chcf_loss_from_scores
from fastmb.models.registry import build_model

BATCH_SIZE = 512
EARLY_EPOCHS = 25


def build_early_model(dataset):
    """Return the default model after `EARLY_EPOCHS` epochs from random vectors, cached on disk."""
    model = build_model(Settings(), dataset.train, dataset.device)
    key = (EARLY_EPOCHS, hash_tensors(dataset.train.pairs.arrays))
    path = get_cache_path(f"{dataset.name}-early-", key, ".pt", ["datasets.py"])
    if not path.exists():
        for epoch in range(1, EARLY_EPOCHS + 1):
            model.train_epoch(epoch)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model


def compute_active_fraction(tensors, options):
    """Return the fraction of pairs whose score exceeds the hinge threshold of any behaviour."""
    user_emb, item_emb, user_bounds, item_bounds = (tensor.detach() for tensor in tensors)
    thresholds = (user_bounds[:, None] * item_bounds).amin(2) * options["alpha"]
    return ((user_emb @ item_emb.T).relu() > thresholds).float().mean().item()


@pytest.mark.parametrize("epochs", [EARLY_EPOCHS, EPOCHS])
@pytest.mark.parametrize("name", NAMES)
def test_chcf_loss_cpu_time(compare, load_dataset, device, name, epochs, monkeypatch):
    if device.type != "cpu":
        pytest.skip("CPU only; see test_gpu.py")
    dataset = load_dataset(name)
    if epochs == EARLY_EPOCHS:
        monkeypatch.setattr(dataset, "build_trained_model", lambda: build_early_model(dataset))
    tensors, positives, options = dataset.capture_loss_inputs(BATCH_SIZE)
    compute_baseline = functools.partial(
        torch_ops.compute_chunked_loss, tensors, torch_ops.get_observed_indices(positives), options
    )
    compute_chunk_loss = compile_function(torch_ops.compute_negative_loss)
    label, fastest_baseline = select_fastest(
        {
            f"torch.compile, {chunk_size} items per chunk": make_forward_backward(
                functools.partial(compute_baseline, compute_chunk_loss, chunk_size), tensors
            )
            for chunk_size in (1024, 2048, 4096, 8192)
        },
        device,
    )
    function = make_forward_backward(lambda: chcf_loss(*tensors, positives, **options), tensors)
    baselines = {
        label: fastest_baseline,
        "eager PyTorch": make_forward_backward(compute_baseline, tensors),
    }
    for baseline in baselines.values():
        assert_close(function(), baseline(), 1e-3)
    active_fraction = compute_active_fraction(tensors, options)
    compare(
        f"chcf_loss, {name}: {BATCH_SIZE} users, epoch {epochs}, "
        f"{active_fraction:.0%} of pairs active",
        function,
        baselines,
        measure_memory=True,
    )


@pytest.mark.parametrize("name", ["tmall", "taobao"])
def test_chcf_loss_from_scores_time(compare, load_dataset, name):
    (user_emb, item_emb, *bounds), positives, options = load_dataset(name).capture_loss_inputs(
        BATCH_SIZE
    )
    tensors = [(user_emb @ item_emb.T).detach().requires_grad_(), *bounds]
    masks = torch_ops.build_dense_masks(positives)
    compute_loss = compile_function(torch_ops.compute_loss_from_scores)
    function = make_forward_backward(
        lambda: chcf_loss_from_scores(*tensors, positives, **options), tensors
    )
    baseline = make_forward_backward(lambda: compute_loss(*tensors, masks, options), tensors)
    assert_close(function(), baseline(), 1e-3)
    compare(
        f"chcf_loss_from_scores, {name}: {BATCH_SIZE} users",
        function,
        {"torch.compile, precomputed masks": baseline},
        measure_memory=True,
    )


def test_chcf_loss_large_catalog_time_and_memory(compare, device):
    num_users, num_items = 4096, 600_000
    edges = [
        torch.stack(
            [torch.arange(num_users).repeat(20), torch.randint(num_items, (20 * num_users,))]
        )
        for _ in range(3)
    ]
    pairs = Pairs.from_edges(edges, num_users=num_users, num_items=num_items).to(device)
    tensors = [
        torch.randn(num_users, 16) / 4,
        torch.randn(num_items, 16),
        torch.ones(num_users, 3),
        torch.full((num_items, 3), 4.0),
    ]
    tensors = [tensor.to(device).requires_grad_() for tensor in tensors]
    function = make_forward_backward(lambda: chcf_loss(*tensors, pairs), tensors)
    expected = chcf_loss(
        tensors[0][-8:], tensors[1], tensors[2][-8:], tensors[3], pairs[-8:], backend="reference"
    )
    assert_close([function()[1][-8:]], torch.autograd.grad(expected, tensors[0])[0][None, -8:])
    compare(
        "chcf_loss, 4,096 users × 600,000 items, d = 16, random vectors",
        function,
        {},
        rounds=2,
        measure_memory=True,
    )
