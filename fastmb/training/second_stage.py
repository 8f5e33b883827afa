"""Selects the second stage on held-out purchases, against a model trained without them.

A query is a user with at least one held-out purchase among the candidates. Other users score 0
under every order, so they are left out.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fastmb.evaluation.metrics import UNRANKED, HeldOutPairs, compute_ranker_ranks
from fastmb.inference.baselines import NeighborRanker
from fastmb.inference.candidates import (
    UNTOUCHED_CANDIDATE_COUNT,
    WALK_CANDIDATE_COUNT,
    Candidates,
    Eligibility,
    UserBatch,
    argsort_rows,
)
from fastmb.inference.catalog import NEIGHBOR_EXPONENTS, Catalog
from fastmb.inference.features import Features, list_features
from fastmb.inference.history import find_keys
from fastmb.inference.live_ranker import LiveRanker, split_by_size
from fastmb.inference.second_stage import TIMED_RULES, UNTOUCHED_RULES, SecondStage
from fastmb.training.trees import train_trees

MAX_CANDIDATES = 4_000_000  # summed over the users
MAX_QUERY_TOUCHED_ITEMS = 5000  # LightGBM refuses a query of over 10,000 rows
MIN_TREE_QUERIES = 200
MIN_UNTOUCHED_POSITIVES = 100  # with fewer, the trees cannot learn to order untouched items
MIN_REPEAT_PURCHASES = 10  # with fewer, bought items are not compared with the others
TRUSTED_QUERY_COUNT = 3000  # from this many queries, the trees are not cross-validated
CROSS_VALIDATION_FOLDS = 2


@dataclass(frozen=True)
class Queries:
    """(n,) arrays over the candidates, grouped by ascending `users`, and their features."""

    users: np.ndarray
    is_positive: np.ndarray
    features: dict[str, np.ndarray]

    def select_rows(self, mask: np.ndarray) -> "Queries":
        features = {name: values[mask] for name, values in self.features.items()}
        return Queries(self.users[mask], self.is_positive[mask], features)

    def compute_gains(self, stage: SecondStage) -> np.ndarray:
        """Return each positive's discounted gain, 1 / log2(rank + 1), under `stage`. As in the
        default lists, bought items are left out."""
        is_new = self.features["is_bought"] == 0
        scores = stage.score(self.features.__getitem__)[is_new]
        users, is_positive = self.users[is_new], self.is_positive[is_new]
        order = argsort_rows(users, scores, has_tie_priority=~is_positive)
        ranks = np.empty(len(order))
        ranks[order] = np.arange(len(order)) - np.searchsorted(users, users) + 1
        return 1 / np.log2(ranks[is_positive] + 1)


def select_second_stage(
    catalog: Catalog, user_vectors: Tensor, held_out: HeldOutPairs, seed: int
) -> SecondStage:
    """Return trees if they can be trained and beat every rule on `held_out`; else the best rule."""
    catalog = _select_neighbors(catalog, held_out)
    has_times = catalog.history.event_times is not None
    default = replace(
        SecondStage.get_default(has_times), exponents=catalog.exponents, is_validated=True
    )
    touched_rules = ("cart rule", *TIMED_RULES * has_times)
    feature_names = list_features(catalog.history)
    names = {*feature_names, *(f"rule/{rule}" for rule in touched_rules)}
    names |= {"is_touched", "is_bought", "is_removed"}
    ranker = LiveRanker(catalog.item_vectors, catalog, default)
    if (queries := _build_queries(ranker, user_vectors, held_out, names, seed)) is None:
        return default

    untouched = queries.select_rows(queries.features["is_touched"] == 0)
    options = [replace(default, untouched=rule) for rule in UNTOUCHED_RULES]
    best_rule = _select_option(options, untouched)
    tree_stage = replace(best_rule, touched="trees", feature_names=feature_names)
    if untouched.is_positive.sum() >= MIN_UNTOUCHED_POSITIVES:
        tree_stage = replace(tree_stage, untouched="trees")
    if (query_count := len(np.unique(queries.users))) < TRUSTED_QUERY_COUNT:
        options = [replace(best_rule, touched=rule) for rule in (*touched_rules, "none")]
        best_rule = _select_option([best_rule, *options], queries)
        if query_count < MIN_TREE_QUERIES:
            return best_rule
        if _cross_validate(tree_stage, queries, seed) <= queries.compute_gains(best_rule).sum():
            return best_rule
    return _train_stage(tree_stage, queries, seed)


def _select_neighbors(catalog: Catalog, held_out: HeldOutPairs) -> Catalog:
    """Return `catalog` with the exponents whose walk best finds the untouched purchases."""
    untouched = held_out.select_rows(held_out.entry < 0)
    if len(untouched.user) < MIN_UNTOUCHED_POSITIVES:
        return catalog
    best_catalog, best_gain = catalog, -1.0
    for exponents in NEIGHBOR_EXPONENTS:
        option = Catalog(catalog.item_vectors, catalog.history, exponents)
        ranks = compute_ranker_ranks(
            NeighborRanker(option), untouched, "touched", WALK_CANDIDATE_COUNT
        )
        gain = ((ranks != UNRANKED) / (ranks + 1).double().log2()).sum().item()
        if gain > best_gain:
            best_catalog, best_gain = option, gain
    return best_catalog


def _build_queries(
    ranker: LiveRanker, user_vectors: Tensor, held_out: HeldOutPairs, names: set[str], seed: int
) -> Queries | None:
    history, num_items = ranker.catalog.history, len(ranker.item_vectors)
    users, items, entries = (column.cpu().numpy() for column in held_out)
    positive_keys = np.sort((users * num_items + items)[items >= 0])
    has_repeats = history.has_behavior(-1)[entries[entries >= 0]].sum() >= MIN_REPEAT_PURCHASES
    eligibility = Eligibility("nothing" if has_repeats else "bought")

    users = np.random.default_rng(seed).permutation(np.unique(positive_keys // num_items))
    users = users[history.count_entries(users) <= MAX_QUERY_TOUCHED_ITEMS]
    sizes = history.count_entries(users) + UNTOUCHED_CANDIDATE_COUNT
    columns, candidate_count, user_count = defaultdict(list), 0, 0
    for chunk in split_by_size(users, sizes):
        batch = UserBatch(history.select_users(chunk), user_vectors[torch.from_numpy(chunk)])
        candidates = ranker.retrieve(batch, 1, eligibility)
        is_positive = (
            find_keys(positive_keys, chunk[candidates.rows] * num_items + candidates.items) >= 0
        )
        is_query = np.bincount(candidates.rows[is_positive], minlength=len(chunk)) > 0
        keep_mask = is_query[candidates.rows]
        features = Features(ranker.catalog, Candidates(batch, candidates.keys[keep_mask]))
        for name in names:
            columns[name].append(features.compute(name).astype(np.float32, copy=False))
        columns["users"].append(candidates.rows[keep_mask] + user_count)
        columns["is_positive"].append(is_positive[keep_mask])
        user_count += len(chunk)
        if (candidate_count := candidate_count + keep_mask.sum()) >= MAX_CANDIDATES:
            break
    arrays = {name: np.concatenate(columns.pop(name)) for name in list(columns)}
    return (
        Queries(arrays.pop("users"), arrays.pop("is_positive"), arrays) if candidate_count else None
    )


def _select_option(options: list[SecondStage], queries: Queries) -> SecondStage:
    """Return the best of `options`. Each one's gain over the first is reduced by its standard
    error, so that a few purchases do not overturn the first by chance."""
    gains = [queries.compute_gains(option) for option in options]
    differences = [option_gains - gains[0] for option_gains in gains]
    return options[np.argmax([d.sum() - np.sqrt(np.square(d).sum()) for d in differences])]


def _cross_validate(stage: SecondStage, queries: Queries, seed: int) -> float:
    """Return the sum of the gains of trees that were trained on the other folds' users."""
    folds, gain = queries.users % CROSS_VALIDATION_FOLDS, 0.0
    for fold in range(CROSS_VALIDATION_FOLDS):
        fold_stage = _train_stage(stage, queries.select_rows(folds != fold), seed)
        gain += queries.select_rows(folds == fold).compute_gains(fold_stage).sum()
    return gain


def _train_stage(stage: SecondStage, queries: Queries, seed: int) -> SecondStage:
    if not (scores_untouched := stage.untouched == "trees"):
        queries = queries.select_rows(queries.features["is_touched"] > 0)
    features = {name: queries.features[name] for name in stage.feature_names}
    trees = train_trees(
        features, queries.is_positive, queries.users, seed, is_monotone=scores_untouched
    )
    return replace(stage, trees=trees)
