import functools
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from fastmb import Recommender
from fastmb.data import synthetic
from fastmb.inference import filters
from fastmb.inference.live_ranker import LiveRanker
from tests.factories import (
    fit_small_recommender,
    make_dense_interactions,
    make_recommender,
    recommend_live,
)

assert_frames_equal = functools.partial(pd.testing.assert_frame_equal, check_exact=True)


@pytest.fixture(scope="module")
def sparse_recommender():
    """Most items have one user, so many walk scores tie."""
    data = synthetic.shop(users=400, items=3000, views=6000)
    return Recommender(dim=8, epochs=1, device="cpu").fit(data, progress=False)


@pytest.mark.parametrize("exclude", ["bought", "touched", "nothing"])
def test_recommend_stored_lists_equal_live_lists(exclude):
    recommender, options = fit_small_recommender(), {"exclude": exclude, "explain": True}
    live = recommend_live(recommender, k=50, **options)
    assert_frames_equal(recommender.recommend(k=50, **options), live)
    short_lists = recommender.recommend(k=3, exclude=exclude)
    assert short_lists.item.tolist() == live.query("rank <= 3").item.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_recommend_random_block_equals_live_lists_of_item_subset(sparse_recommender, seed):
    rng = np.random.default_rng(seed)
    options = {
        "k": (5, 50)[seed % 2],
        "exclude": ("bought", "touched", "nothing")[seed % 3],
        "block": rng.integers(3000, size=rng.integers(1, 60)),
    }
    if seed >= 6:
        options["allow"] = {user: rng.integers(3000, size=80) for user in range(0, 400, 7)}
    if seed % 4 == 3:
        options["block"] = {user: rng.integers(3000, size=40) for user in range(0, 400, 2)}
    actual = sparse_recommender.recommend(**options)
    with mock.patch.object(filters, "MAX_SPARSE_BLOCK_ITEMS", -1):
        assert_frames_equal(actual, recommend_live(sparse_recommender, **options))


@pytest.mark.parametrize("options", [{"block": [7]}, {"allow": {0: [7]}}, {"explain": True}])
def test_recommend_few_affected_users_ranks_only_those_again(options):
    recommender = fit_small_recommender()
    with mock.patch.object(LiveRanker, "top_k", autospec=True, wraps=LiveRanker.top_k) as top_k:
        recommender.recommend(**options)
    assert sum(len(call.args[1].vectors) for call in top_k.call_args_list) < 500


def test_recommend_touched_item_wins_tie_with_and_without_filter():
    data = make_dense_interactions(view=[[0, 1, 0]], buy=[[0, 0, 0]])
    touched_scores = data.pairs.masks.float()
    recommender = make_recommender(data, [[1]], [[1], [0], [0]], touched_scores)
    assert recommender.recommend(0, k=2).item.tolist() == [1, 0]
    assert recommender.recommend(0, block=[2]).item.tolist() == [1, 0]
