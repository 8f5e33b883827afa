from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Recommender
from fastmb.data import database, synthetic
from fastmb.inference import live_ranker
from tests.factories import fit_small_recommender, make_small_dataset

pytest.importorskip("duckdb")

USERS = st.sampled_from([0, 1, 2, 90_000, 90_001])
ITEMS = st.integers(0, 501)
BEHAVIORS = st.sampled_from(["view", "cart", "buy", "remove_from_cart"])


def make_events(rows, first_day=61):
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "event_type"])
    if first_day is not None:
        times = synthetic.START_TIME_MS + first_day * synthetic.DAY_MS + 1000 * events.index
        events["event_time"] = pd.to_datetime(times, unit="ms")
    return events


@given(
    rows=st.lists(st.tuples(USERS, st.integers(0, 5) | ITEMS, BEHAVIORS), max_size=12),
    first_day=st.sampled_from([None, 30, 61]),
    history=st.booleans(),
    k=st.sampled_from([1, 10, 70]),
)
def test_property_score_equals_recommend_for_any_batch(monkeypatch, rows, first_day, history, k):
    recommender = fit_small_recommender(**{} if history else {"history": False})
    events, users = make_events(rows, first_day), [90_000, 2, 0, 1, 90_001, 0]
    lists = recommender.recommend(users, k, events=events)
    assert lists.user.tolist() == np.repeat(users, k).tolist()
    assert lists.attrs["skipped_events"]["unknown item"] == sum(row[1] >= 500 for row in rows)
    purchases = {row[:2] for row in rows if row[2] == "buy"}
    assert not purchases & set(zip(lists.user, lists.item, strict=True))
    personal = lists[~lists.fallback]
    with monkeypatch.context() as patch:
        patch.setattr(live_ranker, "MAX_CHUNK_CANDIDATES", 1)
        scores = recommender.score(personal.user, personal.item, events=events)
    assert scores.tolist() == personal.score.tolist()
    visitors = {row[0] for row in rows if row[1] < 500 and row[2] != "remove_from_cart"}
    assert set(lists.user[lists.fallback]) == {90_000, 90_001} - visitors


@pytest.mark.parametrize("first_day", [None, 61])
def test_recommend_fresh_cart_ranks_first_until_removed(first_day):
    recommender = fit_small_recommender()
    rows = [("visitor", 11, "view"), ("visitor", 12, "cart"), ("visitor", 13, "view")]
    lists = recommender.recommend("visitor", events=make_events(rows, first_day), explain=True)
    assert (lists.item[0], lists.reason[0]) == (12, "in cart")
    rows += [("visitor", 12, "remove_from_cart")]
    lists = recommender.recommend("visitor", 500, events=make_events(rows, first_day), explain=True)
    assert lists.set_index("item").reason[12] == "removed from cart"
    assert lists.item[0] != 12


def test_recommend_cart_added_again_in_same_second_is_in_cart():
    events = make_events([("a", 12, name) for name in ("cart", "remove_from_cart", "cart")])
    events["event_time"] = events.event_time[0]
    lists = fit_small_recommender().recommend("a", k=1, events=events, explain=True)
    assert (lists.item[0], lists.reason[0]) == (12, "in cart")


def test_recommend_events_already_trained_on_change_nothing():
    recommender = Recommender(dim=8, epochs=2).fit(make_small_dataset())
    events = synthetic.to_event_frame(make_small_dataset())
    events = events.assign(user_id=events.user_id.str[1:], item_id=events.item_id.str[4:])
    pd.testing.assert_frame_equal(recommender.recommend(events=events), recommender.recommend())


def test_recommend_all_users_includes_visitors_from_file(tmp_path):
    make_events([("visitor", 3, "view"), (5, 3, "buy")]).to_csv(tmp_path / "new.csv", index=False)
    recommender = fit_small_recommender()
    lists = recommender.recommend(k=1, events=tmp_path / "new.csv")
    assert lists.user.tolist() == [*recommender.fitted.users.ids, "visitor"]


def test_recommend_from_threads_matches_serial_and_starts_no_database(tmp_path, monkeypatch):
    fit_small_recommender().save(tmp_path / "model")
    recommender = Recommender.load(tmp_path / "model")
    monkeypatch.delattr(database, "connect")

    def recommend(user):
        events = make_events([(user, user % 500, "cart"), (user, 7, "buy")])
        return recommender.recommend(user, events=events, explain=True)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(recommend, range(1980, 2020)))
    for user, actual in zip(range(1980, 2020), results, strict=True):
        pd.testing.assert_frame_equal(actual, recommend(user), check_exact=True)
    recommender.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "model").read_bytes()


def test_fold_in_estimates_point_towards_trained_vectors():
    fitted = fit_small_recommender(history=False).fitted
    estimates = fitted.fold_in.estimate_vectors(fitted.history)
    assert torch.cosine_similarity(estimates, fitted.ranker.user_vectors).mean() > 0.7


def test_score_unknown_ids_give_nan_and_lengths_must_match():
    recommender = fit_small_recommender()
    assert np.isnan(recommender.score([0, "x", 0], [1, 1, "x"])).tolist() == [False, True, True]
    assert recommender.score(0, [2, 1]).tolist() == recommender.score([0, 0], ["2", "1"]).tolist()
    assert recommender.score([], []).shape == (0,)
    with pytest.raises(ValueError, match="users has 2 ids and items has 3"):
        recommender.score([0, 1], [0, 1, 2])


def test_explain_every_reason_is_true():
    recommender, data = fit_small_recommender(), synthetic.shop(2000, 500, 120_000)
    view, cart, buy = (data[name].toarray() > 0 for name in data)
    lists = recommender.recommend([*range(30), "new"], k=400, exclude="nothing", explain=True)
    expected = recommender.recommend([*range(30), "new"], k=400, exclude="nothing")
    pd.testing.assert_frame_equal(lists.drop(columns="reason"), expected)
    assert set(lists.reason[lists.fallback]) == {"popular"}
    touched = view | cart | buy
    for user, item, reason in lists.loc[~lists.fallback, ["user", "item", "reason"]].values:
        if touched[user, item]:
            assert reason == (
                "bought" if buy[user, item] else "in cart" if cart[user, item] else "viewed"
            )
        elif reason != "predicted by the model":
            source = int(reason.removeprefix("similar to "))
            assert touched[user, source]
            assert (touched[:, source] & touched[:, item]).any()
    assert lists.reason.str.startswith("similar to").any()


def test_recommender_under_other_torch_defaults_gives_same_lists():
    def fit_and_serve():
        recommender = Recommender(dim=8, epochs=2, split="random", device="cpu")
        report = recommender.fit(data, evaluate=True).report
        options = {"events": make_events([("a", 3, "cart")]), "allow": {1: [4, 5]}, "block": [2]}
        lists = recommender.recommend([0, 1, "a", "b"], explain=True, **options)
        return report, recommender.recommend(), lists, recommender.similar_items(3, block=[1])

    data = make_small_dataset()
    expected_report, *expected_frames = fit_and_serve()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            report, *frames = fit_and_serve()
    finally:
        torch.set_default_dtype(torch.float32)
    assert report == expected_report
    for actual, expected in zip(frames, expected_frames, strict=True):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
