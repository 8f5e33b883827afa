import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Recommender
from fastmb.data.holdout import split_holdout
from tests.factories import (
    make_dense_interactions,
    make_interactions,
    make_small_dataset,
    to_event_tuples,
)

LOGS = st.lists(
    st.tuples(
        st.integers(0, 5), st.integers(0, 6), st.sampled_from(["view", "buy"]), st.integers(0, 40)
    ),
    min_size=1,
    max_size=80,
)


@given(LOGS)
def test_property_time_split_uses_one_cutoff_for_all_behaviors(rows):
    train, held_out = map(to_event_tuples, split_holdout(make_interactions(rows), "time", seed=0))
    cutoff = max((row[3] for row in train), default=-1)
    assert train == sorted(row for row in rows if row[3] <= cutoff)
    assert held_out == sorted(row for row in rows if row[3] > cutoff and row[2] == "buy")


@pytest.mark.parametrize("split", ["random", "leave-one-out"])
@given(LOGS)
def test_property_holdout_excludes_later_events_from_training(split, rows):
    train, held_out = map(to_event_tuples, split_holdout(make_interactions(rows), split, seed=0))
    assert len({row[:2] for row in held_out}) == len({row[0] for row in held_out})
    for user, item, _, time in held_out:
        assert not [r for r in train if r[0] == user and (r[3] > time or r[1:3] == (item, "buy"))]


def test_leave_one_out_selects_last_purchase_of_repeat_buyers():
    rows = [("a", 1, "buy", 1), ("a", 3, "buy", 5), ("a", 2, "buy", 2), ("b", 1, "buy", 9)]
    assert to_event_tuples(split_holdout(make_interactions(rows), "leave-one-out", seed=0)[1]) == [
        ("a", 3, "buy", 5)
    ]


def test_time_split_cutoff_ignores_outlier_timestamps():
    rows = [("a", n, "buy", n) for n in range(99)] + [("a", 99, "buy", 10**12)]
    assert len(to_event_tuples(split_holdout(make_interactions(rows), "auto", seed=0)[1])) == 10


def test_fit_with_evaluation_trains_final_model_on_all_events():
    data = make_small_dataset()
    fitted = Recommender(dim=4, epochs=1).fit(data, evaluate=True).fitted
    assert fitted.history.last_times.max() == data.log.time.max()
    assert fitted.ranker.pairs.masks.equal(data.pairs.masks)


def test_time_split_without_times_raises():
    with pytest.raises(ValueError, match="times"):
        Recommender(split="time").fit(make_dense_interactions(buy=[[1]]))
