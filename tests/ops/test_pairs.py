import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb import Pairs
from tests.reference import make_pairs


def to_dense(pairs):
    user, entry = pairs.arrays.get_entry_indices("pairs")
    masks = torch.zeros(pairs.shape, dtype=torch.int16)
    masks[user, pairs.indices[entry].long()] = pairs.masks[entry]
    return torch.stack([masks >> k & 1 for k in range(pairs.num_behaviors)]).bool()


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6))), min_size=1, max_size=16))
def test_from_edges_random_edges_match_binary_matrices(edge_lists):
    expected = torch.zeros(len(edge_lists), 5, 7, dtype=torch.bool)
    for k, edges in enumerate(edge_lists):
        for user, item in edges:
            expected[k, user, item] = True
    indices = [np.array(edges, np.int64).reshape(-1, 2).T for edges in edge_lists]
    pairs = Pairs.from_edges(indices, num_users=5, num_items=7)
    assert torch.equal(to_dense(pairs), expected)
    assert torch.equal(to_dense(pairs.only(-1, 0)), expected[[-1, 0]])
    assert torch.equal(to_dense(pairs[[4, 1, 4]][[2, 1]].only(0)), expected[:1, [4, 1]])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "sparse_format", ["csr", "csc", "coo", "lil", "torch_coo", "torch_csr", "torch_csc"]
)
def test_from_matrices_merges_duplicates_and_drops_explicit_zeros(sparse_format):
    matrix = scipy.sparse.csr_array(([3.0, 0.0, 1.0, 2.0], [2, 1, 2, 0], [0, 3, 4]), shape=(2, 3))
    if sparse_format.startswith("torch"):
        coo = matrix.tocoo()
        matrix = torch.sparse_coo_tensor(np.stack([coo.row, coo.col]), coo.data, (2, 3))
        matrix = (
            matrix
            if sparse_format == "torch_coo"
            else getattr(matrix, f"to_sparse_{sparse_format[-3:]}")()
        )
    else:
        matrix = matrix.asformat(sparse_format)
    assert to_dense(Pairs.from_matrices([matrix])).tolist() == [[[0, 0, 1], [1, 0, 0]]]


def test_pairs_getitem_shares_storage():
    pairs, users = make_pairs(torch.rand(2, 6, 5) < 0.5), torch.tensor([3, 1])
    batch = pairs[users]
    assert batch.indices is pairs.indices
    assert batch.rows is users
    assert len(pairs[1:4]) == 3


def test_pairs_malformed_input_raises():
    for field, value in (("indptr", 99), ("indices", 3), ("indices", -1)):
        matrix = scipy.sparse.csr_array(np.eye(3))
        getattr(matrix, field)[1] = value
        with pytest.raises((ValueError, IndexError), match=r"matrices\[0\]"):
            Pairs.from_matrices([matrix])
    with pytest.raises(ValueError, match=r"matrices\[1\] has shape"):
        Pairs.from_matrices([scipy.sparse.eye(3), scipy.sparse.eye(4)])
    with pytest.raises(TypeError, match="users"):
        make_pairs(torch.ones(1, 2, 2))[torch.tensor([True, False])]


def test_get_row_indices_skips_empty_rows_and_ignores_selection():
    pairs = make_pairs(torch.tensor([[[0, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]]]))
    assert pairs.get_row_indices().tolist() == [1, 1, 3]
    assert pairs[[3]].get_row_indices().tolist() == [1, 1, 3]
    assert make_pairs(torch.zeros(1, 2, 3)).get_row_indices().tolist() == []
