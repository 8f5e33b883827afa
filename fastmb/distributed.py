"""Collectives over a process group. In a single process, each one is the identity."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Communicator:
    """The ranks of `group`, or a single process if `group` is None.

    Rows are sharded round-robin, because users and items are often sorted by activity.
    """

    def __init__(self, group: Any = None) -> None:
        self.world_size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        self.group = group if self.world_size > 1 else None

    def shard_rows(self, rows: Tensor) -> Tensor:
        """Return the view `rows[rank::world_size]`."""
        return rows if self.group is None else rows[self.rank :: self.world_size]

    def all_gather_rows(self, shard: Tensor, row_count: int) -> Tensor:
        """Invert `shard_rows`: return the (row_count, ...) tensor. All ranks must call this."""
        if self.group is None:
            return shard
        # all_gather needs equal shapes, and shard lengths differ by up to 1.
        padded_shard = shard.new_zeros(-(-row_count // self.world_size), *shard.shape[1:])
        padded_shard[: len(shard)] = shard.detach()
        shards = [torch.empty_like(padded_shard) for _ in range(self.world_size)]
        dist.all_gather(shards, padded_shard, group=self.group)
        return torch.stack(shards, 1).flatten(0, 1)[:row_count]

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place and return it. All ranks must call this."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast_object(self, value: Any) -> Any:
        """Broadcast the picklable `value` from rank 0 and return it. All ranks must call this."""
        values = [value]
        if self.group is not None:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]


SINGLE_PROCESS = Communicator()
