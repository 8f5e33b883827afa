"""User-item interactions per behaviour, with the mapping to external ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.sparse on first use

from fastmb.data.removals import Removals
from fastmb.data.vocabulary import get_cart_indices
from fastmb.ops.pairs import MAX_BEHAVIORS, Pairs


class Events(NamedTuple):
    """(num_events,) arrays of user, item and behaviour indices and, optionally, Unix ms times."""

    user: np.ndarray
    item: np.ndarray
    behavior: np.ndarray
    time: np.ndarray | None = None

    def select_rows(self, keep_mask: np.ndarray) -> "Events":
        """Return the events selected by the (num_events,) boolean `keep_mask`."""
        if keep_mask.all():
            return self
        time = None if self.time is None else self.time[keep_mask]
        return Events(self.user[keep_mask], self.item[keep_mask], self.behavior[keep_mask], time)


def _to_datetime(milliseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=int(milliseconds))


@dataclass(frozen=True, eq=False, repr=False)
class Interactions:
    """Binary users × items matrices, one per behaviour, in funnel order with the target last.

    Construct with `from_matrices`, `read_events` or `read_split`.

    Attributes:
        behaviors: the behaviours' names.
        user_ids, item_ids: the (num_users,) and (num_items,) external ids.
        pairs: all behaviours as `Pairs`, for the ops.
        log: the individual events, or None if they have no times.
        notes: the reader's diagnostics, such as dropped rows, one line each.
        removals: the removals from the cart, or None. They create no user, item or pair.
        unmatched_removals: the removals whose user, item or cart behaviour has no event here, with
            external ids in place of indices, or None. A warm start applies them to the old events.
        has_calendar: False if the times in `log` give only an order, and no dates.
    """

    behaviors: tuple[str, ...]
    user_ids: np.ndarray
    item_ids: np.ndarray
    pairs: Pairs
    log: Events | None = None
    notes: list[str] = field(default_factory=list)
    removals: Removals | None = None
    has_calendar: bool = True
    unmatched_removals: Removals | None = None

    @classmethod
    def from_matrices(cls, matrices: Mapping[str, Any]) -> "Interactions":
        """Build from `{"view": ..., "cart": ..., "buy": ...}` of sparse (num_users, num_items)
        matrices. The ids are the row and column indices.
        """
        if not isinstance(matrices, Mapping):
            raise TypeError(
                "matrices must map each behaviour name to a sparse matrix; "
                f"got {type(matrices).__name__}"
            )
        pairs = Pairs.from_matrices(list(matrices.values()))
        return cls(
            tuple(map(str, matrices)), np.arange(len(pairs)), np.arange(pairs.num_items), pairs
        )

    @classmethod
    def from_events(
        cls,
        behaviors: Sequence[str],
        user_ids: np.ndarray,
        item_ids: np.ndarray,
        events: Events,
        removals: Removals | None = None,
    ) -> "Interactions":
        """Build from `events`, whose indices into the other arguments are not range-checked."""
        keys = events.user.astype(np.int64)
        keys *= len(item_ids)
        keys += events.item
        keys *= MAX_BEHAVIORS
        keys += events.behavior
        pairs = Pairs.from_keys(keys, (len(user_ids), len(item_ids)), len(behaviors))
        log = None if events.time is None else events
        return cls(tuple(behaviors), user_ids, item_ids, pairs, log, removals=removals)

    @classmethod
    def from_events_reindexed(
        cls,
        behaviors: Sequence[str],
        user_ids: np.ndarray,
        item_ids: np.ndarray,
        events: Events,
        removals: Removals | None = None,
    ) -> "Interactions":
        """Like `from_events`, but drop users and items with no events and reindex the rest."""
        ids = {"user": user_ids, "item": item_ids}
        has_events = {axis: np.zeros(len(ids[axis]), bool) for axis in ids}
        for axis, mask in has_events.items():
            mask[getattr(events, axis)] = True
        unmatched = None
        if removals is not None:
            is_matched = has_events["user"][removals.user] & has_events["item"][removals.item]
            is_matched &= bool(get_cart_indices(behaviors))
            if not is_matched.all():
                user, item, time = removals.select_rows(~is_matched)
                unmatched = Removals(user_ids[user], item_ids[item], time)
                removals = removals.select_rows(is_matched)
        for axis, mask in has_events.items():
            if not mask.all():
                new_indices = mask.cumsum(dtype=np.int32) - 1
                remapped: Any = {axis: new_indices[getattr(events, axis)]}
                ids[axis], events = ids[axis][mask], events._replace(**remapped)
                if removals is not None:
                    remapped = {axis: new_indices[getattr(removals, axis)]}
                    removals = removals._replace(**remapped)
        data = cls.from_events(behaviors, ids["user"], ids["item"], events, removals)
        return replace(data, unmatched_removals=unmatched)

    @property
    def num_users(self) -> int:
        return len(self.user_ids)

    @property
    def num_items(self) -> int:
        return len(self.item_ids)

    @property
    def time_range(self) -> tuple[datetime, datetime] | None:
        """The earliest and latest event times in UTC, or None if there are no dates."""
        if (
            not self.has_calendar
            or self.log is None
            or self.log.time is None
            or not len(self.log.time)
        ):
            return None
        return _to_datetime(self.log.time.min()), _to_datetime(self.log.time.max())

    def __contains__(self, behavior: object) -> bool:
        """Return whether `behavior` is one of the behaviour names."""
        return behavior in self.behaviors

    def __iter__(self) -> Iterator[str]:
        """Iterate over the behaviour names, in funnel order."""
        return iter(self.behaviors)

    def __getitem__(self, behavior: str) -> "scipy.sparse.csr_matrix":
        """Return the binary (num_users, num_items) CSR matrix of `behavior`."""
        if behavior not in self.behaviors:
            raise KeyError(
                f"unknown behavior {behavior!r}; expected one of {', '.join(self.behaviors)}"
            )
        pairs = self.pairs.only(self.behaviors.index(behavior))
        arrays = (pairs.masks.float().numpy(), pairs.indices.numpy(), pairs.indptr.numpy())
        return scipy.sparse.csr_matrix(arrays, shape=pairs.shape)

    def count_pairs(self) -> dict[str, int]:
        """Return the number of user-item pairs per behaviour."""
        masks = self.pairs.masks
        return {
            name: int((masks >> k & 1).count_nonzero()) for k, name in enumerate(self.behaviors)
        }

    def get_events(self) -> Events:
        """Return `log` or, if it is None, one untimed event per pair and behaviour."""
        if self.log is not None:
            return self.log
        masks, behavior_indices = self.pairs.masks.numpy(), range(len(self.behaviors))
        entries = [np.flatnonzero(masks >> k & 1) for k in behavior_indices]
        entry_indices = np.concatenate(entries)
        behavior = np.repeat(np.array(behavior_indices, np.uint8), list(map(len, entries)))
        return Events(
            self.pairs.get_row_indices().numpy()[entry_indices],
            self.pairs.indices.numpy()[entry_indices],
            behavior,
        )

    def with_events(self, events: Events) -> "Interactions":
        """Return `Interactions` with the same ids and behaviours, built from `events` alone."""
        return self.from_events(self.behaviors, self.user_ids, self.item_ids, events)

    def with_notes(self, notes: list[str]) -> "Interactions":
        """Return a shallow copy with `notes` replaced."""
        return replace(self, notes=notes)

    def summary(self) -> str:
        """Return `notes`, the sizes and the time range as human-readable text."""
        pairs = ", ".join(f"{name} {count:,}" for name, count in self.count_pairs().items())
        lines = [
            *self.notes,
            f"Users: {self.num_users:,}; items: {self.num_items:,}; pairs: {pairs}",
        ]
        if time_range := self.time_range:
            lines.append(
                f"Times: {time_range[0]:%Y-%m-%d %H:%M} to {time_range[1]:%Y-%m-%d %H:%M} UTC"
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.count_pairs().items())
        return f"Interactions({self.num_users:,} users, {self.num_items:,} items; {counts})"
