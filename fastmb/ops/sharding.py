"""The collectives of a loss whose items are sharded across the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CHECKSUM_MODULUS = 4093  # a prime, so small that the sum over 4,096 ranks is exact in float32


class _AllReduceGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, *embeddings: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(emb.view_as(emb) for emb in embeddings)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # autograd cannot differentiate the collective
            raise RuntimeError("chcf_loss with a group does not support create_graph=True")
        packed = torch.cat(grads, 1)
        dist.all_reduce(packed, group=ctx.group)
        return None, *packed.split([grad.shape[1] for grad in grads], 1)


class _AllReduceLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, loss: Tensor, users: Tensor) -> Tensor:
        # A checksum of `users` shares the loss's collective, so the check adds no round trip.
        positions = torch.arange(1, len(users) + 1, device=users.device)
        checksum = ((users + 1) * positions).sum(0, keepdim=True) % _CHECKSUM_MODULUS
        dist.all_reduce(totals := torch.cat([loss.flatten(), checksum]), group=group)
        is_mismatch = totals[-1] != checksum[0] * dist.get_world_size(group)
        if is_mismatch.is_cpu and not torch.compiler.is_compiling() and is_mismatch:
            raise ValueError(
                "positives selects different users on the ranks of group; every rank must pass "
                "the same users in the same order"
            )
        return totals[:-1].view(loss.shape).masked_fill(is_mismatch, torch.nan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, grad, None


def all_reduce_gradients(group: Any, *embeddings: Tensor) -> tuple[Tensor, ...]:
    """Identity on replicated (B, *) `embeddings`; backward sums their gradients over `group`."""
    return _AllReduceGradients.apply(group, *embeddings)


def all_reduce_loss(group: Any, loss: Tensor, users: Tensor) -> Tensor:
    """Sum `loss` over `group`. Backward passes the gradient to the local term unchanged.

    If the ranks' (B,) `users` differ, a CPU raises ValueError and a GPU returns NaN.
    """
    return _AllReduceLoss.apply(group, loss, users)
