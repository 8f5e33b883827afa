from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Pairs, item_neighbors, walk_scores, walk_top_k
from fastmb.ops import neighbors as neighbors_module
from fastmb.ops.csr import Csr
from fastmb.ops.sparse_product import find_largest_terms

pytestmark = pytest.mark.sanitize


def make_pairs(dense):
    return Pairs.from_matrices([scipy.sparse.csr_array(dense)])


def to_dense(matrix):
    arrays = matrix.values.numpy(), matrix.indices.numpy(), matrix.indptr.numpy()
    return scipy.sparse.csr_array(arrays, (matrix.num_rows, matrix.num_columns)).toarray()


def compute_similarity(sources, targets, max_user_items=np.inf):
    weights = (targets.sum(1) + 1) ** -0.7
    weights *= np.maximum(sources.sum(1), targets.sum(1)) <= max_user_items
    similarity = (sources.T * weights) @ targets
    np.fill_diagonal(similarity, 0)
    return similarity * (sources.sum(0)[:, None] + 1) ** -0.5 * (targets.sum(0) + 5) ** -0.4


def prune_rows(dense, k):
    cutoffs = -np.sort(-np.pad(dense, ((0, 0), (0, k + 1))))[:, k, None]
    return np.where(dense > cutoffs * (1 + 1e-7), dense, 0)


@given(
    seed=st.integers(0, 10**6),
    shape=st.tuples(st.integers(0, 40), st.integers(0, 40)),
    density=st.sampled_from([0.03, 0.3, 0.9]),
    k=st.sampled_from([1, 3, 50]),
    has_targets=st.booleans(),
    max_user_items=st.sampled_from([8, 5000]),
)
def test_item_neighbors_random_inputs_match_dense_formula(
    cpu_backend, monkeypatch, seed, shape, density, k, has_targets, max_user_items
):
    monkeypatch.setattr(neighbors_module, "_MAX_CHUNK_ENTRIES", 60)
    sources, targets = np.random.default_rng(seed).random((2, *shape)) < density
    actual = item_neighbors(
        make_pairs(sources),
        k,
        targets=make_pairs(targets) if has_targets else None,
        max_user_items=max_user_items,
        backend=cpu_backend,
    )
    expected = compute_similarity(sources, targets if has_targets else sources, max_user_items)
    np.testing.assert_allclose(to_dense(actual), prune_rows(expected, k), rtol=1e-5)


@pytest.mark.parametrize("density", [0.01, 0.2])
def test_item_neighbors_permuted_ids_give_permuted_result(cpu_backend, set_num_threads, density):
    rng = np.random.default_rng(0)
    dense, users, items = (
        rng.random((200, 150)) < density,
        rng.permutation(200),
        rng.permutation(150),
    )
    set_num_threads(1)
    expected = to_dense(item_neighbors(make_pairs(dense), 4, backend=cpu_backend))
    set_num_threads(3)
    actual = to_dense(item_neighbors(make_pairs(dense[users][:, items]), 4, backend=cpu_backend))
    assert np.array_equal(actual, expected[items][:, items])


@given(seed=st.integers(0, 10**6), density=st.sampled_from([0.05, 0.4]), k=st.integers(1, 35))
def test_walk_random_inputs_match_dense_product(cpu_backend, seed, density, k):
    rng = np.random.default_rng(seed)
    dense, users, items = (
        rng.random((25, 30)) < density,
        rng.integers(25, size=9),
        rng.integers(30, size=(9, 4)),
    )
    pairs, options = make_pairs(dense), {"backend": cpu_backend}
    neighbors = item_neighbors(pairs, 6)
    starts = dense[users] / (dense[users].sum(1, keepdims=True) + 1)
    expected = starts @ to_dense(neighbors)
    actual = walk_scores(neighbors, pairs[users], items, **options)
    np.testing.assert_allclose(actual, np.take_along_axis(expected, items, 1), rtol=1e-5)

    scores, top_items = walk_top_k(neighbors, pairs[users], k, exclude=pairs[users], **options)
    expected_scores = -np.sort(-np.pad(prune_rows(expected * ~dense[users], k), ((0, 0), (0, k))))
    np.testing.assert_allclose(scores.clamp_min(0), expected_scores[:, :k], rtol=1e-5)
    rescored = walk_scores(neighbors, pairs[users], top_items.clamp_min(0), **options)
    assert torch.equal(rescored.where(top_items >= 0, -torch.inf), scores)

    left = Csr.from_pairs(pairs[users], "pairs")
    pattern = Csr(torch.arange(10) * 4, torch.tensor(items.ravel()).int(), None, 30)
    terms = dense[users][:, None] * to_dense(neighbors).T[items]
    largest = find_largest_terms(left, neighbors, pattern, cpu_backend).view(9, 4)
    assert largest.tolist() == np.where(terms.any(2), terms.argmax(2), -1).tolist()


def test_neighbor_ops_invalid_arguments_raise_with_argument_name():
    pairs, other_pairs = make_pairs(np.ones((3, 4))), make_pairs(np.ones((3, 5)))
    neighbors = item_neighbors(pairs)
    for call, name in [
        (lambda: item_neighbors(pairs, 0), "k"),
        (lambda: item_neighbors(pairs, targets=other_pairs), "targets"),
        (lambda: item_neighbors(pairs, user_exponent=float("nan")), "user_exponent"),
        (lambda: item_neighbors(np.ones((3, 4))), "pairs"),
        (lambda: item_neighbors(pairs, backend="triton"), "backend"),
        (lambda: walk_scores(neighbors, pairs, torch.full((3, 1), 4)), "items"),
        (lambda: walk_scores(neighbors, pairs[[7]], torch.zeros(1, 1).long()), "pairs"),
        (lambda: walk_top_k(neighbors, other_pairs, 2), "pairs"),
        (lambda: walk_top_k(neighbors, pairs, 2, exclude=pairs[:1]), "exclude"),
        (lambda: walk_top_k(replace(neighbors, indices=neighbors.indices + 3), pairs, 2), "range"),
        (lambda: walk_top_k(replace(neighbors, indptr=neighbors.indptr * 9), pairs, 2), "pointer"),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError), match=name):
            call()
