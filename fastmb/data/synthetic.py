"""Generates synthetic event logs for the demo, the tests and the benchmarks."""

import numpy as np
import pandas as pd

from fastmb.data.interactions import Events, Interactions

BEHAVIORS = ("view", "cart", "buy")
START_TIME_MS = 1_767_225_600_000  # 2026-01-01, in Unix milliseconds
MINUTE_MS, DAY_MS = 60_000, 86_400_000


def shop(
    users: int = 4000, items: int = 2000, views: int = 200_000, *, days: int = 60, seed: int = 0
) -> Interactions:
    """Generate timed events with long-tailed popularity and activity, and latent preferences.

    Each item has one category and each user prefers three. Views convert to carts, and carts to
    purchases, after a delay and with a higher probability in the preferred categories. Some funnel
    stages are not recorded.

    Args:
        users, items: the numbers of users and items.
        views: the number of simulated views, including the unrecorded ones.
        days: the duration of the log.
        seed: the random seed.
    """
    rng = np.random.default_rng(seed)
    num_categories = max(1, round(items**0.5))
    category = np.sort(np.arange(items) % num_categories)
    cumulative_popularity = np.cumsum(rng.permutation(np.arange(5, items + 5) ** -0.8))
    category_bounds = np.concatenate([[0], cumulative_popularity])[
        np.searchsorted(category, np.arange(num_categories + 1))
    ]
    preferred_categories = rng.choice(
        num_categories, (users, 3), p=np.diff(category_bounds) / category_bounds[-1]
    )
    activity, conversion_factor = rng.lognormal(0, 0.8, users), rng.lognormal(-0.1, 0.5, items)

    user = np.repeat(
        np.arange(users, dtype=np.int32), rng.multinomial(views, activity / activity.sum())
    )
    is_preferred = rng.random(views) < 0.75
    view_category = preferred_categories[user, rng.choice(3, views, p=[0.5, 0.3, 0.2])]
    low, high = (
        np.where(is_preferred, category_bounds[view_category], 0),
        np.where(is_preferred, category_bounds[view_category + 1], category_bounds[-1]),
    )
    item = np.searchsorted(cumulative_popularity, rng.uniform(low, high)).clip(max=items - 1)
    time = START_TIME_MS + rng.integers(days * DAY_MS, size=views)

    is_carted = rng.random(views) < np.where(is_preferred, 0.25, 0.05) * conversion_factor[item]
    is_purchased = (
        rng.random(views) < np.where(is_carted, 0.4, 0.03 * is_preferred) * conversion_factor[item]
    )
    cart_time = time + rng.exponential(10 * MINUTE_MS, views).astype(np.int64)
    buy_time = cart_time + rng.exponential(3 * DAY_MS, views).astype(np.int64)
    stages = [(rng.random(views) < 0.85, time), (is_carted, cart_time), (is_purchased, buy_time)]
    recorded_mask = np.stack(
        [
            stage_mask & (stage_time < START_TIME_MS + days * DAY_MS)
            for stage_mask, stage_time in stages
        ]
    )
    behavior, view_indices = recorded_mask.nonzero()
    times = np.stack([stage_time for _, stage_time in stages])[recorded_mask] // 1000 * 1000
    # Permuted so that item ids are independent of categories.
    item_permutation = rng.permutation(items).astype(np.int32)
    events = Events(
        user[view_indices], item_permutation[item[view_indices]], behavior.astype(np.uint8), times
    )
    return Interactions.from_events(BEHAVIORS, np.arange(users), np.arange(items), events)


def to_event_frame(data: Interactions) -> pd.DataFrame:
    """Return the events of `data` as a log with string ids, one row per event, sorted by time."""
    events = data.get_events()
    frame = pd.DataFrame(
        {
            "event_time": pd.to_datetime(events.time, unit="ms"),
            "user_id": np.array([f"u{n}" for n in data.user_ids], object)[events.user],
            "item_id": np.array([f"sku-{n}" for n in data.item_ids], object)[events.item],
            "event_type": np.array(data.behaviors, object)[events.behavior],
        }
    )
    return frame.sort_values("event_time", kind="stable", ignore_index=True)
