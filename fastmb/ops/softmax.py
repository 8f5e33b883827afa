"""`logsumexp_scores` and `softmax_loss`: the public functions and their argument checks."""

import math
import numbers

import torch
from torch import Tensor

from fastmb.ops import backends, checks, numerics
from fastmb.ops.fused_loss import REDUCTIONS
from fastmb.ops.registration import is_plain_eager
from fastmb.ops.softmax_dispatch import SOFTMAX_LOSS


def logsumexp_scores(
    queries: Tensor, keys: Tensor, *, temperature: float | Tensor = 1.0, backend: str = "auto"
) -> Tensor:
    """`(queries @ keys.T / temperature).logsumexp(1)`, without storing the B × V scores.

    Args:
        queries, keys, temperature, backend: as for `softmax_loss`.

    Returns:
        (B,): float32 (float64 if either table is), and NaN if either is not finite.
    """
    _check_tables(queries, keys)
    return _compute_loss(queries, keys, None, temperature, "none", backend)


def softmax_loss(
    queries: Tensor,
    keys: Tensor,
    targets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """`F.cross_entropy(queries @ keys.T / temperature, targets)`, without storing the B × V scores.

    Args:
        queries: (B, d), with d from 1 to 1,024.
        keys: (V, d), with V >= 1. It may be the same tensor as `queries`.
        targets: (B,) row indices of `keys`. There is no `ignore_index`: an index out of range
            raises IndexError on a CPU, and gives NaN on a GPU.
        temperature: a positive number, or a tensor of one element, which gets a gradient.
        reduction: "mean" (0 if B = 0), "sum", or "none" for a (B,) result.
        backend: "auto", "reference", "cpp", "avx512", "avx2", "portable" or "triton".

    Returns:
        A scalar, or (B,) if `reduction` is "none": float32 (float64 if either table is), and NaN
        if either is not finite. It has first derivatives, in reverse mode.
    """
    _check_tables(queries, keys)
    if not isinstance(targets, Tensor):
        raise TypeError(f"targets must be a tensor; got {type(targets)}")
    checks.check_indices("targets", targets)
    checks.check_device("targets", targets.device, queries)
    if targets.shape != queries.shape[:1]:
        raise ValueError(
            f"targets must have shape ({queries.shape[0]},), an index for each row of queries; "
            f"got {tuple(targets.shape)}"
        )
    checks.check_choice("reduction", reduction, REDUCTIONS)
    return _compute_loss(queries, keys, targets.long(), temperature, reduction, backend)


def _check_tables(queries: Tensor, keys: Tensor) -> None:
    dim = checks.check_embedding_table("queries", queries)
    checks.check_matrix("keys", keys)
    checks.check_device("keys", keys.device, queries)
    if keys.shape[0] == 0 or keys.shape[1] != dim:
        raise ValueError(
            f"keys must have at least one row and dim {dim}, as queries has; "
            f"got shape {tuple(keys.shape)}"
        )


def _check_temperature(temperature: float | Tensor, queries: Tensor) -> None:
    if isinstance(temperature, Tensor):
        if temperature.numel() != 1:
            raise ValueError(
                f"temperature must have one element; got shape {tuple(temperature.shape)}"
            )
        if not temperature.is_cpu:
            checks.check_device("temperature", temperature.device, queries)
        if not (temperature.is_cpu and is_plain_eager(temperature)):
            return  # reading the value would sync or break a trace
        temperature = temperature.item()
    if not isinstance(temperature, (float, int, numbers.Real)):
        raise TypeError(f"temperature must be a number or a tensor; got {type(temperature)}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be finite and positive; got {temperature}")


def _compute_loss(
    queries: Tensor,
    keys: Tensor,
    targets: Tensor | None,
    temperature: float | Tensor,
    reduction: str,
    backend: str,
) -> Tensor:
    backends.check_backend_name(backend, "triton")
    _check_temperature(temperature, queries)
    if isinstance(temperature, Tensor):
        # Autograd differentiates the division. An unchecked value that is not positive gives NaN.
        divisor = temperature.where(temperature > 0, math.nan).reshape(())
        queries, temperature = queries.to(numerics.get_compute_dtype(queries, keys)) / divisor, 1.0
    # A reduced loss computes its gradients in the same pass. The op cannot read the grad mode.
    is_fused = reduction != "none" and torch.is_grad_enabled()
    compute_grads = (is_fused and queries.requires_grad, is_fused and keys.requires_grad)
    options = (reduction, float(temperature), backend)
    return SOFTMAX_LOSS(queries, keys, targets, None, *compute_grads, *options)[0]
