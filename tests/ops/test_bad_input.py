"""Invalid input raises an error that names the argument."""

import dataclasses

import pytest
import torch

from fastmb import chcf_loss, rank_of, top_k
from tests.ops.inputs import make_loss_inputs
from tests.reference import make_pairs


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("user_emb", torch.zeros(9)),
        ("user_emb", torch.zeros(9, 0)),
        ("user_emb", torch.zeros(9, 1025)),
        ("user_emb", torch.zeros(9, 8, dtype=torch.int64)),
        ("item_emb", torch.zeros(37, 7)),
        ("item_emb", torch.zeros(37, 8, device="meta")),
        ("item_emb", torch.zeros(37, 8).numpy()),
        ("user_bounds", torch.zeros(8, 2)),
        ("user_bounds", torch.zeros(9, 2, device="meta")),
        ("item_bounds", torch.zeros(37, 3)),
        ("positives", make_pairs(torch.ones(2, 10, 37))),
        ("positives", make_pairs(torch.ones(2, 9, 38))),
        ("positives", make_pairs(torch.ones(2, 9, 37)).to("meta")),
        ("positives", [torch.ones(9, 37).to_sparse()] * 17),
        ("positives", torch.ones(2, 9, 37)),
        ("behavior_weights", [1.0]),
        ("behavior_weights", torch.ones(2, requires_grad=True)),
        ("alpha", float("nan")),
        ("negative_weight", -1),
        ("penalty", "cube"),
        ("reduction", "max"),
        ("backend", "fastest"),
        ("backend", "cuda"),
    ],
)
def test_chcf_loss_invalid_argument_raises_with_name(name, value):
    tensors, observed = make_loss_inputs()
    names = ["user_emb", "item_emb", "user_bounds", "item_bounds", "positives"]
    arguments = dict(zip(names, [*tensors, make_pairs(observed)], strict=True))
    with pytest.raises((ValueError, TypeError), match=name):
        chcf_loss(**arguments | {name: value})


def assert_ranking_marks_users(tensors, pairs, invalid_users):
    """Exactly `invalid_users` get NaN scores, no items, and the rank after every item."""
    options = {"exclude": pairs, "backend": "triton"}
    scores, items = top_k(*tensors[:2], 3, **options)
    ranks = rank_of(*tensors[:2], torch.zeros_like(items), **options)
    for is_marked in (scores.isnan(), items == -1, ranks == len(tensors[1]) + 1):
        assert is_marked.tolist() == [[user in invalid_users] * 3 for user in range(len(pairs))]


def corrupt_pairs(pairs, field, index, value):
    array = getattr(pairs, field).clone()
    array[index] = value
    return dataclasses.replace(pairs, **{field: array})


@pytest.mark.parametrize(
    ("corruption", "invalid_users"),
    [
        (("rows", 3, 9), [3]),
        (("rows", 3, -1), [3]),
        (("rows", 0, 2**62), [0]),
        (("indptr", 2, -5), [1, 2]),
        (("indptr", 2, 0), [1]),
        (("indptr", -1, 2**40), [8]),
    ],
)
@pytest.mark.sanitize
def test_ops_invalid_rows_or_indptr_report_error(backend, corruption, invalid_users):
    tensors, observed = make_loss_inputs(backend.device)
    pairs = corrupt_pairs(make_pairs(observed), *corruption)
    if backend.name == "triton":  # raising would need a sync
        assert chcf_loss(*tensors, pairs, backend="triton").isnan()
        assert_ranking_marks_users(tensors, pairs, invalid_users)
    else:
        with pytest.raises((IndexError, ValueError), match="positives"):
            chcf_loss(*tensors, pairs, backend=backend.name)
        with pytest.raises((IndexError, ValueError), match="exclude"):
            top_k(*tensors[:2], 3, exclude=pairs, backend=backend.name)


@pytest.mark.parametrize("value", [-1, 37, 2**31 - 1])
@pytest.mark.sanitize
def test_ops_invalid_item_indices_report_error(backend, value):
    tensors, observed = make_loss_inputs(backend.device)
    pairs = corrupt_pairs(make_pairs(observed), "indices", 1, value)
    if backend.name == "triton":
        assert chcf_loss(*tensors, pairs, backend="triton").isnan()
        assert_ranking_marks_users(tensors, pairs, [0])
    else:
        with pytest.raises(IndexError, match="positives"):
            chcf_loss(*tensors, pairs, backend=backend.name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_ranking_triton_marks_non_finite_inputs(triton_backend, side, value):
    tensors, observed = make_loss_inputs(triton_backend.device, num_items=150)
    tensors[side].data[-1, 2] = value
    invalid_users = range(9) if side else [8]
    assert_ranking_marks_users(tensors, make_pairs(observed), invalid_users)
    scores = top_k(*tensors[:2], 1100, backend="triton")[0]
    assert scores[:, 0].isnan().tolist() == [user in invalid_users for user in range(9)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "reference"])
def test_rank_of_gpu_ranks_invalid_targets_last(name):
    users, items = torch.randn(4, 8, device="cuda"), torch.randn(5, 8, device="cuda")
    targets = torch.tensor([5, -2, 2**40, -1], device="cuda")
    assert rank_of(users, items, targets, backend=name).tolist() == [6, 6, 6, -1]


def test_ranking_invalid_argument_raises_with_name():
    users, items = torch.randn(2, 4), torch.randn(5, 4)
    for k in (0, -1, 2.5, True):
        with pytest.raises(ValueError, match="k must"):
            top_k(users, items, k)
    for targets in ([0, 5], [0, -2], [0], [0.0, 1.0]):
        with pytest.raises((IndexError, ValueError, TypeError), match="targets"):
            rank_of(users, items, torch.tensor(targets))
    items[4, 0] = torch.nan
    with pytest.raises(ValueError, match="item_emb contains NaN"):
        rank_of(users, items, torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="user_emb contains NaN"):
        top_k(users * torch.inf, items, 2)
