"""The checks of a sharded loss, with the other rank's collectives simulated in this process."""

import pytest
import torch

from fastmb import chcf_loss
from tests.ops.inputs import make_loss_inputs
from tests.reference import assert_close, make_pairs


@pytest.fixture
def compute_sharded_loss(monkeypatch):
    """A function of two ranks' users that returns rank 1's loss, the unsharded loss and
    `user_emb`."""
    (user_emb, item_emb, user_bounds, item_bounds), observed = make_loss_inputs()
    pairs, contributions = make_pairs(observed), []

    def all_reduce(tensor, group):
        contributions.append(tensor.clone())
        tensor += contributions[0]

    monkeypatch.setattr("torch.distributed.all_reduce", all_reduce)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda group: 2)

    def compute_loss(users, items, positives, **options):
        tensors = (user_emb[users], item_emb[items], user_bounds[users], item_bounds[items])
        return chcf_loss(*tensors, positives[users], **options)

    def run_ranks(*users_by_rank):
        for rank, users in enumerate(users_by_rank):
            loss = compute_loss(users, slice(rank, None, 2), pairs.shard(rank, 2), group="group")
        return loss, compute_loss(users, slice(None), pairs), user_emb

    return run_ranks


def test_sharded_loss_same_users_matches_unsharded_loss(compute_sharded_loss):
    actual, expected, _ = compute_sharded_loss([0, 3, 5], [0, 3, 5])
    assert_close(actual, expected)


@pytest.mark.parametrize("other_users", [[0, 3, 6], [3, 0, 5], [0, 3]])
def test_sharded_loss_different_users_raises(compute_sharded_loss, other_users):
    with pytest.raises(ValueError, match="different users"):
        compute_sharded_loss([0, 3, 5], other_users)


def test_sharded_loss_create_graph_raises(compute_sharded_loss):
    loss, _, user_emb = compute_sharded_loss([0], [0])
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, user_emb, create_graph=True)
