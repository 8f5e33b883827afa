"""`Recommender`'s serving calls, on a default model of each dataset."""

import functools
import time

import numpy as np
import pandas as pd
import pytest

from bench.datasets import NAMES
from fastmb import Recommender, top_k
from tests.factories import recommend_live

EVENTS_PER_USER = 20
EPOCHS = 10  # enough for trained vectors and trees; the time of serving does not depend on it


@pytest.fixture(scope="module")
def fit_recommender(load_dataset, device):
    @functools.cache
    def fit_recommender(name):
        recommender = Recommender(epochs=EPOCHS, device=device)
        return recommender.fit(load_dataset(name).train, progress=False)

    return fit_recommender


def make_events(fitted, users, seed=0):
    """Return `EVENTS_PER_USER` events for each of `users`, on items drawn by popularity."""
    rng, count = np.random.default_rng(seed), len(users) * EVENTS_PER_USER
    items = fitted.items.ids[rng.choice(fitted.history.items, count)]
    behaviors = rng.choice(fitted.behaviors, count)
    return pd.DataFrame(
        {"user": np.repeat(users, EVENTS_PER_USER), "item": items, "event": behaviors}
    )


@pytest.mark.parametrize("name", NAMES)
def test_recommend_all_users_time(compare, fit_recommender, name):
    recommender = fit_recommender(name)
    ranker, item_ids = recommender.fitted.ranker, recommender.fitted.items.ids
    block = np.random.default_rng(0).choice(item_ids, 5)
    run_blocked = functools.partial(recommender.recommend, block=block)
    pd.testing.assert_frame_equal(run_blocked(), recommend_live(recommender, block=block))
    baselines = {
        "the first stage's top_k alone": functools.partial(
            top_k, ranker.user_vectors, ranker.item_vectors, 10, exclude=ranker.pairs
        ),
        "with a block of 5 random items": run_blocked,
        "both stages for every user": functools.partial(recommend_live, recommender),
    }
    compare(f"recommend, {name}: every user, k = 10", recommender.recommend, baselines, rounds=3)


def test_recommend_fresh_events_time(compare, fit_recommender, record_note):
    recommender = fit_recommender("taobao")
    fitted, durations = recommender.fitted, []
    for user in fitted.users.ids[:1001]:
        events = make_events(fitted, [user], seed=user)
        start_time = time.perf_counter()
        lists = recommender.recommend(user, events=events)
        durations.append(time.perf_counter() - start_time)
        assert len(lists) == 10
        assert not lists.item.isin(events.item[events.event == "buy"]).any()
    median, p99 = np.quantile(durations[1:], [0.5, 0.99]) * 1e3
    record_note(
        f"recommend, taobao: one user with {EVENTS_PER_USER} fresh events takes {median:.1f} ms "
        f"(median), {p99:.1f} ms (99th percentile), {durations[0] * 1e3:.0f} ms (first call)"
    )
    calls = {
        f"{count:,} users": functools.partial(
            recommender.recommend,
            users := fitted.users.ids[:count],
            events=make_events(fitted, users),
        )
        for count in (1, 10, 100, 1000, 10_000)
    }
    compare("recommend, taobao: fresh events, one user", calls.pop("1 users"), calls, rounds=3)
