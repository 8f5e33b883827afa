"""Builds the results of recommendations, scores and similar items, keyed by external id."""

import typing
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from fastmb.data.ids import to_id_array
from fastmb.inference.candidates import UNTOUCHED_CANDIDATE_COUNT, Candidates
from fastmb.inference.explain import explain_lists
from fastmb.inference.filters import ItemFilter
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.fresh_events import FreshEvents
from fastmb.inference.history import build_pairs, find_keys
from fastmb.inference.request import Request
from fastmb.inference.stored_lists import read_stored_lists
from fastmb.inference.user_rows import UserRows
from fastmb.ops import checks
from fastmb.ops.ranking import top_k
from fastmb.settings import Exclude

MAX_BATCH_ENTRIES = 2**18


def iter_recommendations(
    fitted: FittedModel,
    users: Any,
    k: int,
    exclude: Exclude,
    item_filter: ItemFilter,
    events: FreshEvents | None = None,
    explain: bool = False,
) -> Iterator[pd.DataFrame]:
    """Yield the result of `Recommender.recommend` as one or more frames.

    Each has at most max(k, `MAX_BATCH_ENTRIES`) rows.
    """
    checks.check_choice("exclude", exclude, typing.get_args(Exclude))
    k = min(checks.check_integer("k", k, minimum=1), len(fitted.items.ids))
    user_ids, user_indices = _resolve_users(fitted, users, events)
    for batch in _iter_batches(len(user_ids), k):
        request = Request(fitted, user_ids[batch], user_indices[batch], events)
        scores, items, columns = _rank_request(request, k, exclude, item_filter, explain)
        yield _build_frame(
            ("user", "item"), request.user_ids, fitted.items.ids, scores, items, columns
        )


def compute_scores(
    fitted: FittedModel, users: Any, items: Any, events: FreshEvents | None
) -> np.ndarray:
    """Return the result of `Recommender.score`."""
    user_ids, item_ids = to_id_array(users), to_id_array(items)
    if len(user_ids) != len(item_ids) and 1 not in (len(user_ids), len(item_ids)):
        raise ValueError(
            f"users has {len(user_ids)} ids and items has {len(item_ids)}; expected equal "
            "lengths, or a single id"
        )
    user_ids, item_indices = np.broadcast_arrays(user_ids, fitted.items.get_indices(item_ids))
    positions = np.flatnonzero(item_indices >= 0)
    pairs, scores = UserRows(user_ids[positions]), np.full(len(user_ids), np.nan, np.float32)
    request = Request(fitted, pairs.users.ids, fitted.users.get_indices(pairs.users.ids), events)
    is_known = (request.users >= 0) | request.is_fresh
    pair_counts = pairs.count_rows(np.arange(len(is_known)))
    for rows, ranker, batch, _ in request.iter_batches(is_known, pair_counts):
        batch_rows, pair_rows = pairs.select_rows(rows)
        keys = batch_rows * len(fitted.items.ids) + item_indices[positions[pair_rows]]
        unique_keys, inverse = np.unique_inverse(keys)
        scores[positions[pair_rows]] = ranker.score(Candidates(batch, unique_keys))[inverse]
    return scores


def iter_similar_items(
    fitted: FittedModel, items: Any, k: int, item_filter: ItemFilter
) -> Iterator[pd.DataFrame]:
    """Yield the result of `Recommender.similar_items` as one or more frames."""
    if item_filter.is_per_user:
        raise ValueError("allow and block must list item ids for similar items; got a user column")
    item_ids, unit_vectors = fitted.items.ids, fitted.catalog.unit_vectors
    requested_ids = item_ids if items is None else to_id_array(items)
    item_indices = fitted.items.get_indices(requested_ids)
    if unknown_ids := requested_ids[item_indices < 0].tolist():
        raise ValueError(f"items contains the id {unknown_ids[0]!r}, which is not in the model")
    k = min(checks.check_integer("k", k, minimum=1), len(item_ids))
    allowed_items, allowed_vectors, allowed_ids = np.arange(len(item_ids)), unit_vectors, item_ids
    if subset := item_filter.get_subset(unit_vectors):
        allowed_items, allowed_vectors = subset.items, subset.vectors
        allowed_ids = item_ids[allowed_items]
    for batch in _iter_batches(len(item_indices), k):
        queries = item_indices[batch]
        columns, shape = find_keys(allowed_items, queries), (len(queries), len(allowed_items))
        self_keys = (np.arange(len(queries)) * len(allowed_items) + columns)[columns >= 0]
        self_pairs = build_pairs(self_keys, shape).to(unit_vectors.device)
        lists = top_k(
            unit_vectors[torch.tensor(queries, device="cpu")],
            allowed_vectors,
            k,
            exclude=self_pairs,
        )
        scores, neighbors = (table.cpu().numpy() for table in lists)
        yield _build_frame(
            ("item", "similar_item"), item_ids[queries], allowed_ids, scores, neighbors, {}
        )


def iter_vectors(fitted: FittedModel, side: Literal["users", "items"]) -> Iterator[pd.DataFrame]:
    """Yield frames with an id column ("user" or "item") and the columns v0 to v{dim - 1}."""
    if side == "users":
        id_column, ids, vectors = "user", fitted.users.ids, fitted.ranker.user_vectors
    else:
        id_column, ids, vectors = "item", fitted.items.ids, fitted.ranker.item_vectors
    columns = pd.Index([f"v{index}" for index in range(vectors.shape[1])])
    for batch in _iter_batches(len(vectors), len(columns)):
        frame = pd.DataFrame(vectors[batch].cpu().numpy(), columns=columns)
        frame.insert(0, id_column, pd.Series(ids[batch], dtype=ids.dtype))
        yield frame


def _iter_batches(row_count: int, entries_per_row: int) -> Iterator[slice]:
    """Yield row slices; at least one, so that an empty result still has its columns."""
    batch_size = max(1, MAX_BATCH_ENTRIES // entries_per_row)
    return (slice(start, start + batch_size) for start in range(0, max(row_count, 1), batch_size))


def _resolve_users(
    fitted: FittedModel, users: Any, events: FreshEvents | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids to write and the model's indices. None selects every user, new ones too."""
    if users is not None:
        indices = fitted.users.get_indices(user_ids := to_id_array(users))
        return fitted.users.ids[indices] if (indices >= 0).all() else user_ids, indices
    user_ids, indices = fitted.users.ids, np.arange(len(fitted.users.ids))
    if events is not None:
        new_ids = events.rows.users.ids[fitted.users.get_indices(events.rows.users.ids) < 0]
        if user_ids.dtype == object:
            new_ids = new_ids.astype(str).astype(object)
        user_ids = np.concatenate([user_ids, new_ids]) if len(new_ids) else user_ids
        indices = np.pad(indices, (0, len(user_ids) - len(indices)), constant_values=-1)
    return user_ids, indices


def _rank_request(
    request: Request, k: int, exclude: Exclude, item_filter: ItemFilter, explain: bool
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return the (n, k) scores and items, and the other columns, broadcastable to that shape."""
    fitted, shape = request.fitted, (len(request.users), k)
    scores, items = np.empty(shape, np.float32), np.empty(shape, np.int64)
    columns = {"fallback": request.is_fallback[:, None]}
    is_pending = ~read_stored_lists(request, exclude, item_filter, scores, items)
    if explain:
        columns["reason"] = np.full(shape, "popular", object)
        for rows, _, batch, _ in request.iter_batches(~is_pending, k):
            columns["reason"][rows] = explain_lists(fitted, batch, items[rows])
    # Without filters per user, every fallback list is a copy of the first.
    fallback_rows = np.flatnonzero(request.is_fallback & (not item_filter.is_per_user))
    is_pending[fallback_rows[1:]] = False

    if is_pending.any():
        counts = max(k, UNTOUCHED_CANDIDATE_COUNT) + item_filter.count_pairs(request.user_ids)
        for rows, ranker, batch, is_popularity in request.iter_batches(is_pending, counts):
            user_ids = request.user_ids[rows]
            eligibility = item_filter.get_eligibility(user_ids, ranker.item_vectors, exclude)
            scores[rows], items[rows] = ranker.top_k(batch, k, eligibility)
            if explain and not is_popularity:
                columns["reason"][rows] = explain_lists(fitted, batch, items[rows])
    scores[fallback_rows[1:]] = scores[fallback_rows[:1]]
    items[fallback_rows[1:]] = items[fallback_rows[:1]]
    return scores, items, columns


def _build_frame(
    id_columns: tuple[str, str],
    query_ids: np.ndarray,
    item_ids: np.ndarray,
    scores: np.ndarray,
    items: np.ndarray,
    other_columns: dict[str, np.ndarray],
) -> pd.DataFrame:
    """Flatten the (len(query_ids), k) `scores` and `items` to one row per non-padding entry."""
    is_valid = items >= 0
    tables = {"rank": np.arange(1, items.shape[1] + 1), "score": scores, **other_columns}
    columns = {
        id_columns[0]: query_ids.repeat(is_valid.sum(1)),
        id_columns[1]: item_ids.take(items[is_valid]),
        **{name: np.broadcast_to(table, items.shape)[is_valid] for name, table in tables.items()},
    }
    # An explicit dtype prevents pandas from converting the object ids to a string array.
    typed_columns = {
        name: pd.Index(values, dtype=object, copy=False) if values.dtype == object else values
        for name, values in columns.items()
    }
    return pd.DataFrame(typed_columns, copy=False)
