from dataclasses import replace

import numpy as np
import pytest

from fastmb import Interactions, Recommender
from fastmb.data import synthetic
from fastmb.data.removals import Removals
from tests.factories import make_dense_interactions, make_interactions, make_small_dataset

SETTINGS = {"dim": 8, "epochs": 1}


def select_days(first_day, end_day, data=None, min_user=0):
    data = data or make_small_dataset()
    events = data.get_events()
    days = (events.time - synthetic.START_TIME_MS) / synthetic.DAY_MS
    events = events.select_rows((days >= first_day) & (days < end_day) & (events.user >= min_user))
    return Interactions.from_events_reindexed(data.behaviors, data.user_ids, data.item_ids, events)


def fit_in_order(*datasets, **settings):
    recommender = None
    for data in datasets:
        recommender = Recommender(**SETTINGS | settings).fit(data, from_model=recommender)
    return recommender


def list_model_events(recommender):
    fitted = recommender.fitted
    users, items, *columns = fitted.history.get_events()
    columns = [fitted.users.ids[users], fitted.items.ids[items], *columns]
    return sorted(zip(*(c.tolist() for c in columns if c is not None), strict=True))


@pytest.mark.parametrize(
    "later_days",
    [[(5, 6), (6, 8)], [(5, 7), (7, 8), (7, 8)], [(4.5, 8)], [(5, 7), (7, 7.5), (7, 8)]],
    ids=["consecutive", "repeated run", "small overlap", "growing file"],
)
def test_warm_start_later_logs_keep_every_event_once(later_days):
    nightly = fit_in_order(select_days(0, 5), *(select_days(*days) for days in later_days))
    assert list_model_events(nightly) == list_model_events(fit_in_order(select_days(0, 8)))
    assert nightly.notes[0].startswith("Added the log")


@pytest.mark.parametrize("fault", ["wrong clock", "late events", "backfill", "catch-up"])
def test_warm_start_irregular_day_file_loses_no_user(fault):
    old, new = select_days(0, 55), select_days(55, 56)
    if fault == "wrong clock":
        times = old.log.time + 60 * synthetic.DAY_MS * (old.log.user < 12)
        old = old.with_events(old.log._replace(time=times))
    elif fault == "late events":
        times = new.log.time - 3 * synthetic.DAY_MS * (new.log.user % 5 == 0)
        new = new.with_events(new.log._replace(time=times))
    else:
        new = select_days(20, 21) if fault == "backfill" else select_days(52, 56)
    assert set(fit_in_order(old, new).fitted.users.ids) == {*old.user_ids, *new.user_ids}


def test_warm_start_overlapping_log_replaces_events_and_counts_dropped_ids():
    old, new = select_days(0, 40), select_days(10, 60, min_user=100)
    recommender = fit_in_order(old, new)
    assert list_model_events(recommender) == list_model_events(fit_in_order(new))
    dropped_count = len(np.setdiff1d(old.user_ids, new.user_ids))
    assert f"{dropped_count} of {old.num_users} users" in recommender.notes[0]


def test_warm_start_new_day_with_other_id_type_and_fewer_behaviors_is_added():
    old = make_interactions([("7", "x", "cart", 0), ("8", "y", "buy", 0)])
    old = replace(old, user_ids=np.array([7, 8]))
    new = make_interactions(
        [("7", "y", "pv", 10**8), ("guest", "x", "cart", 10**8)], ("pv", "cart")
    )
    new = replace(new, removals=Removals(np.array([0]), np.array([0]), np.array([10**8])))
    recommender = fit_in_order(old, new)
    assert recommender.fitted.users.ids.tolist() == ["7", "8", "guest"]
    reasons = recommender.recommend(7, explain=True).set_index("item").reason.to_dict()
    assert reasons == {"y": "viewed", "x": "removed from cart"}


def test_warm_start_untimed_log_is_added_unless_it_holds_most_old_pairs():
    old = make_dense_interactions(buy=np.eye(6))
    assert len(list_model_events(fit_in_order(old, make_dense_interactions(buy=[[0, 1]])))) == 7
    assert len(list_model_events(fit_in_order(old, make_dense_interactions(buy=np.eye(4))))) == 4


def test_warm_start_no_id_in_common_raises():
    with pytest.raises(ValueError, match="no user or item id in common"):
        fit_in_order(*(make_interactions([(name, name, "buy", 1)]) for name in "ab"))


@pytest.mark.parametrize(("end_day", "is_due"), [(32, False), (60, True)])
def test_warm_start_after_data_growth_validates_again(end_day, is_due):
    shop = synthetic.shop(3000, 500, 300_000)
    recommender = fit_in_order(select_days(0, 30, shop), select_days(30, end_day, shop))
    assert recommender.fitted.second_stage.trees is not None
    assert any(record.stage == "validation" for record in recommender.curve) == is_due


def test_warm_start_from_rule_selects_same_stage_as_fresh_fit():
    nightly = fit_in_order(select_days(0, 30), select_days(30, 31))
    assert nightly.curve[0].stage == "validation"
    assert vars(nightly.fitted.second_stage) == vars(
        fit_in_order(select_days(0, 31)).fitted.second_stage
    )


@pytest.mark.parametrize("model", ["gmf-chcf", "lightgcn-chcf"])
def test_warm_start_many_nights_keep_bounds_and_accuracy(model):
    shop, settings = synthetic.shop(300, 200, 20_000, days=100), {"dim": 16, "epochs": None}
    nights = (select_days(day, day + 2, shop) for day in range(40, 60, 2))
    nightly = fit_in_order(select_days(0, 40, shop), *nights, model=model, **settings)
    fresh = fit_in_order(select_days(0, 60, shop), model=model, **settings)
    reports = [recommender.evaluate(shop) for recommender in (nightly, fresh)]
    for section in ("overall", "discovery"):
        actual, expected = (getattr(r, section)["model"]["hr@20"].value for r in reports)
        assert actual > 0.9 * expected
    actual, expected = (
        r.fitted.weights["criterion.item_bounds"][:, -1].mean() for r in (nightly, fresh)
    )
    assert actual > 0.75 * expected
