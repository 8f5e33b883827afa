"""Splits the users × items block into tiles of bounded size."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastmb.kernels.arguments import PairArrays

TILE_PAIRS = {"cpu": 2**19}
DEFAULT_TILE_PAIRS = 2**23


def iter_item_tiles(name: str, pairs: PairArrays, num_items: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield each tile's slice of items and its (B, tile size) behaviour masks."""
    num_users, device = len(pairs.rows), pairs.rows.device
    user, entry = pairs.get_entry_indices(name)
    item = pairs.indices[entry].long()
    is_unsorted = (item[1:] <= item[:-1]) & (user[1:] == user[:-1])
    if ((item < 0) | (item >= num_items)).any() or is_unsorted.any():
        raise IndexError(f"{name} has item indices that are out of range or out of order")
    item, order = item.sort()
    user, mask = user[order], pairs.masks[entry[order]]

    tile_size = max(1, TILE_PAIRS.get(device.type, DEFAULT_TILE_PAIRS) // max(num_users, 1))
    starts = torch.arange(0, num_items + tile_size, tile_size, device=device)
    boundaries = torch.searchsorted(item, starts).tolist()
    for n, start in enumerate(range(0, num_items, tile_size)):
        stop, entries = min(start + tile_size, num_items), slice(boundaries[n], boundaries[n + 1])
        masks = mask.new_zeros(num_users, stop - start)
        masks[user[entries], item[entries] - start] = mask[entries]
        yield slice(start, stop), masks
