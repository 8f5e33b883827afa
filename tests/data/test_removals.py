import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastmb import read_events
from fastmb.data.holdout import split_holdout
from fastmb.inference.history import History
from tests.factories import make_dense_interactions, to_event_tuples

pytest.importorskip("duckdb")

START_SECONDS = 1_700_000_000
ROWS = st.lists(
    st.tuples(
        st.integers(0, 2),
        st.integers(0, 2),
        st.sampled_from(["view", "cart", "remove_from_cart", "buy"]),
        st.integers(START_SECONDS, START_SECONDS + 8),
    ),
    max_size=40,
).map(lambda rows: [(0, 0, "cart", START_SECONDS), (0, 1, "buy", START_SECONDS), *rows])


def read_rows(rows, **options):
    return read_events(pd.DataFrame(rows, columns=["user", "item", "event", "time"]), **options)


def get_removed_pairs(data):
    mask = History.from_interactions(data).is_removed
    users, items = data.pairs.get_row_indices().numpy()[mask], data.pairs.indices.numpy()[mask]
    return set(zip(data.user_ids[users].tolist(), data.item_ids[items].tolist(), strict=True))


def compute_removed_pairs(rows, data):
    latest = {row[:2]: row[2] for row in rows if "cart" in row[2]}
    return {row[:2] for row in to_event_tuples(data) if latest.get(row[:2]) == "remove_from_cart"}


@settings(max_examples=15)
@given(ROWS)
def test_property_removed_mask_follows_time_then_row_order(rows):
    data, sorted_rows = read_rows(rows), sorted(rows, key=lambda row: row[3])
    assert get_removed_pairs(data) == compute_removed_pairs(sorted_rows, data)
    assert set(data.user_ids) == {row[0] for row in rows if row[2] != "remove_from_cart"}
    untimed = read_rows(rows, time=False)
    for part in (untimed, split_holdout(untimed, "leave-one-out", seed=0)[0]):
        assert get_removed_pairs(part) == compute_removed_pairs(rows, part)

    train, _ = split_holdout(data, "time", seed=0)
    end_ms = max((row[3] for row in to_event_tuples(train)), default=0)
    cutoff_ms = min(row[3] for row in to_event_tuples(data) if row[3] > end_ms)
    earlier_rows = [row for row in sorted_rows if row[3] * 1000 < cutoff_ms]
    assert get_removed_pairs(train) == compute_removed_pairs(earlier_rows, train)


def test_leave_one_out_excludes_removals_from_held_out_purchase_on():
    events = [(1, "buy"), (2, "cart"), (3, "cart"), (2, "Remove From Cart"), (3, "buy")]
    rows = [(7, *event, START_SECONDS + n) for n, event in enumerate(events)]
    data = read_rows([*rows, (7, 3, "cart_remove", START_SECONDS + 4)])
    assert get_removed_pairs(data) == {(7, 2), (7, 3)}
    assert get_removed_pairs(split_holdout(data, "leave-one-out", seed=0)[0]) == {(7, 2)}


def test_removed_mask_without_log_is_false():
    data = make_dense_interactions(cart=[[1, 1]], buy=[[0, 1]])
    assert History.from_interactions(data).is_removed.tolist() == [False, False]
