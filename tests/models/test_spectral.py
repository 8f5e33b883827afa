"""The spectral initialization of the default model."""

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Interactions, Pairs, Recommender, Settings
from fastmb.data.holdout import split_holdout
from fastmb.data.ids import IdIndex
from fastmb.evaluation.metrics import compute_dot_product_ranks, index_held_out_pairs
from fastmb.models.registry import build_model
from fastmb.models.spectral import (
    DEGREE_DISCOUNT,
    DEGREE_OFFSET,
    ITERATION_COUNT,
    align_embeddings,
    compute_spectral_embeddings,
)
from tests.factories import make_small_dataset

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_spectral_embeddings_equal_dense_subspace_iteration(device):
    matrix, start = (torch.rand(70, 50) < 0.15).double(), torch.randn(50, 8)
    pairs = Pairs.from_matrices([matrix.to_sparse()]).to(device)
    user_emb, item_emb = compute_spectral_embeddings(pairs, start.to(device))

    user_weights, item_weights = (
        (1 - DEGREE_DISCOUNT / degrees).clamp(min=0) / (degrees + degrees.mean() + DEGREE_OFFSET)
        for degrees in (matrix.sum(1), matrix.sum(0))
    )
    adjacency = matrix * user_weights.outer(item_weights).sqrt()
    operator = torch.linalg.matrix_power(adjacency.T @ adjacency, ITERATION_COUNT)
    basis = torch.linalg.qr(operator @ start.double()).Q
    expected = F.normalize(adjacency @ basis) @ F.normalize(basis).T
    torch.testing.assert_close((user_emb @ item_emb.T).cpu(), expected.float(), atol=1e-3, rtol=0)


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    dim=st.integers(1, 40),
    density=st.sampled_from([0, 0.1, 0.5, 1]),
)
def test_spectral_embeddings_any_rank_are_unit_or_isolated(shape, dim, density):
    matrix = (torch.rand(shape) < density).float()
    pairs = Pairs.from_matrices([matrix.to_sparse()])
    user_emb, item_emb = compute_spectral_embeddings(pairs, torch.randn(shape[1], dim))
    torch.testing.assert_close(user_emb.norm(dim=1), matrix.amax(1))
    torch.testing.assert_close(item_emb.norm(dim=1), matrix.amax(0))


@pytest.mark.parametrize(
    ("item_count", "is_connected"), [(1, False), (5, True), (20, False), (200, False)]
)
def test_spectral_embeddings_users_with_private_items_keep_other_items_distinct(
    item_count, is_connected
):
    views, user_count = make_small_dataset()["view"], 100
    private_views = scipy.sparse.kron(scipy.sparse.eye(user_count), np.ones((1, item_count)))
    matrix = scipy.sparse.block_diag([views, private_views], format="lil")
    matrix[-user_count:, 0] = is_connected
    pairs = Pairs.from_matrices([matrix])
    item_emb = compute_spectral_embeddings(pairs, torch.randn(pairs.num_items, 32))[1]
    mean_cosine = item_emb[: views.shape[1]].mean(0).square().sum()
    assert mean_cosine < 0.4


def test_align_embeddings_rotated_input_returns_target():
    target, rotation = torch.randn(40, 6), torch.linalg.qr(torch.randn(6, 6)).Q
    torch.testing.assert_close(align_embeddings(target @ rotation, target), target)


@pytest.mark.parametrize("model_name", ["gmf-chcf", "mf-chcf"])
def test_first_epoch_spectral_start_outperforms_random_start(model_name):
    train, test = split_holdout(make_small_dataset(), "random", seed=0)
    id_indices = IdIndex(train.user_ids), IdIndex(train.item_ids)
    held_out, hit_rates = index_held_out_pairs(test, *id_indices, train.pairs), []
    for is_spectral in (False, True):
        model = build_model(Settings(model=model_name, dim=32), train, torch.device("cpu"))
        if is_spectral:
            model.run_pretraining()
        model.train_epoch(1)
        ranks = compute_dot_product_ranks(*model.vectors(), held_out, train.pairs.only(-1))
        hit_rates.append((ranks <= 10).float().mean())
    assert hit_rates[1] > 1.5 * hit_rates[0]


def test_warm_start_new_user_starts_near_user_with_same_items():
    data = make_small_dataset()
    source = Recommender(dim=16, epochs=2).fit(
        Interactions.from_matrices({name: data[name] for name in data})
    )
    users = np.append(np.arange(data.num_users), 0)  # the new user is a copy of user 0
    extended_data = Interactions.from_matrices({name: data[name][users] for name in data})
    recommender = Recommender(dim=16, epochs=1, learning_rate=0)
    weights = recommender.fit(extended_data, from_model=source).fitted.weights
    user_emb = weights["encoder.user_embedding.weight"]
    assert F.cosine_similarity(user_emb[0], user_emb[-1], dim=0) > 0.7
