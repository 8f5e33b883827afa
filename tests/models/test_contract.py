"""The contract that every model must satisfy."""

import numpy as np
import pandas as pd
import pytest
import torch

from fastmb import Recommender
from fastmb.data.holdout import split_holdout
from fastmb.models import pretraining
from fastmb.settings import MODELS
from fastmb.training import warm_start
from tests.factories import make_dense_interactions, make_small_dataset

pytestmark = [pytest.mark.parametrize("model", MODELS), pytest.mark.filterwarnings("error")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_model_beats_popularity_and_round_trips_through_file(model, device, tmp_path):
    train, test = split_holdout(make_small_dataset(), "random", seed=0)
    epochs = 2 if model == "mb-cgcn" else 20
    recommender = Recommender(model, device=device, history=False, dim=32, epochs=epochs).fit(train)
    report = recommender.evaluate(test).overall
    assert report["model"]["ndcg@10"].value > 2 * report["popularity"]["ndcg@10"].value

    recommender.save(tmp_path / "model")
    loaded = Recommender.load(tmp_path / "model", device=device)
    assert loaded.settings == recommender.settings
    pd.testing.assert_frame_equal(loaded.recommend(), recommender.recommend())
    cpu_recommendations = Recommender.load(tmp_path / "model", device="cpu").recommend()
    np.testing.assert_allclose(
        cpu_recommendations.score, loaded.recommend().score, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
def test_fit_weights_depend_only_on_seed(model, device):
    def fit_weights(seed):
        rng_state = torch.manual_seed(len(results)).get_state()
        recommender = Recommender(model, device=device, seed=seed, history=False, dim=8, epochs=1)
        weights = recommender.fit(make_small_dataset()).fitted.weights
        assert torch.equal(torch.get_rng_state(), rng_state)
        return torch.cat([tensor.flatten() for tensor in weights.values()])

    results = []
    for seed in (1, 1, 2):
        results.append(fit_weights(seed))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_fit_handles_empty_behavior_and_isolated_nodes(model):
    """An empty behavior, an isolated user and item, and a buyer with no view."""
    view = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    buy = [[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    data = make_dense_interactions(view=view, cart=np.zeros((3, 4)), buy=buy)
    recommendations = Recommender(model, dim=4, epochs=2).fit(data, evaluate=True).recommend()
    assert np.isfinite(recommendations.score).all()
    assert recommendations.groupby("user").item.agg(set).tolist() == [
        {1, 2, 3},
        {0, 1, 3},
        {0, 1, 2, 3},
    ]
    assert recommendations.groupby("user").fallback.all().tolist() == [False, False, True]


@pytest.mark.parametrize("num_behaviors", [1, 5])
def test_fit_supports_any_behavior_count(model, num_behaviors):
    dense = np.random.default_rng(0).random((num_behaviors, 12, 9)) < 0.3
    dense[:, 0] = True  # user 0 has interacted with every item
    data = make_dense_interactions(
        **{f"step {index}": matrix for index, matrix in enumerate(dense)}
    )
    recommendations = Recommender(model, dim=4, epochs=2).fit(data).recommend(k=9)
    assert len(recommendations) == (~dense[-1]).sum()


@pytest.mark.parametrize("history", [True, False])
def test_recommend_fresh_events_give_new_user_personal_list(model, history):
    pytest.importorskip("duckdb")
    settings = {"pretrain": False} if model == "mb-cgcn" else {}
    recommender = Recommender(model, dim=8, epochs=2, history=history, **settings)
    recommender.fit(make_small_dataset())
    events = pd.DataFrame(
        {"user": ["a", "a", "b"], "item": [3, 4, 5], "event": ["buy", "cart", "view"]}
    )
    lists = recommender.recommend(["a", "b"], k=300, events=events)
    first, second = (lists.item[lists.user == user].tolist() for user in "ab")
    assert not lists.fallback.any()
    assert set(first) == set(range(300)) - {3}
    assert first[:50] != second[:50]
    assert first[0] == 4 or not history


def test_fit_non_finite_loss_raises(model):
    recommender = Recommender(model, dim=4, epochs=5, learning_rate=1e39, history=False)
    with pytest.raises(FloatingPointError, match="learning rate"):
        recommender.fit(make_small_dataset())


def test_warm_start_changed_users_and_items_matches_rows_by_id(model, monkeypatch):
    data = make_small_dataset()
    events, ids = data.get_events(), (data.behaviors, data.user_ids, data.item_ids)
    source_data = data.from_events_reindexed(
        *ids, events.select_rows((events.user < 500) & (events.item >= 20))
    )
    target_data = data.from_events_reindexed(
        *ids, events.select_rows((events.user >= 50) & (events.item < 290))
    )
    source_model = Recommender(model, dim=8, epochs=1, history=False).fit(source_data)
    monkeypatch.setitem(warm_start.WARM_START_RETENTION, False, 1.0)
    monkeypatch.setattr(pretraining, "LEARNING_RATE", 0)
    zero_lr_model = Recommender(model, dim=8, epochs=1, history=False, learning_rate=0)
    warm_model = zero_lr_model.fit(target_data, from_model=source_model)
    for row_axis, shared_ids in (("user", np.arange(50, 500)), ("item", np.arange(20, 290))):
        rows = [
            fitted.weights[f"encoder.{row_axis}_embedding.weight"][
                getattr(fitted, f"{row_axis}s").get_indices(shared_ids)
            ]
            for fitted in (source_model.fitted, warm_model.fitted)
        ]
        assert torch.equal(*rows)
    assert warm_model.recommend([599, 0], k=1).fallback.tolist() == [False, True]
