"""`History`: the events of a set of users, grouped by (user, item) pair."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fastmb.data.interactions import Events, Interactions
from fastmb.data.removals import REMOVAL, Removals
from fastmb.data.vocabulary import get_cart_indices
from fastmb.ops.pairs import Pairs

MIN_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True, eq=False)
class History:
    """An entry is an index into `pairs.indices`. Each cached property is (num_entries,).

    Attributes:
        pairs: the touched pairs, on the CPU.
        event_indptr: (num_entries + 1,) int64; the range of each entry's events, oldest first.
        event_behaviors: (num_events,) uint8 indices into `behaviors`, or `REMOVAL`.
        event_times: (num_events,) int64 Unix milliseconds, or None.
    """

    behaviors: tuple[str, ...]
    pairs: Pairs
    event_indptr: np.ndarray
    event_behaviors: np.ndarray
    event_times: np.ndarray | None

    @classmethod
    def from_interactions(cls, data: Interactions) -> "History":
        return cls.from_events(data.behaviors, data.pairs.shape, list_events(data))

    @classmethod
    def from_events(
        cls, behaviors: tuple[str, ...], shape: tuple[int, int], events: Events
    ) -> "History":
        """Group `events`, which may include `REMOVAL`. Without times, they are oldest first.

        An event that repeats the pair, behaviour and time of another is dropped, and so is a
        removal from a pair that has no other event.
        """
        keys = events.user.astype(np.int64) * shape[1] + events.item
        columns = [keys] if events.time is None else [events.behavior, events.time, keys]
        order = np.lexsort(columns)
        keys, codes = keys[order], events.behavior[order].astype(np.uint8, copy=False)
        times = None if events.time is None else events.time[order]
        is_pair_start = _mark_changes(keys)
        starts = np.flatnonzero(is_pair_start)
        bits = np.left_shift(codes != REMOVAL, codes & 15, dtype=np.uint16)
        masks = np.bitwise_or.reduceat(bits, starts)

        is_kept = np.repeat(masks != 0, np.diff(starts, append=len(keys)))
        is_distinct = is_pair_start | _mark_changes(codes)
        is_kept &= is_distinct if times is None else is_distinct | _mark_changes(times)
        keys, masks = keys[starts][masks != 0], masks[masks != 0]
        return cls(
            behaviors,
            build_pairs(keys, shape, masks, len(behaviors)),
            np.append(np.flatnonzero(is_pair_start[is_kept]), is_kept.sum()),
            codes[is_kept],
            None if times is None else times[is_kept],
        )

    def select_users(self, users: np.ndarray) -> "History":
        """Return the history of the (B,) indices `users`, numbered from 0. -1 selects no events."""
        indptr, entries = self.get_entries(users)
        event_indptr, event_indices = gather_ranges(self.event_indptr, entries)
        arrays = indptr, self.items[entries], self.masks[entries].view(np.int16)
        indptr_tensor, items, masks = map(torch.from_numpy, arrays)
        return History(
            self.behaviors,
            Pairs.from_csr(indptr_tensor, items, masks, self.pairs.num_items, len(self.behaviors)),
            event_indptr,
            self.event_behaviors[event_indices],
            None if self.event_times is None else self.event_times[event_indices],
        )

    def get_entries(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row pointer and the entries of the (B,) indices `users`; -1 has no entry."""
        return gather_ranges(self.indptr, users)

    def count_entries(self, users: np.ndarray) -> np.ndarray:
        """Return the number of touched items of each of `users`; -1 has none."""
        return count_ranges(self.indptr, users)

    def find_entries(self, keys: np.ndarray) -> np.ndarray:
        """Return the entry of each of `keys` (user × num_items + item), or -1 if untouched."""
        return find_keys(self.keys, keys)

    def get_events(self) -> Events:
        """Invert `from_events`."""
        counts = np.diff(self.event_indptr)
        users, items = self.users.astype(np.int32).repeat(counts), self.items.repeat(counts)
        return Events(users, items, self.event_behaviors, self.event_times)

    def to_interactions(self, user_ids: np.ndarray, item_ids: np.ndarray) -> Interactions:
        """Invert `from_interactions`."""
        events, is_removal = self.get_events(), self.event_behaviors == REMOVAL
        log = None if events.time is None else events.select_rows(~is_removal)
        if events.time is None:  # an untimed removal counts as the last event of its pair
            is_removal &= self.is_removed.repeat(np.diff(self.event_indptr))
        removals = Removals(events.user, events.item, events.time).select_rows(is_removal)
        return Interactions(self.behaviors, user_ids, item_ids, self.pairs, log, removals=removals)

    def has_behavior(self, behavior: int) -> np.ndarray:
        """Return which entries have `behavior` in `current_masks`; -1 is the target."""
        return self.current_masks & 1 << behavior % len(self.behaviors) != 0

    def reduce_by_user(self, ufunc: np.ufunc, values: np.ndarray, empty_value: int) -> np.ndarray:
        """Reduce the (num_entries,) `values` over each user's entries, to (num_users,)."""
        has_entries = self.indptr[1:] > self.indptr[:-1]
        result = np.full(len(has_entries), empty_value, np.result_type(values, np.int64))
        result[has_entries] = ufunc.reduceat(
            values, self.indptr[:-1][has_entries], dtype=result.dtype
        )
        return result

    @cached_property
    def indptr(self) -> np.ndarray:
        """(num_users + 1,) row pointer."""
        return self.pairs.indptr.numpy()

    @cached_property
    def users(self) -> np.ndarray:
        return np.arange(len(self.pairs)).repeat(np.diff(self.indptr))

    @cached_property
    def items(self) -> np.ndarray:
        return self.pairs.indices.numpy()

    @cached_property
    def keys(self) -> np.ndarray:
        """user × num_items + item, in ascending order."""
        return self.users * self.pairs.num_items + self.items

    @cached_property
    def masks(self) -> np.ndarray:
        """uint16; bit k is set if behaviour k has occurred."""
        return self.pairs.masks.numpy().view(np.uint16)

    @cached_property
    def current_masks(self) -> np.ndarray:
        """`masks` without the cart bit where the item has been removed from the cart."""
        if not self.is_removed.any():
            return self.masks
        cart_bits = sum(1 << index for index in self._cart_indices)
        return np.where(self.is_removed, self.masks & ~np.uint16(cart_bits), self.masks)

    @cached_property
    def is_removed(self) -> np.ndarray:
        """True where the latest addition to or removal from the cart is a removal."""
        is_removal = self.event_behaviors == REMOVAL
        if not is_removal.any():
            return np.zeros(len(self.items), bool)
        positions = np.arange(1, len(is_removal) + 1)
        last_removals, last_additions = (
            np.maximum.reduceat(positions * event_mask, self.event_indptr[:-1])
            for event_mask in (is_removal, np.isin(self.event_behaviors, self._cart_indices))
        )
        return last_removals > last_additions

    @cached_property
    def last_times(self) -> np.ndarray:
        """The time of the latest event other than a removal. Requires `event_times`."""
        assert self.event_times is not None
        times = np.where(self.event_behaviors == REMOVAL, MIN_TIME, self.event_times)
        return np.maximum.reduceat(times, self.event_indptr[:-1])

    @cached_property
    def end_time(self) -> int:
        """The 99.5th percentile of `last_times`: unlike the maximum, it ignores wrong clocks."""
        return int(np.quantile(self.last_times, 0.995, method="higher"))

    @property
    def _cart_indices(self) -> list[int]:
        """The target behaviour is never undone, even if it is the cart."""
        return get_cart_indices(self.behaviors[:-1])


def list_events(data: Interactions) -> Events:
    """Return the events of `data`, followed by its removals."""
    return append_removals(data.get_events(), data.removals)


def append_removals(events: Events, removals: Removals | None) -> Events:
    """Return `events`, followed by `removals` with the behaviour code `REMOVAL`."""
    if removals is None:
        return events
    codes = np.full(len(removals.user), REMOVAL, np.uint8)
    return concat_events(events, Events(removals.user, removals.item, codes, removals.time))


def concat_events(first: Events, second: Events) -> Events:
    """Concatenate the events. The result has times only if both arguments do."""
    columns = zip(first, second, strict=True)
    return Events(*(np.concatenate([a, b]) for a, b in columns if a is not None and b is not None))


def build_pairs(
    keys: np.ndarray,
    shape: tuple[int, int],
    masks: np.ndarray | None = None,
    num_behaviors: int = 1,
) -> Pairs:
    """Build `Pairs` from ascending, distinct `keys` and their uint16 `masks` (default: 1)."""
    indptr = np.searchsorted(keys, np.arange(shape[0] + 1) * shape[1])
    masks = np.ones(len(keys), np.uint16) if masks is None else masks
    arrays = indptr, (keys % max(shape[1], 1)).astype(np.int32), masks.view(np.int16)
    indptr_tensor, items, mask_tensor = map(torch.from_numpy, arrays)
    return Pairs.from_csr(indptr_tensor, items, mask_tensor, shape[1], num_behaviors)


def find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index in `sorted_keys` of each of `keys`, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(keys.shape, -1)
    indices = np.searchsorted(sorted_keys, keys)
    return np.where(sorted_keys.take(indices, mode="clip") == keys, indices, -1)


def merge_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the ascending union of two ascending arrays, in linear time unlike `np.union1d`."""
    keys = np.sort(np.concatenate([first, second]), kind="stable")
    return keys[_mark_changes(keys)]


def _mark_changes(values: np.ndarray) -> np.ndarray:
    """Return the mask of the first element and of those that differ from their predecessor."""
    is_change = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_change[1:])
    return is_change


def count_ranges(indptr: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the length of each of `rows` of a row pointer; row -1 is empty."""
    return indptr[rows + 1] - indptr[np.maximum(rows, 0)]


def gather_ranges(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the index ranges of `rows`. Return their row pointer and their elements."""
    lengths, new_indptr = count_ranges(indptr, rows), np.zeros(len(rows) + 1, np.int64)
    np.cumsum(lengths, out=new_indptr[1:])
    return new_indptr, np.arange(new_indptr[-1]) + (indptr[rows] - new_indptr[:-1]).repeat(lengths)
