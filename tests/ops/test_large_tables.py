import numpy as np
import pytest
import torch

from fastmb import Pairs, chcf_loss, rank_of, top_k
from tests import reference


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ops_element_count_above_int32_match_reference(device):
    dim = 1024 if device == "cpu" else 128
    num_items, last_rows = 2**31 // dim + 5, torch.randn(5, dim, device=device)
    # NumPy's zeros take no memory until they are written.
    items = torch.from_numpy(np.zeros((num_items, dim), np.float32)).to(device)
    items[-5:], users = last_rows, last_rows[[4, 1]] / dim
    pairs = Pairs.from_edges([[[1], [num_items - 1]]], num_users=2, num_items=num_items).to(device)

    bounds = torch.ones(num_items, 1, device=device)
    observed = torch.zeros(1, 2, 5, dtype=torch.bool, device=device)
    observed[0, 1, -1] = True
    expected = reference.chcf_loss(users, last_rows, bounds[:2], bounds[:5], observed)
    reference.assert_close(chcf_loss(users, items, bounds[:2], bounds, pairs), expected)
    top_indices = top_k(users, items, 1)[1][:, 0]
    assert top_indices.tolist() == [num_items - 1, num_items - 4]
    assert rank_of(users, items, top_indices).tolist() == [1, 1]
