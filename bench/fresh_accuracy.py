"""Measures what `recommend(events=...)` gains.

    python -m bench.fresh_accuracy new-users DATA/tmall [--no-history]
    python -m bench.fresh_accuracy same-day UserBehavior.csv

`new-users` leaves a tenth of the users out of training and serves them from their events alone.
`same-day` takes Alibaba's Taobao log, trains on all but its last day, and serves each purchase of
that day from the buyer's earlier events of the day.
"""

import argparse

import numpy as np
import pandas as pd

from fastmb import Recommender, read_events, read_split

LAST_DAY_START = "2017-12-03T00:00+08:00"


def to_frame(data, events):
    columns = {
        "user": data.user_ids[events.user],
        "item": data.item_ids[events.item],
        "event": np.array(data.behaviors)[events.behavior],
    }
    if events.time is not None:
        columns["time"] = pd.to_datetime(events.time, unit="ms")
    return pd.DataFrame(columns)


def compute_hit_rate(lists, purchases):
    return len(purchases.merge(lists, on=["user", "item"])) / len(purchases)


def measure_new_users(path, history):
    train, test = read_split(path)
    is_new = np.random.default_rng(0).random(train.num_users) < 0.1
    events, purchases = train.get_events(), to_frame(test, test.get_events())
    recommender = Recommender(history=history, epochs=None if history else 100)
    recommender.fit(train.with_events(events.select_rows(~is_new[events.user])), progress=False)
    lists = recommender.recommend(events=to_frame(train, events.select_rows(is_new[events.user])))
    is_new_buyer = purchases.user.isin(train.user_ids[is_new])
    for label, mask in (("Trained", ~is_new_buyer), ("New", is_new_buyer)):
        print(
            f"{label} users: {mask.sum():,}; HR@10 {compute_hit_rate(lists, purchases[mask]):.4f}"
        )


def measure_same_day(path, history):
    options = {"user": 0, "item": 1, "behavior": 3, "time": 4}
    train = read_events(path, until=LAST_DAY_START, **options)
    recommender = Recommender(history=history).fit(train, progress=False)
    last_day = read_events(path, since=LAST_DAY_START, **options)
    events = to_frame(last_day, last_day.get_events()).sort_values("time")
    purchases = events[events.event == "buy"].drop_duplicates(["user", "item"])
    hit_counts = {"Nightly lists": 0, "With the day's earlier events": 0}
    for user, item, _, time in purchases.itertuples(index=False):
        earlier_events = events[(events.user == user) & (events.time < time)]
        for label, fresh_events in zip(hit_counts, (None, earlier_events), strict=True):
            hit_counts[label] += (
                item in recommender.recommend(user, events=fresh_events).item.values
            )
    known_count = purchases.item.isin(train.item_ids).sum()
    print(f"{len(purchases)} purchases, {known_count} of items that the model has")
    for label, hit_count in hit_counts.items():
        print(f"{label}: HR@10 {hit_count / len(purchases):.4f}")


def main():
    measurements = {"new-users": measure_new_users, "same-day": measure_same_day}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("path")
    parser.add_argument("--history", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    measurements[args.measurement](args.path, args.history)


if __name__ == "__main__":
    main()
