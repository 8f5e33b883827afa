"""The features of the second stage. Each depends on its own user and item only, never on the
other candidates, so a pair has the same score in every list. None depends on the order of ids."""

from functools import cached_property

import numpy as np

from fastmb.inference.candidates import Candidates
from fastmb.inference.catalog import Catalog
from fastmb.inference.history import MIN_TIME, History
from fastmb.ops.csr import Csr

# Each walk's starting behaviour (None for any) and its table in `NEIGHBOR_TABLES`.
WALKS = {
    "walk": (None, "all"),
    "walk_from_buys": (-1, "all"),
    "walk_from_carts": (-2, "all"),
    "walk_buy_to_buy": (-1, "buy"),
    "walk_cart_to_buy": (-2, "cart"),
}
COUNT_PRIOR = 10  # added to the denominator of a ratio of counts
MIN_REMOVED_PAIRS = 1000  # with fewer, the trees cannot learn from removals
UNTOUCHED_AGE = 1e30


class Features:
    """The features of `candidates`."""

    def __init__(self, catalog: Catalog, candidates: Candidates) -> None:
        self.catalog, self.candidates = catalog, candidates
        self.history = candidates.batch.history
        self._walk_starts: dict[int | None, Csr] = {}

    def compute(self, name: str) -> np.ndarray:
        """Return the (num_candidates,) feature `name`. Model files refer to these names."""
        candidates, history, catalog = self.candidates, self.history, self.catalog
        if name in WALKS:
            behavior, table = WALKS[name]
            if behavior not in self._walk_starts:
                self._walk_starts[behavior] = candidates.batch.get_walk_starts(behavior)
            return candidates.compute_walk(
                self._walk_starts[behavior], catalog.get_neighbors(table)
            )
        rows, items = candidates.rows, candidates.items
        match name.split("/"):
            case ["model_score"]:
                return self.model_scores
            case ["has", behavior_index]:
                return candidates.gather_entries(history.has_behavior(int(behavior_index)), 0)
            case ["is_touched"]:
                return candidates.entries >= 0
            case ["is_bought"]:
                return candidates.gather_entries(history.has_behavior(-1), 0)
            case ["rule", rule]:
                return candidates.gather_entries(rank_by_rule(rule, history, catalog), 0)
            case ["is_removed"]:
                return candidates.gather_entries(history.is_removed, 0)
            case ["user_count", behavior_index]:
                has_behavior = history.has_behavior(int(behavior_index))
                return history.reduce_by_user(np.add, has_behavior, 0)[rows]
            case ["item_count", behavior_index]:
                return catalog.behavior_counts[int(behavior_index)][items]
            case ["item_recent_share"]:
                return catalog.recent_degrees[items] / (catalog.degrees[items] + COUNT_PRIOR)
            case ["event_count"]:
                return candidates.gather_entries(np.diff(history.event_indptr), 0)
            case ["age"]:
                # A user's events since training move the present forward, for that user only.
                now = self._user_last_times.clip(min=catalog.history.end_time)
                return self._compute_ages(now)
            case ["age_at_last_visit"]:
                return self._compute_ages(self._user_last_times)
            case ["recency_rank"]:
                ranks = _rank_within_users(history, -history.last_times)
                return candidates.gather_entries(ranks, UNTOUCHED_AGE)
        raise ValueError(f"unknown feature {name!r}")

    @cached_property
    def model_scores(self) -> np.ndarray:
        """The dot product, standardized over all items for each user. The trees therefore apply
        to any model of the same data, whatever the scale of its vectors."""
        candidates, (mean, covariance) = self.candidates, self.catalog.vector_moments
        vectors = candidates.batch.vectors.cpu().double()
        # Rounded to float32, since the float64 products' last bits depend on the batch size.
        means = (vectors @ mean).float().numpy()
        deviations = (vectors @ covariance * vectors).sum(1).clamp_min(1e-60).sqrt().float().numpy()
        dot_products = candidates.compute_dot_products(self.catalog.item_vectors)
        return (dot_products - means[candidates.rows]) / deviations[candidates.rows]

    @cached_property
    def _user_last_times(self) -> np.ndarray:
        return self.history.reduce_by_user(np.maximum, self.history.last_times, MIN_TIME)

    def _compute_ages(self, user_times: np.ndarray) -> np.ndarray:
        ages = user_times[self.history.users] - self.history.last_times
        return self.candidates.gather_entries(ages, UNTOUCHED_AGE)


def list_features(history: History) -> tuple[str, ...]:
    """Return the names of the features that apply to training data like `history`."""
    behaviors = range(len(history.behaviors))
    names = ["model_score", *(WALKS if len(behaviors) > 1 else ["walk"])]
    names += [f"{n}/{k}" for n in ("has", "user_count", "item_count") for k in behaviors]
    if history.is_removed.sum() >= MIN_REMOVED_PAIRS:
        names += ["is_removed"]
    if history.event_times is not None:
        names += ["event_count", "age", "age_at_last_visit", "recency_rank", "item_recent_share"]
    return tuple(names)


def rank_by_rule(rule: str, history: History, catalog: Catalog) -> np.ndarray:
    """Return each entry's rank among its user's entries under `rule`; the best is the highest."""
    sort_keys: tuple[np.ndarray, np.ndarray]
    # As an unsigned integer, a mask orders pairs by deepest behaviour, then by the next deepest.
    match rule:
        case "cart rule":
            sort_keys = history.current_masks, catalog.behavior_counts[-1][history.items]
        case "recent carts":
            deepest_behaviors = np.frexp(history.current_masks)[1]
            sort_keys = deepest_behaviors, history.last_times
        case "most recent":
            sort_keys = history.last_times, history.current_masks
        case _:
            raise ValueError(f"unknown rule {rule!r}")
    return _rank_within_users(history, *sort_keys)


def _rank_within_users(history: History, *sort_keys: np.ndarray) -> np.ndarray:
    """Return each entry's 0-based dense rank among its user's entries, in ascending order of the
    (num_entries,) `sort_keys`, the first being the most significant."""
    order = np.lexsort([*sort_keys[::-1], history.users])
    is_new_rank = np.zeros(len(order), bool)
    for keys in sort_keys:
        is_new_rank[1:] |= keys[order[1:]] != keys[order[:-1]]
    sorted_ranks, ranks = is_new_rank.cumsum(), np.empty(len(order), np.int64)
    ranks[order] = sorted_ranks - sorted_ranks[history.indptr[history.users]]
    return ranks
