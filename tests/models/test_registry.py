import pytest

from fastmb import Settings
from fastmb.models.registry import check_settings, reset_unused_settings
from fastmb.settings import MODELS

CHCF_MODELS = set(MODELS) - {"mb-cgcn"}
CASCADES = {"mb-cgcn", "cascade-chcf"}


@pytest.mark.parametrize(
    ("name", "value", "expected_models"),
    [
        ("layers", 2, CASCADES | {"lightgcn-chcf"}),
        ("transform", False, CASCADES),
        ("aggregate", "last", CASCADES),
        ("pretrain", False, {"mb-cgcn"}),
        ("dropout", 0, CHCF_MODELS),
        ("alpha", 0.5, CHCF_MODELS),
        ("negative_weight", 0.1, CHCF_MODELS),
        ("behavior_weights", (1, 2), CHCF_MODELS),
        ("penalty", "exp", CHCF_MODELS),
        ("hinge", False, CHCF_MODELS),
        ("bounds", "user", CHCF_MODELS),
        ("learning_rate", 0.1, set(MODELS)),
    ],
)
def test_check_settings_unused_setting_raises(name, value, expected_models):
    for model in MODELS:
        settings = Settings(model=model, **{name: value})
        if model in expected_models:
            check_settings(settings, 2)
            assert reset_unused_settings(settings) == settings
        else:
            with pytest.raises(ValueError, match=f"{model} does not use {name}"):
                check_settings(settings)
            assert reset_unused_settings(settings) == Settings(model=model)


@pytest.mark.parametrize("model", sorted(CASCADES))
def test_check_settings_output_above_max_dim_raises(model):
    settings = Settings(model=model, dim=512, aggregate="concat")
    check_settings(settings, 2)
    with pytest.raises(ValueError, match=r"dimension 1536.*at most 341"):
        check_settings(settings, 3)
