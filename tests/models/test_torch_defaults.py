"""A model's weights do not depend on torch's default dtype or device."""

import contextlib

import pytest
import torch

from fastmb.models.registry import build_model
from fastmb.settings import MODELS, Settings
from tests.factories import make_small_dataset


@contextlib.contextmanager
def set_torch_defaults(dtype, device):
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("model_name", MODELS)
def test_model_other_torch_defaults_give_same_weights(model_name, monkeypatch):
    monkeypatch.setattr("fastmb.models.pretraining.EPOCHS", 1)
    data = make_small_dataset()

    def train_model():
        model = build_model(Settings(model=model_name, dim=8), data, torch.device("cpu"))
        model.run_pretraining()
        return model.train_epoch(1), model.state_dict(), model.vectors()

    expected = train_model()
    for dtype, device in [(torch.float64, "cpu"), (torch.bfloat16, "meta")]:
        with set_torch_defaults(dtype, device):
            actual = train_model()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
