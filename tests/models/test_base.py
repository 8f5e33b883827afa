import pytest
import torch
from torch import nn

from fastmb.distributed import SINGLE_PROCESS
from fastmb.models.base import Model, ParameterSpec
from tests.factories import make_small_dataset


@pytest.fixture
def model():
    model = Model(make_small_dataset().pairs, 0, SINGLE_PROCESS)
    model.factors = nn.Parameter(torch.zeros(model.pairs.num_items, 2))
    model.item_scale = nn.Parameter(torch.zeros(2))
    return model


def test_declare_parameters_moments_inherit_row_axis(model):
    specs = [ParameterSpec(model.factors, "item", 0.1), ParameterSpec(model.item_scale, None, 0.2)]
    model.declare_parameters("adam", specs)
    assert model.optimizer.learning_rates == {"factors": 0.1, "item_scale": 0.2}
    assert {key: row_axis for key, row_axis in model.row_axes.items() if row_axis} == {
        "factors": "item",
        "factors.first_moment": "item",
        "factors.second_moment": "item",
    }


def test_declare_parameters_missing_spec_raises(model):
    with pytest.raises(ValueError, match="item_scale"):
        model.declare_parameters("adam", [ParameterSpec(model.factors, "item", 0.1)])
