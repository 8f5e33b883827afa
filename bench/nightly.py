"""Simulates a nightly `from_model` job on a generated shop, and compares it with a fresh fit.

    python -m bench.nightly [--nights 365] [--model gmf-chcf] [--no-history]

Each night the job gets either the whole log or only the new day. The models are evaluated on the
purchases of the following days. A tenth of the items is launched during the simulation.
"""

import argparse

import numpy as np

from fastmb import Interactions, Recommender
from fastmb.data import synthetic
from fastmb.settings import MODELS

INITIAL_DAYS, TEST_DAYS, VIEWS_PER_DAY = 35, 60, 400


class Shop:
    def __init__(self, night_count, num_users=800, num_items=600):
        day_count = INITIAL_DAYS + night_count + TEST_DAYS
        self.data = synthetic.shop(num_users, num_items, VIEWS_PER_DAY * day_count, days=day_count)
        events, rng = self.data.get_events(), np.random.default_rng(0)
        self.days = (events.time - synthetic.START_TIME_MS) // synthetic.DAY_MS
        launch_days = rng.integers(INITIAL_DAYS, INITIAL_DAYS + night_count, num_items)
        launch_days[rng.random(num_items) >= 0.1] = 0
        self.is_launched = self.days >= launch_days[events.item]

    def select_days(self, first_day, end_day):
        data, mask = self.data, self.is_launched & (self.days >= first_day) & (self.days < end_day)
        return Interactions.from_events_reindexed(
            data.behaviors, data.user_ids, data.item_ids, data.get_events().select_rows(mask)
        )


def simulate_nights(shop, night_count, is_incremental, **settings):
    """Return the model after `night_count` warm starts."""
    recommender = Recommender(**settings).fit(shop.select_days(0, INITIAL_DAYS), progress=False)
    for day in range(INITIAL_DAYS, INITIAL_DAYS + night_count):
        data = shop.select_days(day if is_incremental else 0, day + 1)
        recommender = Recommender(**settings).fit(data, from_model=recommender, progress=False)
    return recommender


def measure_accuracy(shop, night_count, recommender):
    """Return the overall and the discovery HR@10."""
    end_day = INITIAL_DAYS + night_count
    report = recommender.evaluate(shop.select_days(end_day, end_day + TEST_DAYS))
    return [section["model"]["hr@10"].value for section in (report.overall, report.discovery)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--model", choices=MODELS, default="gmf-chcf")
    parser.add_argument("--history", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    shop, settings = Shop(args.nights), {"model": args.model, "history": args.history}
    whole_log = shop.select_days(0, INITIAL_DAYS + args.nights)
    print("| | HR@10 | Discovery HR@10 | Users |\n|---|---|---|---|")
    for label, is_incremental in (("Fresh fit", None), ("Whole log", False), ("New day", True)):
        if is_incremental is None:
            recommender = Recommender(**settings).fit(whole_log, progress=False)
        else:
            recommender = simulate_nights(shop, args.nights, is_incremental, **settings)
        overall, discovery = measure_accuracy(shop, args.nights, recommender)
        user_count = len(recommender.fitted.users.ids)
        print(f"| {label} | {overall:.3f} | {discovery:.3f} | {user_count} |", flush=True)


if __name__ == "__main__":
    main()
