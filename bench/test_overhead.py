"""Each op on 8 users × 100 items, where call overhead dominates."""

import pytest
import torch

from bench import torch_ops
from bench.utils import assert_close, make_forward_backward
from fastmb import BipartiteGraph, Pairs, chcf_loss, propagate, rank_of, top_k


@pytest.mark.parametrize("op", ["chcf_loss", "propagate", "top_k", "rank_of"])
def test_op_tiny_inputs_time(compare, device, op):
    observed = torch.rand(3, 8, 100, device=device) < 0.1
    pairs = Pairs.from_matrices([matrix.to_sparse() for matrix in observed]).to(device)
    tensors = [
        torch.rand(shape, device=device).requires_grad_()
        for shape in ((8, 16), (100, 16), (8, 3), (100, 3))
    ]
    user_emb, item_emb = (tensor.detach() for tensor in tensors[:2])
    masks, excluded_mask, targets = (
        torch_ops.build_dense_masks(pairs),
        observed.any(0),
        (~observed.any(0)).int().argmax(1),
    )
    options = {
        "alpha": 0.5,
        "negative_weight": 0.1,
        "behavior_weights": [1 / 3] * 3,
        "clamp_scores": True,
    }
    graph = BipartiteGraph(observed[0].to_sparse()).to(device)
    layer = torch_ops.make_propagation_layer(graph, "torch.sparse.mm")

    def propagate_eagerly():
        layers = [torch.cat([user_emb, item_emb])]
        for _ in range(3):
            layers.append(layer(layers[-1]))
        return torch.stack(layers).mean(0).split([8, 100])

    def compute_ranks_eagerly():
        scores = (user_emb @ item_emb.T).masked_fill(excluded_mask, -torch.inf)
        return [(scores >= scores.gather(1, targets[:, None])).sum(1).float()]

    function, baseline = {
        "chcf_loss": (
            make_forward_backward(lambda: chcf_loss(*tensors, pairs, **options), tensors),
            make_forward_backward(
                lambda: torch_ops.compute_loss_from_scores(
                    tensors[0] @ tensors[1].T, *tensors[2:], masks, options
                ),
                tensors,
            ),
        ),
        "propagate": (lambda: propagate(graph, user_emb, item_emb), propagate_eagerly),
        "top_k": (
            lambda: top_k(user_emb, item_emb, 10, exclude=pairs)[:1],
            lambda: (user_emb @ item_emb.T).masked_fill(excluded_mask, -torch.inf).topk(10)[:1],
        ),
        "rank_of": (
            lambda: [rank_of(user_emb, item_emb, targets, exclude=pairs)],
            compute_ranks_eagerly,
        ),
    }[op]
    assert_close(function(), baseline(), 1e-3)
    compare(
        f"{op}, 8 users × 100 items",
        function,
        {"eager PyTorch, precomputed masks": baseline},
        seconds_per_round=0.05,
    )
