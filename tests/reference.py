"""The ops as the papers write them: dense, in float64, and differentiated by autograd."""

import torch

from fastmb import Pairs

PENALTIES = {"square": torch.square, "linear": lambda x: x, "exp": torch.expm1}


def chcf_loss(users, items, *args, **options):
    return chcf_loss_from_scores(users.double() @ items.double().T, *args, **options)


def chcf_loss_from_scores(
    scores,
    user_bounds,
    item_bounds,
    observed,
    *,
    alpha=0.5,
    negative_weight=0.1,
    behavior_weights=None,
    penalty="square",
    hinge=True,
    clamp_scores=False,
    reduction="sum",
):
    """`observed` is (K, B, V) booleans."""
    scores = scores.double().relu() if clamp_scores else scores.double()
    bounds = torch.einsum("uk,vk->kuv", user_bounds.double(), item_bounds.double())
    violation = torch.where(observed, bounds - scores, scores - alpha * bounds)
    terms = PENALTIES[penalty](violation.relu() if hinge else violation.abs())
    terms = torch.where(observed, terms, negative_weight * terms).sum(2)
    loss = terms.new_tensor(behavior_weights or [1 / len(observed)] * len(observed)) @ terms
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / max(len(loss), 1)}[reduction]


def propagate(adjacency, users, items, layers, combine="mean"):
    adjacency, users, items = adjacency.double(), users.double(), items.double()
    degrees = adjacency.sum(1, keepdim=True) * adjacency.sum(0, keepdim=True)
    normalized = adjacency / degrees.sqrt().where(degrees > 0, 1)
    layer_outputs = [(users, items)]
    for _ in range(layers):
        layer_outputs.append(
            (normalized @ layer_outputs[-1][1], normalized.T @ layer_outputs[-1][0])
        )
    return [getattr(torch.stack(side), combine)(0) for side in zip(*layer_outputs, strict=True)]


def cascade(model, observed, users=None, items=None):
    """The users and items of the `CascadeGCN` `model` in one table. `observed` is (K, U, V)."""
    if users is None:
        users, items = model.user_embedding.weight, model.item_embedding.weight
    blocks = []
    for k, adjacency in enumerate(observed):
        if k and model.user_transforms is not None:
            users = users @ model.user_transforms[k - 1].double()
            items = items @ model.item_transforms[k - 1].double()
        users, items = propagate(adjacency, users, items, model.layers[k], model.combine)
        blocks.append(torch.cat([users, items]))
    return {"sum": sum(blocks), "last": blocks[-1], "concat": torch.cat(blocks, 1)}[model.aggregate]


def top_k(users, items, k, excluded):
    scores = (users.double() @ items.double().T).masked_fill(excluded, -torch.inf)
    scores = torch.nn.functional.pad(scores, (0, k), value=-torch.inf)
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return scores[:, :k], order[:, :k].where(scores[:, :k] > -torch.inf, -1)


def rank_of(users, items, targets, excluded):
    scores = users.double() @ items.double().T
    outranks_target = scores[:, None] >= scores.gather(1, targets.clamp(min=0))[..., None]
    is_other_item = torch.arange(len(items), device=targets.device) != targets[..., None]
    return (1 + (outranks_target & is_other_item & ~excluded[:, None]).sum(2)).where(
        targets >= 0, -1
    )


def make_pairs(observed):
    return Pairs.from_matrices([matrix.to_sparse() for matrix in observed]).to(observed.device)


def assert_close(actual, expected, tolerance=2e-5):
    """Rounding errors in a sum scale with its largest terms, so the tolerance does too."""
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)
