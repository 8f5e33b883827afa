import pandas as pd
import pytest

from fastmb import Recommender, read_events

pytest.importorskip("duckdb")

OLD_ROWS = [(1, "a", "cart"), (2, "b", "cart"), (2, "c", "buy"), (3, "a", "view"), (3, "c", "cart")]
REMOVAL_ROWS = [(*pair, "remove_from_cart") for pair in [(1, "a"), (2, "b"), (9, "a"), (3, "z")]]


def read_day(rows, day, **options):
    frame = pd.DataFrame(rows, columns=["user", "item", "event"])
    return read_events(frame.assign(time=1_700_000_000 + day * 86_400 + frame.index), **options)


def fit_next_day(rows, **old_options):
    old = Recommender(dim=4, epochs=1).fit(read_day(OLD_ROWS, 0, **old_options))
    return Recommender(dim=4, epochs=1).fit(read_day(rows, 1), from_model=old).fitted


def list_removed_pairs(fitted):
    history = fitted.history
    users, items = history.users[history.is_removed], history.items[history.is_removed]
    return list(zip(fitted.users.ids[users], fitted.items.ids[items], strict=True))


@pytest.mark.parametrize("behavior", ["cart", "view"])
def test_warm_start_removal_without_other_events_updates_old_cart(behavior):
    fitted = fit_next_day([*REMOVAL_ROWS, (2, "d", "buy"), (3, "a", behavior)])
    assert list_removed_pairs(fitted) == [(1, "a"), (2, "b")]
    assert (fitted.users.ids.tolist(), fitted.items.ids.tolist()) == ([1, 2, 3], list("abcd"))


def test_warm_start_untimed_model_keeps_addition_after_removal():
    fitted = fit_next_day([*REMOVAL_ROWS, (1, "a", "cart"), (2, "d", "buy")], time=False)
    assert list_removed_pairs(fitted) == [(2, "b")]
