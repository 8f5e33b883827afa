"""`top_k`, `rank_of` and `score_pairs`: the functions and their argument checks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastmb.kernels.arguments import PairArrays
from fastmb.ops import backends, checks, ranking_dispatch
from fastmb.ops.pairs import Pairs, validate_pairs


def top_k(
    user_emb: Tensor,
    item_emb: Tensor,
    k: int,
    *,
    exclude: Pairs | Sequence[Any] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Each user's k highest-scoring items by dot product, without storing the B × V scores.

    Args:
        user_emb: (B, d).
        item_emb: (V, d).
        k: the length of each list.
        exclude: pairs to exclude, such as `pairs.only(-1)[users]`, or sparse (B, V) matrices.
        backend: "auto", "reference", "cpp", "avx512", "avx2", "portable" or "triton".

    Returns:
        Scores and item indices, both (B, k): by descending score, ties by lower index. Rows with
        fewer than k eligible items are padded with -inf and -1. Both are constants in every
        mode of autograd, like the result of `detach`.
    """
    inputs = _validate_inputs(user_emb, item_emb, exclude, backend)
    return ranking_dispatch.TOP_K(*inputs, checks.check_integer("k", k, minimum=1), backend)


def rank_of(
    user_emb: Tensor,
    item_emb: Tensor,
    targets: Tensor,
    *,
    exclude: Pairs | Sequence[Any] | None = None,
    backend: str = "auto",
) -> Tensor:
    """The rank of each target among all items, without storing the B × V scores.

    The rank is 1 plus the number of other items, not excluded, that score at least as much: ties
    count against the target. A target is ranked even if it is excluded itself.

    Args:
        user_emb: (B, d).
        item_emb: (V, d).
        targets: item indices, (B,), or (B, T) padded with -1.
        exclude: as for `top_k`.
        backend: as for `top_k`.

    Returns:
        int64 ranks in the shape of `targets`, with -1 for padding.
    """
    inputs = _validate_inputs(user_emb, item_emb, exclude, backend)
    targets = checks.convert_indices("targets", targets)
    checks.check_device("targets", targets.device, user_emb)
    if targets.dim() not in (1, 2) or targets.shape[0] != user_emb.shape[0]:
        raise ValueError(
            f"targets must have shape (B,) or (B, T) with B = {user_emb.shape[0]}; "
            f"got {tuple(targets.shape)}"
        )
    if targets.dim() == 2:
        return ranking_dispatch.RANK_OF(*inputs, targets, backend)
    return ranking_dispatch.RANK_OF(*inputs, targets.unsqueeze(1), backend).squeeze(1)


def score_pairs(
    user_emb: Tensor, item_emb: Tensor, users: Tensor, items: Tensor, *, backend: str = "auto"
) -> Tensor:
    """The dot product of `user_emb[users[i]]` and `item_emb[items[i]]` for each i, with the bits
    that `top_k` returns on the same backend, without gathering the rows.

    On a CPU, an index out of range raises IndexError, and a score that is not finite ValueError.
    On a GPU, an index out of range gives NaN.

    Args:
        user_emb: (U, d).
        item_emb: (V, d).
        users, items: (n,) indices.
        backend: as for `top_k`.

    Returns:
        (n,) float32 scores (float64 if either input is), with no gradient.
    """
    checks.check_embeddings(user_emb, item_emb)
    backends.check_backend_name(backend, "triton")
    users, items = checks.convert_indices("users", users), checks.convert_indices("items", items)
    checks.check_device("users", users.device, user_emb)
    checks.check_device("items", items.device, user_emb)
    if users.dim() != 1 or users.shape != items.shape:
        raise ValueError(
            "users and items must have one shape (n,); "
            f"got {tuple(users.shape)} and {tuple(items.shape)}"
        )
    return ranking_dispatch.SCORE_PAIRS(user_emb, item_emb, users, items, backend)


def _validate_inputs(
    user_emb: Tensor, item_emb: Tensor, exclude: Pairs | Sequence[Any] | None, backend: str
) -> tuple[Tensor, ...]:
    checks.check_embeddings(user_emb, item_emb)
    backends.check_backend_name(backend, "triton")
    if exclude is None:
        return user_emb, item_emb, *PairArrays.empty(user_emb.shape[0], user_emb.device)
    pairs = validate_pairs("exclude", exclude, user_emb, item_emb.shape[0])
    return user_emb, item_emb, pairs.indptr, pairs.indices, pairs.masks, pairs.rows
