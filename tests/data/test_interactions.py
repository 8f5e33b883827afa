import pytest

from fastmb import Interactions
from tests.factories import make_dense_interactions, to_event_tuples


def test_from_matrices_binarizes_values():
    data = make_dense_interactions(view=[[5, 0], [0, 1]], buy=[[0, 0], [0, 2]])
    assert data["view"].toarray().tolist() == [[1, 0], [0, 1]]
    assert data.count_pairs() == {"view": 2, "buy": 1}
    with pytest.raises(KeyError, match="view, buy"):
        data["cart"]


@pytest.mark.parametrize(
    ("key", "expected"), [("view", True), ("buy", True), ("cart", False), (0, False), ([], False)]
)
def test_contains_matches_only_behavior_names(key, expected):
    data = make_dense_interactions(view=[[1]], buy=[[0]])
    assert (key in data) is expected


def test_iter_yields_behavior_names_in_funnel_order():
    data = make_dense_interactions(view=[[1, 1]], cart=[[0, 1]], buy=[[1, 0]])
    assert list(data) == ["view", "cart", "buy"]
    rebuilt = Interactions.from_matrices({name: data[name] for name in data})
    assert to_event_tuples(rebuilt) == to_event_tuples(data)
