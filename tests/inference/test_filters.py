import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.factories import fit_small_recommender

USERS = [0, 1, 2, "new", "other"]
ITEM_LISTS = st.lists(st.integers(0, 501), max_size=8) | st.builds(
    range, st.integers(0, 9), st.just(500), st.integers(1, 4)
)
FILTERS = st.none() | ITEM_LISTS | st.dictionaries(st.sampled_from(USERS), ITEM_LISTS, min_size=1)


@given(
    allow=FILTERS,
    block=FILTERS,
    history=st.booleans(),
    exclude=st.sampled_from(["bought", "touched", "nothing"]),
)
def test_property_per_user_filters_equal_separate_calls_and_fill_lists(
    allow, block, history, exclude
):
    recommender = fit_small_recommender(**{} if history else {"history": False})
    lists = recommender.recommend(USERS, exclude=exclude, allow=allow, block=block)
    for user in USERS:
        allowed, blocked = (f.get(user) if isinstance(f, dict) else f for f in (allow, block))
        expected = recommender.recommend(user, exclude=exclude, allow=allowed, block=blocked)
        actual = lists[lists.user == user]
        assert actual.item.tolist() == expected.item.tolist()
        assert actual.score.tolist() == expected.score.tolist()
        eligible = set(recommender.recommend(user, 500, exclude=exclude).item) - set(blocked or [])
        eligible &= eligible if allowed is None else set(allowed)
        assert set(actual.item) <= eligible
        assert len(actual) == min(10, len(eligible))


def test_recommend_filter_as_table_or_file_equals_mapping(tmp_path):
    recommender, table = (
        fit_small_recommender(),
        pd.DataFrame({"user_id": ["1", 1, 2], "item": [4, "5", 6]}),
    )
    table.to_csv(tmp_path / "allow.csv", index=False)
    forms = (
        table,
        table.to_dict("list"),
        tmp_path / "allow.csv",
        pytest.importorskip("pyarrow").table(table.astype(str)),
    )
    expected = recommender.recommend([1, 2, 3], allow={1: {4, 5}, "2": [6]}, exclude="nothing")
    assert expected.groupby("user").size().tolist() == [2, 1, 10]
    for allow in forms:
        actual = recommender.recommend([1, 2, 3], allow=allow, exclude="nothing")
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    "block",
    [
        "sold_out.csv",
        "lists/sold_out",
        {1: None},
        pd.Series({1: [4, 5], 2: [6]}),
        pd.DataFrame({"a": [1], "b": [2]}),
        pd.DataFrame({"who": [1], "item": [2]}),
    ],
)
def test_recommend_filter_that_would_block_nothing_raises(block):
    with pytest.raises((TypeError, ValueError), match="block"):
        fit_small_recommender().recommend(1, block=block)


def test_similar_items_filters_keep_order_and_exclude_query():
    recommender = fit_small_recommender()
    ranking = recommender.similar_items(3, k=500).similar_item.tolist()
    actual = recommender.similar_items(3, k=5, allow=range(9), block=[0]).similar_item.tolist()
    assert actual == [item for item in ranking if 0 < item < 9][:5]
    assert recommender.similar_items(3, allow=[]).empty
    with pytest.raises(ValueError, match="user column"):
        recommender.similar_items(3, block={1: [2]})


@pytest.mark.parametrize("name", ["allow", "block"])
def test_recommend_filter_mapping_of_items_to_stock_raises(name):
    recommender = fit_small_recommender()
    stock = dict.fromkeys(recommender.fitted.items.ids[:3].tolist(), 5)
    with pytest.raises(ValueError, match=rf"pass list\({name}\)"):
        recommender.recommend(**{name: stock})
