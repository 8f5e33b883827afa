"""States a fact about each recommended pair: how the user has touched the item, or else which of
the user's items is most similar to it."""

import numpy as np

from fastmb.data.vocabulary import get_funnel_stage
from fastmb.inference.candidates import Candidates, UserBatch
from fastmb.inference.fitted_model import FittedModel
from fastmb.ops.sparse_product import find_largest_terms

STAGE_REASONS = {"view": "viewed", "fav": "in favorites", "cart": "in cart", "buy": "bought"}


def explain_lists(fitted: FittedModel, batch: UserBatch, items: np.ndarray) -> np.ndarray:
    """Return the reason for each of the (B, k) `items` of `batch`, as (B, k) objects."""
    history = batch.history
    keys = np.arange(len(items))[:, None] * history.pairs.num_items + items.clip(min=0)
    unique_keys, inverse = np.unique_inverse(keys)
    pairs = Candidates(batch, unique_keys)
    reasons = np.full(len(unique_keys), "predicted by the model", object)

    neighbors = fitted.catalog.get_neighbors("all")
    sources = find_largest_terms(batch.get_walk_starts(None), neighbors, pairs.pattern).numpy()
    is_similar = (sources >= 0) & (pairs.entries < 0)
    source_ids = fitted.items.ids[sources[is_similar]].tolist()
    reasons[is_similar] = [f"similar to {item_id}" for item_id in source_ids]

    # Later assignments win, so the deepest behaviour is named.
    for index, name in enumerate(history.behaviors):
        if index == len(history.behaviors) - 1:
            reasons[pairs.gather_entries(history.is_removed, 0) > 0] = "removed from cart"
        has_behavior = pairs.gather_entries(history.has_behavior(index), 0) > 0
        reasons[has_behavior] = STAGE_REASONS.get(get_funnel_stage(name) or "", name)
    return reasons[inverse]
