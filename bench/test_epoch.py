"""The time of a training epoch against that of its loss calls."""

import itertools

import pytest
import torch

from bench.datasets import NAMES
from bench.utils import make_forward_backward, zero_learning_rates
from fastmb import Settings, chcf_loss
from fastmb.training import cost


@pytest.mark.parametrize("name", NAMES)
def test_epoch_cpu_time(compare, load_dataset, device, name):
    if device.type != "cpu":
        pytest.skip("CPU only; see test_gpu.py")
    model, epochs, calls = load_dataset(name).build_trained_model(), itertools.count(1), []
    zero_learning_rates(model)  # the epoch and the loss calls then see the same embeddings
    criterion = model.criterion

    def capture_loss_call(_, inputs):
        user_emb, item_emb, positives = inputs
        tensors = [
            user_emb.detach().requires_grad_(),
            item_emb,
            criterion.user_bounds.detach()[positives.rows].requires_grad_(),
            criterion.item_bounds,
        ]
        calls.append(
            make_forward_backward(
                lambda: chcf_loss(*tensors, positives, **criterion.options._asdict()), tensors
            )
        )

    with criterion.register_forward_pre_hook(capture_loss_call):
        mean_loss = model.train_epoch(next(epochs))

    def run_loss_calls():
        return torch.stack([call()[0] for call in calls]).mean().item()

    assert run_loss_calls() == pytest.approx(mean_loss, rel=1e-4)
    estimated_seconds = cost.estimate_epoch_seconds(
        Settings(), load_dataset(name).train, model.pairs.device
    )
    compare(
        f"gmf-chcf epoch, {name} (cost estimate: {1e3 * estimated_seconds:,.0f} ms)",
        lambda: model.train_epoch(next(epochs)),
        {"its loss calls alone": run_loss_calls},
    )
