import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Recommender
from fastmb.data.holdout import split_holdout
from fastmb.evaluation import metrics
from fastmb.inference import baselines
from tests.factories import (
    fit_small_recommender,
    make_dense_interactions,
    make_interactions,
    make_recommender,
    make_small_dataset,
)


def compute_reference(scores, excluded_mask, held_out, cutoff):
    """Return mean HR, recall and NDCG from dense (num_users, num_items) arrays."""
    rows = []
    for user in np.flatnonzero(held_out.any(1)):
        candidate_scores = scores[user][~excluded_mask[user]]
        ranks = [(candidate_scores >= score).sum() for score in scores[user][held_out[user]]]
        hit_ranks = [rank for rank in ranks if rank <= cutoff]
        ideal_dcg = sum(1 / math.log2(index + 2) for index in range(min(len(ranks), cutoff)))
        rows.append(
            [
                bool(hit_ranks),
                len(hit_ranks) / len(ranks),
                sum(1 / math.log2(rank + 1) for rank in hit_ranks) / ideal_dcg,
            ]
        )
    return np.mean(rows, 0)


@given(
    seed=st.integers(0, 10**6), cutoff=st.integers(1, 20), chunk_size=st.sampled_from([1, 7, 1000])
)
def test_metrics_random_inputs_match_reference(monkeypatch, seed, cutoff, chunk_size):
    monkeypatch.setattr(metrics, "_MAX_CHUNK_ENTRIES", chunk_size * cutoff)
    rng = np.random.default_rng(seed)
    view, buy, held_out = rng.random((3, 9, 15)) < 0.25
    view[0], view[:, 0] = True, True
    view[1, 1], buy[1, 1], view[2, 1], held_out[1, 1] = False, False, True, True
    user_vectors, item_vectors, touched_scores = (
        rng.integers(-2, 3, (9, 2)),
        rng.integers(-2, 3, (15, 2)),
        rng.integers(-4, 5, (9, 15)),
    )
    touched = view | buy
    recommender = make_recommender(
        make_dense_interactions(view=view, buy=buy),
        user_vectors,
        item_vectors,
        torch.tensor(touched_scores[touched]).float(),
    )
    report = recommender.evaluate(make_dense_interactions(buy=held_out), cutoffs=[cutoff])
    scores = np.where(touched, touched_scores, user_vectors @ item_vectors.T)
    for section, excluded_mask in ((report.overall, buy), (report.discovery, touched)):
        estimates = [section["model"][f"{name}@{cutoff}"] for name in metrics.METRICS]
        assert [estimate.value for estimate in estimates] == pytest.approx(
            compute_reference(scores, excluded_mask, held_out & ~excluded_mask, cutoff)
        )
        assert all(
            0 <= estimate.low <= estimate.value <= estimate.high <= 1 for estimate in estimates
        )
    assert report.counts["already_bought"] == (held_out & buy).sum()


def test_evaluate_zero_vectors_miss_and_nan_vectors_raise():
    data, test = (
        make_dense_interactions(view=np.ones((1, 30)), buy=np.zeros((1, 30))),
        make_dense_interactions(buy=np.eye(1, 30)),
    )
    report = make_recommender(data, np.zeros((1, 2)), np.zeros((30, 2))).evaluate(test)
    assert report.overall["model"]["hr@10"].value == 0
    with pytest.raises(ValueError, match="NaN"):
        make_recommender(data, np.full((1, 2), np.nan), np.zeros((30, 2))).evaluate(test)


def test_evaluate_unknown_ids_and_repeat_purchases_are_counted():
    train = make_interactions([("a", "x", "buy"), *[("a", "y", "view")] * 5, ("b", "x", "view")])
    test_pairs = [("a", "y"), ("a", "y"), ("a", "x"), ("b", "new"), ("unknown", "x")]
    report = (
        Recommender(epochs=1)
        .fit(train)
        .evaluate(make_interactions([(*pair, "buy") for pair in test_pairs]))
    )
    assert (
        report.overall["model"]["hr@10"].value == report.overall["model"]["recall@10"].value == 0.5
    )
    assert report.counts == {
        "users": 2,
        "skipped_users": 1,
        "discovery_users": 1,
        "held_out_purchases": 4,
        "by_unknown_users": 1,
        "already_bought": 1,
        "of_unseen_items": 1,
    }
    assert "1 of 4 held-out purchases overlap the training" in str(report)


def test_evaluate_without_test_users_returns_empty_report():
    rows = [(f"u{index}", "x", "view", index) for index in range(20)] + [("u0", "y", "buy", 3)]
    recommender = Recommender(epochs=1).fit(make_interactions(rows), evaluate=True)
    assert str(recommender.report).startswith("No metrics")
    json.dumps(recommender.report.to_dict(), allow_nan=False)
    assert recommender.recommend("u1").item.tolist() == ["x", "y"]


def test_evaluate_full_log_excludes_training_period():
    train, test = split_holdout(make_small_dataset(), "time", seed=0)
    recommender = Recommender(dim=8, epochs=2).fit(train)
    assert recommender.evaluate(make_small_dataset()).overall == recommender.evaluate(test).overall
    with pytest.raises(ValueError, match="predicts 'buy'"):
        recommender.evaluate(make_dense_interactions(view=[[1]], cart=[[1]]))


def test_baselines_small_log_return_expected_order():
    rows = [
        ("a", "viewed", "view", 9),
        ("a", "carted", "cart", 1),
        ("a", "viewed popular", "view", 5),
    ]
    rows += [
        ("b", "viewed popular", "buy", 1),
        ("b", "popular", "buy", 1),
        ("c", "popular", "buy", 1),
    ]
    fitted = Recommender(epochs=1, device="cpu").fit(make_interactions(rows)).fitted
    popularity = baselines.build_popularity_ranker(fitted.catalog, fitted.ranker.pairs)
    for ranker, expected in [
        (popularity, ["popular", "viewed popular", "carted", "viewed"]),
        (
            baselines.build_rule_ranker("cart rule", fitted.catalog, popularity),
            ["carted", "viewed popular", "viewed", "popular"],
        ),
        (
            baselines.build_rule_ranker("most recent", fitted.catalog, popularity),
            ["viewed", "viewed popular", "carted", "popular"],
        ),
        # With no held-out purchase, the second stage is the default rule.
        (fitted, ["viewed", "viewed popular", "carted", "popular"]),
    ]:
        items = ranker.top_k(torch.tensor([0]), 4, "bought")[1]
        assert fitted.items.ids[items[0]].tolist() == expected
    items = baselines.NeighborRanker(fitted.catalog).top_k(torch.tensor([0]), 2, "touched")[1]
    assert items.tolist() == [[fitted.items.ids.tolist().index("popular"), -1]]


def test_evaluate_second_stage_measures_served_lists():
    recommender, cutoffs = fit_small_recommender(), (3, 80)
    held_out = np.random.default_rng(0).permuted(np.eye(500, dtype=bool), axis=1)
    held_out &= held_out.cumsum(1) == 1
    report = recommender.evaluate(make_dense_interactions(buy=held_out), cutoffs=cutoffs)
    sections = (report.overall, "bought", "users"), (report.discovery, "touched", "discovery_users")
    for section, exclude, count_name in sections:
        for k in cutoffs:
            lists = recommender.recommend(range(500), k, exclude=exclude).query("~fallback")
            hit_rate = held_out[lists.user, lists.item].sum() / report.counts[count_name]
            assert section["model"][f"hr@{k}"].value == pytest.approx(hit_rate)
    assert hit_rate > 0
