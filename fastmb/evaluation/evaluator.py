"""Scores a model and the baselines on held-out purchases."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastmb.data.interactions import Interactions
from fastmb.data.vocabulary import get_funnel_stage
from fastmb.distributed import SINGLE_PROCESS, Communicator
from fastmb.evaluation.metrics import (
    METRICS,
    HeldOutPairs,
    ListRanker,
    compute_ranker_ranks,
    estimate_metrics,
    index_held_out_pairs,
)
from fastmb.evaluation.report import Estimate, Report
from fastmb.inference import baselines
from fastmb.inference.fitted_model import FittedModel
from fastmb.ops import checks
from fastmb.settings import Exclude

CUTOFFS = (10, 20, 50)


def evaluate_after_training(
    fitted: FittedModel, data: Interactions, cutoffs: Sequence[int], communicator: Communicator
) -> Report:
    """Evaluate on the events of `data` that have the model's target behaviour.

    If `fitted` and `data` both have timestamps, events before the training data's end are excluded.
    """
    target, behaviors = fitted.behaviors[-1], data.behaviors
    target_indices = [
        index
        for index, name in enumerate(behaviors)
        if (get_funnel_stage(name) or name) == (get_funnel_stage(target) or target)
    ]
    if not target_indices and (len(behaviors) > 1 or behaviors[0] in fitted.behaviors):
        raise ValueError(
            f"the model predicts {target!r}, but the test data has only the behaviours "
            f"{', '.join(behaviors)}"
        )
    events, notes = data.get_events(), []
    events = events.select_rows(events.behavior == (target_indices or [0])[-1])
    if events.time is not None and fitted.history.event_times is not None:
        is_earlier = events.time < fitted.history.end_time
        events = events.select_rows(~is_earlier)
        if is_earlier.any():
            notes.append(
                f"{is_earlier.sum():,} purchases from before the end of training are excluded."
            )
    events = events._replace(behavior=np.zeros_like(events.behavior))
    test = Interactions.from_events([target], data.user_ids, data.item_ids, events)
    report = evaluate_model(fitted, test, cutoffs, communicator)
    return replace(report, notes=notes + report.notes)


def evaluate_model(
    fitted: FittedModel,
    test: Interactions,
    cutoffs: Sequence[int] = CUTOFFS,
    communicator: Communicator = SINGLE_PROCESS,
) -> Report:
    """Evaluate on the last behaviour of `test`, whose users and items are matched by id."""
    if not (cutoffs := [checks.check_integer("cutoffs", k, minimum=1) for k in cutoffs]):
        raise ValueError("cutoffs must contain at least one integer; got an empty sequence")
    pairs, purchases = fitted.ranker.pairs, test.pairs.only(-1)
    held_out = index_held_out_pairs(test, fitted.users, fitted.items, pairs)
    queries = held_out.select_rows(~held_out.is_repeat_purchase(pairs))
    discovery_queries = queries.select_rows(queries.entry < 0)
    num_users = len(queries.user.unique())
    counts = {
        "users": num_users,
        "skipped_users": int(purchases.indptr.diff().count_nonzero()) - num_users,
        "discovery_users": len(discovery_queries.user.unique()),
        "held_out_purchases": len(purchases.indices),
        "by_unknown_users": len(purchases.indices) - len(held_out.user),
        "already_bought": len(held_out.user) - len(queries.user),
        "of_unseen_items": int((queries.item < 0).sum()),
    }
    notes = [
        f"{counts[name]:,} of {counts['held_out_purchases']:,} held-out purchases {description}."
        for name, description in (
            ("of_unseen_items", "are of items unseen in training, and count as misses"),
            ("by_unknown_users", "are by users unseen in training, and are skipped"),
            ("already_bought", "overlap the training purchases, and are skipped"),
        )
        if counts[name]
    ]
    if not num_users:
        notes.append(
            "No metrics: no held-out purchase is a new one by a user seen in training."
            if counts["held_out_purchases"]
            else "No metrics: there are no purchases to evaluate on."
        )
        return Report(counts=counts, notes=notes)

    def estimate(
        ranker: ListRanker, targets: HeldOutPairs, exclude: Exclude
    ) -> dict[str, Estimate]:
        estimates: dict[str, Estimate] = {}
        for length, length_cutoffs in _group_cutoffs(fitted, ranker, cutoffs).items():
            ranks = compute_ranker_ranks(ranker, targets, exclude, length, communicator)
            estimates |= estimate_metrics(ranks, targets.user, length_cutoffs)
        return {f"{name}@{k}": estimates[f"{name}@{k}"] for k in cutoffs for name in METRICS}

    rankers = _build_rankers(fitted)
    overall = {name: estimate(ranker, queries, "bought") for name, ranker in rankers.items()}
    # The rules rank untouched items by popularity, so their rows would be duplicates.
    discovery = {
        name: estimate(rankers[name], discovery_queries, "touched")
        for name in ("model", "popularity", "item neighbors")
        if len(discovery_queries.user)
    }
    return Report(overall, discovery, counts, [*notes, *fitted.describe_second_stage()])


def _group_cutoffs(
    fitted: FittedModel, ranker: ListRanker, cutoffs: list[int]
) -> dict[int, list[int]]:
    """Group `cutoffs` by the length of the lists that measure them."""
    num_items = len(fitted.items.ids)
    if ranker is not fitted or (stored_lists := fitted.ranker.untouched_lists) is None:
        # One extra column detects a tie that extends beyond the last cutoff.
        return {min(max(cutoffs), num_items) + 1: cutoffs}
    # A longer list has more candidates, so a shorter one need not be its prefix.
    groups: dict[int, list[int]] = {}
    for k in cutoffs:
        groups.setdefault(max(min(k, num_items), stored_lists[0].shape[1]), []).append(k)
    return groups


def _build_rankers(fitted: FittedModel) -> dict[str, ListRanker]:
    """Return the model and the baselines, keyed by their method names in `Report`."""
    catalog = fitted.catalog
    popularity = baselines.build_popularity_ranker(catalog, fitted.ranker.pairs)
    rules = ["cart rule"] + ["most recent"] * (fitted.history.event_times is not None)
    return {
        "model": fitted,
        "popularity": popularity,
        **{rule: baselines.build_rule_ranker(rule, catalog, popularity) for rule in rules},
        "item neighbors": baselines.NeighborRanker(catalog),
    }
