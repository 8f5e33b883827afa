"""Factories for small datasets and for recommenders with fixed vectors."""

import functools
from unittest import mock

import numpy as np
import scipy.sparse
import torch

from fastmb import Interactions, Recommender, Settings
from fastmb.data import synthetic
from fastmb.data.ids import IdIndex
from fastmb.data.interactions import Events
from fastmb.inference.catalog import Catalog
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.history import History
from fastmb.inference.ranker import Ranker


@functools.cache
def make_small_dataset():
    return synthetic.shop(users=600, items=300, views=25_000)


@functools.cache
def fit_small_recommender(**settings):
    """Return a shared, read-only CPU `Recommender`. By default its second stage has trees."""
    settings = {"dim": 16, "epochs": 5, "device": "cpu"} | settings
    return Recommender(**settings).fit(synthetic.shop(2000, 500, 120_000), progress=False)


def make_dense_interactions(**behaviors):
    """Build `Interactions` from one dense (num_users, num_items) matrix per behaviour."""
    return Interactions.from_matrices(
        {name: scipy.sparse.csr_matrix(np.asarray(dense)) for name, dense in behaviors.items()}
    )


def make_interactions(rows, behaviors=("view", "cart", "buy")):
    """Build `Interactions` from (user, item, behaviour) or (user, item, behaviour, time) tuples."""
    users, items, names, *times = zip(*rows, strict=True)
    (user_ids, user), (item_ids, item) = (
        np.unique(np.array(ids, object), return_inverse=True) for ids in (users, items)
    )
    behavior = np.array([behaviors.index(name) for name in names], np.uint8)
    events = Events(user, item, behavior, np.array(times[0]) if times else None)
    return Interactions.from_events(behaviors, user_ids, item_ids, events)


def to_event_tuples(data):
    """Return the events of `data` as sorted tuples. Inverts `make_interactions`."""
    events = data.get_events()
    columns = [
        data.user_ids[events.user],
        data.item_ids[events.item],
        np.array(data.behaviors)[events.behavior],
    ]
    columns += [] if events.time is None else [events.time]
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def make_recommender(data, user_vectors, item_vectors, touched_scores=None):
    """Build a fitted CPU `Recommender` from the arguments of `Ranker`, without training."""
    vectors = (
        torch.as_tensor(values, dtype=torch.float32) for values in (user_vectors, item_vectors)
    )
    ranker = Ranker(*vectors, data.pairs, touched_scores)
    id_indexes = IdIndex(data.user_ids), IdIndex(data.item_ids)
    recommender = Recommender(device="cpu")
    catalog = Catalog(ranker.item_vectors, History.from_interactions(data))
    recommender._fitted = FittedModel(Settings(), *id_indexes, catalog, ranker, None, 1, {})
    return recommender


def recommend_live(recommender, *args, **kwargs):
    """Call `recommend` with its stored lists disabled, so that both stages run for every user."""
    with mock.patch.object(Ranker, "supports_length", return_value=False):
        return recommender.recommend(*args, **kwargs)
