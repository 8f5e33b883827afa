"""`item_neighbors` against chunked SciPy and implicit's `CosineRecommender`."""

import functools
import importlib.util

import numpy as np
import pytest
import scipy.sparse
import torch

from bench.datasets import NAMES
from fastmb import item_neighbors

K = 200
CHUNK_SIZE = 512


def compute_with_scipy(matrix):
    """Return the (num_items, K) largest similarities, in any order within a row."""
    user_degrees, item_degrees = matrix.sum(1), matrix.sum(0)
    left = (matrix * (user_degrees[:, None] + 1) ** -0.7 * (item_degrees + 1) ** -0.5).T.tocsr()
    right = (matrix * (item_degrees + 5) ** -0.4).tocsr()
    scores, columns = (np.zeros((left.shape[0], K), dtype) for dtype in (np.float32, np.int32))
    for start in range(0, left.shape[0], CHUNK_SIZE):
        block = left[start : start + CHUNK_SIZE] @ right
        for item, (begin, end) in enumerate(
            zip(block.indptr, block.indptr[1:], strict=False), start
        ):
            indices = block.indices[begin:end]
            values = block.data[begin:end] * (indices != item)
            kept = np.argpartition(values, -K)[-K:] if end - begin > K else np.arange(end - begin)
            scores[item, : len(kept)], columns[item, : len(kept)] = values[kept], indices[kept]
    return scores


def compute_with_implicit(matrix):
    """The same product and pruning, under other weights. Its rows include the diagonal."""
    from implicit.nearest_neighbours import CosineRecommender

    model = CosineRecommender(K=K + 1, num_threads=torch.get_num_threads())
    model.fit(scipy.sparse.csr_matrix(matrix, dtype=np.float64), show_progress=False)
    return model.similarity


@pytest.mark.parametrize("name", NAMES)
def test_item_neighbors_time(compare, load_dataset, record_note, name):
    pairs = load_dataset(name).train.pairs
    values = np.ones(len(pairs.indices), np.float32)
    matrix = scipy.sparse.csr_array((values, pairs.indices, pairs.indptr), pairs.shape)
    actual, expected = item_neighbors(pairs, K), -np.sort(-compute_with_scipy(matrix))
    # Rows can be shorter than SciPy's, which keeps some of the entries that tie at rank K.
    is_kept = np.arange(K) < actual.indptr.diff().numpy()[:, None]
    np.testing.assert_allclose(actual.values, expected[is_kept], rtol=1e-3)
    assert is_kept.sum() > 0.95 * np.count_nonzero(expected)

    baselines = {"chunked SciPy": functools.partial(compute_with_scipy, matrix)}
    if importlib.util.find_spec("implicit"):
        baselines["implicit"] = functools.partial(compute_with_implicit, matrix)
        assert baselines["implicit"]().nnz >= is_kept.sum()
    else:
        record_note(f"item_neighbors, {name}: implicit is not installed; see `make bench-peers`")
    function = functools.partial(item_neighbors, pairs, K)
    compare(f"item_neighbors, {name}: k = {K}", function, baselines, rounds=3)
