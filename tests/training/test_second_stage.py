from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fastmb import Interactions, Recommender
from fastmb.data import synthetic
from fastmb.data.interactions import Events
from fastmb.data.removals import Removals
from fastmb.training import trees
from tests.factories import fit_small_recommender, make_small_dataset

lightgbm = pytest.importorskip("lightgbm")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_default_model_on_synthetic_data_outperforms_baselines(device):
    recommender = Recommender(device=device).fit(synthetic.shop(), evaluate=True)
    assert recommender.notes == ["The model's second stage: trees."]
    assert list(recommender.report.discovery) == ["model", "popularity", "item neighbors"]
    assert len(recommender.report.overall) == 5
    for section in (recommender.report.overall, recommender.report.discovery):
        for metric in ("hr@10", "ndcg@10"):
            model_value, *baseline_values = (row[metric].value for row in section.values())
            assert model_value > max(baseline_values)


@pytest.mark.sanitize
@pytest.mark.parametrize("num_leaves", [2, 15, 32])
def test_convert_booster_predictions_match_lightgbm(cpu_backend, num_leaves):
    rng = np.random.default_rng(num_leaves)
    features = np.column_stack([rng.normal(size=2001), rng.integers(-2, 3, 2001), rng.random(2001)])
    features = features.astype(np.float32)
    labels = np.sin(3 * features[:, 0]) * features[:, 1] + features[:, 2]
    parameters = {"num_leaves": num_leaves, "use_missing": False, "verbosity": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(features, labels), 20)
    ensemble = trees.convert_booster(booster)
    # Values at a threshold and just above it take different branches.
    features[:20, 0] = ensemble.thresholds[ensemble.split_features == 0][0].item()
    features[:10, 0] = np.nextafter(features[0, 0], np.float32(np.inf))
    actual = ensemble.predict(torch.from_numpy(features.T.copy()), cpu_backend)
    np.testing.assert_allclose(actual, booster.predict(features), atol=1e-5)


def test_fit_same_seed_gives_same_trees_and_lists():
    expected, actual = fit_small_recommender(), fit_small_recommender.__wrapped__()
    assert expected.fitted.second_stage.trees is not None
    pd.testing.assert_frame_equal(actual.recommend(), expected.recommend(), check_exact=True)


@pytest.mark.parametrize(
    ("bought_position", "expected_rules"),
    [(0, {"cart rule", "recent carts"}), (-1, {"most recent"})],
)
def test_fit_few_purchases_selects_best_rule(bought_position, expected_rules):
    """Each user carts an item and then views eight others. Sixty users then buy one of them."""
    rng, rows = np.random.default_rng(0), []
    for user in range(80):
        items = rng.choice(400, 9, replace=False)
        rows += [(user, item, int(n == 0), 1000 * n) for n, item in enumerate(items)]
        rows += [(user, items[bought_position], 2, 10_000)] * 2 * (user < 60)
    events = Events(*map(np.array, zip(*rows, strict=True)))
    data = Interactions.from_events(synthetic.BEHAVIORS, np.arange(80), np.arange(400), events)
    recommender = Recommender(dim=8, epochs=1).fit(data)
    assert recommender.fitted.second_stage.touched in expected_rules
    first_items = recommender.recommend(range(60, 80), k=1).item.tolist()
    last_rows = np.array([row[1] for row in rows[-180:]]).reshape(20, 9)
    assert first_items == last_rows[:, bought_position].tolist()
    assert recommender.fitted.second_stage.touched in recommender.notes[0]


def test_fit_every_purchase_touched_orders_untouched_items_by_rule():
    data = synthetic.shop(2000, 500, 120_000)
    nested = {"cart": data["cart"] + data["buy"], "buy": data["buy"]}
    stage = Recommender(dim=8, epochs=2).fit(Interactions.from_matrices(nested)).fitted.second_stage
    assert stage.untouched == "model"


@pytest.mark.parametrize("num_users", [600, 3000])
def test_recommend_removed_cart_is_rarely_first(num_users):
    data = synthetic.shop(num_users, 500, 40 * num_users)
    events = data.get_events()
    is_abandoned = data["buy"].toarray()[events.user, events.item] == 0
    carts = events.select_rows(
        is_abandoned & (events.behavior == 1) & (events.time // 1000 % 2 == 0)
    )
    data = replace(data, removals=Removals(carts.user, carts.item, carts.time + 1000))
    reasons = Recommender(dim=8, epochs=3).fit(data).recommend(k=1, explain=True).reason
    assert (reasons == "removed from cart").mean() < 0.02
    assert (reasons == "in cart").mean() > 0.05


def test_fit_user_with_every_item_gives_full_lists():
    data = make_small_dataset()
    events, count = data.get_events(), 20_000
    bot = Events(
        np.zeros(count, np.int32), np.arange(count), np.zeros(count, np.uint8), events.time[:count]
    )
    events = Events(*map(np.concatenate, zip(events, bot, strict=True)))
    data = Interactions.from_events(data.behaviors, data.user_ids, np.arange(count), events)
    recommender = Recommender(dim=4, epochs=1).fit(data)
    assert len(recommender.fitted.catalog.get_neighbors("all").indices) <= 300 * 200
    assert len(recommender.recommend([0, 1])) == 20
