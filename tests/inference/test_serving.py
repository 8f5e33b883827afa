import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Recommender
from fastmb.inference import serving
from tests.factories import (
    make_dense_interactions,
    make_interactions,
    make_recommender,
    make_small_dataset,
)

duckdb = pytest.importorskip("duckdb")

IDS = ["007", "7", "NA", "9007199254740993", "größe-9"]


@pytest.fixture(scope="module")
def fitted_recommender():
    return Recommender(dim=16, epochs=5).fit(make_small_dataset())


@given(
    k=st.integers(1, 14),
    exclude=st.sampled_from(["bought", "touched", "nothing"]),
    has_history=st.booleans(),
    allow=st.none() | st.lists(st.integers(0, 13)),
    block=st.none() | st.lists(st.integers(0, 13)),
)
def test_recommend_random_inputs_match_brute_force(k, exclude, has_history, allow, block):
    view, buy = torch.rand(2, 7, 12) < 0.3
    view[:, 0] = True
    user_vectors, item_vectors, touched_scores = (
        torch.randn(7, 3),
        torch.randn(12, 3),
        torch.randn(7, 12),
    )
    touched, scores = view | buy, user_vectors @ item_vectors.T
    recommender = make_recommender(
        make_dense_interactions(view=view, buy=buy),
        user_vectors,
        item_vectors,
        touched_scores[touched] if has_history else None,
    )
    scores = touched_scores.where(touched, scores) if has_history else scores
    excluded_mask = {"bought": buy, "touched": touched, "nothing": buy & False}[exclude]
    expected = [
        (user, item)
        for user in (5, 0, 5)
        for item in [
            item
            for item in scores[user].argsort(descending=True).tolist()
            if not excluded_mask[user, item]
            and (allow is None or item in allow)
            and item not in (block or [])
        ][:k]
    ]
    recommendations = recommender.recommend([5, 0, 5], k, exclude=exclude, allow=allow, block=block)
    assert list(zip(recommendations.user, recommendations.item, strict=True)) == expected
    np.testing.assert_allclose(
        recommendations.score, [scores[pair] for pair in expected], atol=1e-5
    )


def test_recommend_k_above_candidate_count_returns_fewer_rows():
    recommendations = (
        Recommender(epochs=1)
        .fit(make_dense_interactions(buy=[[1, 0, 1, 0, 1]]))
        .recommend([0], k=10)
    )
    assert list(recommendations.columns) == ["user", "item", "rank", "score", "fallback"]
    assert (set(recommendations.item), recommendations["rank"].tolist()) == ({1, 3}, [1, 2])


def test_recommend_after_load_preserves_string_ids(tmp_path):
    Recommender(epochs=1).fit(
        make_interactions([(external_id, external_id, "buy") for external_id in IDS])
    ).save(tmp_path / "m")
    recommender = Recommender.load(tmp_path / "m")
    for external_id in IDS:
        assert set(recommender.recommend(external_id).item) == set(IDS) - {external_id}
    assert set(recommender.recommend(7).item) == set(IDS) - {"7"}
    assert not recommender.recommend([7.0, 9007199254740993]).fallback.any()


def test_recommend_decimal_string_matches_integer_id(fitted_recommender):
    assert fitted_recommender.recommend(["7", "007", "x", 2**70], k=1).fallback.tolist() == [
        False,
        True,
        True,
        True,
    ]
    pd.testing.assert_frame_equal(
        fitted_recommender.recommend("7"), fitted_recommender.recommend(torch.tensor([7]))
    )


def test_recommend_unknown_user_falls_back_to_popularity_with_tie_breaking():
    rows = [("a", "x", "buy"), ("a", "y", "view"), ("b", "y", "view"), ("b", "z", "cart")]
    recommendations = Recommender(epochs=1).fit(make_interactions(rows)).recommend(["a", "new"])
    assert recommendations.user.tolist() == ["a", "a", "new", "new", "new"]
    assert recommendations[recommendations.fallback].item.tolist() == ["x", "z", "y"]


def test_recommend_small_batches_match_single_batch(fitted_recommender, monkeypatch):
    users = [*range(40), "new"]
    expected = fitted_recommender.recommend(users)
    monkeypatch.setattr(serving, "MAX_BATCH_ENTRIES", 70)
    pd.testing.assert_frame_equal(fitted_recommender.recommend(users), expected)
    assert fitted_recommender.recommend([]).empty


def test_exported_vectors_without_history_match_recommend():
    fitted_recommender = Recommender(dim=16, epochs=2, history=False).fit(make_small_dataset())
    _, user_vectors = fitted_recommender.user_vectors()
    item_ids, item_vectors = fitted_recommender.item_vectors()
    touched = (
        sum(make_small_dataset()[name][3].toarray()[0] for name in make_small_dataset().behaviors)
        > 0
    )
    expected = item_ids[np.argsort(np.where(touched, np.inf, -item_vectors @ user_vectors[3]))[:10]]
    assert fitted_recommender.recommend(3, exclude="touched").item.tolist() == expected.tolist()


def test_similar_items_ranks_by_cosine_and_rejects_unknown_id():
    data = make_interactions([("u", item, "buy") for item in "abc"])
    recommender = make_recommender(data, [[1, 0]], [[1, 0], [0, 9], [2, 1]])
    assert recommender.similar_items("a").similar_item.tolist() == ["c", "b"]
    with pytest.raises(ValueError, match="items contains the id 'd'"):
        recommender.similar_items("d")


def test_recommend_to_file_preserves_ids_and_escapes_csv_formulas(tmp_path):
    items = ["=1+1", "@SUM(A1)", "-2+3", "-5", "007", 'a,"b"']
    data = make_interactions([("+u", item, "view") for item in items])
    recommender = Recommender(epochs=1).fit(data)
    for suffix in ("csv", "jsonl", "parquet"):
        assert recommender.recommend_to_file(tmp_path / f"it's.{suffix}") == len(items)
    frame = pd.read_csv(tmp_path / "it's.csv", dtype=str)
    assert set(frame.item) == {"'=1+1", "'@SUM(A1)", "'-2+3", "-5", "007", 'a,"b"'}
    assert set(frame.user) == {"'+u"}
    expected = recommender.recommend().item.tolist()
    assert [
        json.loads(line)["item"] for line in (tmp_path / "it's.jsonl").read_text().splitlines()
    ] == expected
    assert duckdb.read_parquet(str(tmp_path / "it's.parquet")).df().item.tolist() == expected


def test_recommend_to_file_large_output_has_bounded_memory(
    fitted_recommender, tmp_path, monkeypatch
):
    monkeypatch.setattr(serving, "MAX_BATCH_ENTRIES", 2**14)
    fitted_recommender.recommend_to_file(tmp_path / "warmup.csv", [0])
    tracemalloc.start()
    row_count = fitted_recommender.recommend_to_file(
        tmp_path / "output.csv", np.arange(6000) % 600, k=200
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 1_200_000
    assert peak_bytes < row_count * 8


@pytest.mark.parametrize("options", [{"k": 0}, {"k": 1.5}, {"exclude": "seen"}])
def test_recommend_invalid_option_raises_with_parameter_name(fitted_recommender, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fitted_recommender.recommend(**options)
