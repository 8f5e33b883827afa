"""The `allow` and `block` arguments: items for all users, or items per user."""

import itertools
import numbers
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastmb.data.id_files import FILE_SUFFIXES, read_id_file
from fastmb.data.ids import IdIndex, to_id_array
from fastmb.data.vocabulary import get_column_role
from fastmb.inference.candidates import Eligibility, ItemSubset
from fastmb.inference.history import merge_keys
from fastmb.inference.user_rows import UserRows
from fastmb.settings import Exclude

# A filter that removes up to this many items is applied per pair, which copies no item vectors and
# leaves most stored lists valid.
MAX_SPARSE_BLOCK_ITEMS = 128


class ItemFilter:
    """Resolves `allow` and `block` against `items`. Each is None, item ids, a mapping from a user
    to item ids, a table with a user and an item column, or the `Path` of a file.
    Unknown items match nothing.

    Attributes:
        item_mask: (num_items,) the items that are allowed for all users, or None for all items.
        subset_mask: `item_mask`, or None if `get_eligibility` applies it as blocked pairs.
    """

    def __init__(self, items: IdIndex, allow: Any, block: Any) -> None:
        self.num_items = len(items.ids)
        self.item_mask: np.ndarray | None = None
        self._user_filters: dict[str, tuple[UserRows, np.ndarray]] = {}
        self._subsets: dict[int, ItemSubset] = {}
        for name, value in (("allow", allow), ("block", block)):
            if value is None:
                continue
            user_ids, item_ids = _read_filter(name, value)
            indices = items.get_indices(item_ids)
            _check_unknown_ids(name, item_ids[indices < 0], isinstance(value, str))
            if name == "allow" and user_ids is not None and not len(user_ids):
                raise ValueError(
                    "allow has no users, so it would restrict none; pass None for that"
                )
            if user_ids is not None:
                # A user who maps to no items has a row that no item follows.
                indices = np.pad(indices, (0, len(user_ids) - len(indices)), constant_values=-1)
                self._user_filters[name] = UserRows(user_ids), indices
                continue
            if self.item_mask is None:
                self.item_mask = np.full(self.num_items, name == "block")
            self.item_mask[indices[indices >= 0]] = name == "allow"
        self.subset_mask, self._blocked_items = self.item_mask, np.empty(0, np.int64)
        if self.item_mask is not None and (~self.item_mask).sum() <= MAX_SPARSE_BLOCK_ITEMS:
            self.subset_mask, self._blocked_items = None, np.flatnonzero(~self.item_mask)

    @property
    def is_per_user(self) -> bool:
        return bool(self._user_filters)

    @property
    def is_empty(self) -> bool:
        return self.item_mask is None and not self.is_per_user

    def count_pairs(self, user_ids: np.ndarray) -> np.ndarray | int:
        """Return the number of allowed or blocked pairs of each of `user_ids`."""
        tables = (rows for rows, _ in self._user_filters.values())
        counts = (rows.count_rows(rows.users.get_indices(user_ids)) for rows in tables)
        return sum(counts, len(self._blocked_items))

    def get_subset(self, item_vectors: Tensor) -> ItemSubset | None:
        """Return `item_mask` with its rows of `item_vectors`, which are gathered once."""
        if self.item_mask is not None and id(item_vectors) not in self._subsets:
            items = np.flatnonzero(self.item_mask)
            vectors = item_vectors.index_select(0, torch.from_numpy(items).to(item_vectors.device))
            self._subsets[id(item_vectors)] = ItemSubset(self.item_mask, items, vectors)
        return self._subsets.get(id(item_vectors))

    def get_eligibility(
        self, user_ids: np.ndarray, item_vectors: Tensor, exclude: Exclude
    ) -> Eligibility:
        """Return the filters of the batch `user_ids`. A user whom `allow` omits is unrestricted."""
        keys, is_restricted = {}, None
        for name, (rows, items) in self._user_filters.items():
            groups = rows.users.get_indices(user_ids)
            batch_rows, table_rows = rows.select_rows(groups)
            pair_keys = batch_rows * self.num_items + items[table_rows]
            keys[name] = np.unique(pair_keys[items[table_rows] >= 0])
            if name == "allow":
                is_restricted = groups >= 0
        if len(self._blocked_items):
            row_keys = np.arange(len(user_ids))[:, None] * self.num_items
            pair_keys = (row_keys + self._blocked_items).ravel()
            keys["block"] = merge_keys(keys["block"], pair_keys) if "block" in keys else pair_keys
        subset = None if self.subset_mask is None else self.get_subset(item_vectors)
        return Eligibility(exclude, subset, keys.get("block"), keys.get("allow"), is_restricted)


def _check_unknown_ids(name: str, unknown_ids: np.ndarray, may_be_path: bool) -> None:
    """Raise an error for a value that is no id at all, since it would silently filter nothing."""
    for value in unknown_ids.tolist():
        if not isinstance(value, str | bytes | numbers.Number | uuid.UUID):
            raise TypeError(f"{name} must contain item ids; got a {type(value).__name__}")
        if may_be_path and (os.sep in str(value) or str(value).lower().endswith(FILE_SUFFIXES)):
            raise ValueError(
                f"{name} has the unknown item {value!r}; pass a file as a pathlib.Path"
            )


def _read_filter(name: str, value: Any) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the user ids, or None if `value` applies to all users, and the item ids."""
    if isinstance(value, os.PathLike):
        columns, _ = read_id_file(os.fspath(value), ("item", "user"))
        user_ids = to_id_array(columns["user"]) if "user" in columns else None
        return user_ids, to_id_array(columns["item"])
    keys = value if isinstance(value, Mapping) and len(value) == 2 else ()
    if {get_column_role(str(key)) for key in keys} == {"user", "item"}:
        value = pd.DataFrame(value)  # a mapping of columns, not of users
    if isinstance(value, Mapping):
        # Read per user, a mapping such as item → stock would silently filter nothing.
        if any(map(pd.api.types.is_scalar, value.values())):
            raise ValueError(
                f"{name} must map each user to a list of items; got a single value. "
                f"If its keys are items for all users, pass list({name})"
            )
        user_ids = to_id_array(list(value))
        item_lists = [to_id_array(item_ids).tolist() for item_ids in value.values()]
        lengths = np.array([len(item_ids) for item_ids in item_lists], np.int64)
        user_ids = np.concatenate([user_ids.repeat(lengths), user_ids[lengths == 0]])
        return user_ids, to_id_array(list(itertools.chain.from_iterable(item_lists)))
    if not hasattr(value, "columns"):
        return None, to_id_array(value)
    names = list(getattr(value, "column_names", value.columns))  # the former is PyArrow's
    users, items = (
        [column for column in names if get_column_role(str(column)) == role]
        for role in ("user", "item")
    )
    if len(items) != 1 or len(users) != min(len(names) - 1, 1):
        raise ValueError(
            f"{name} must have an `item` column and, to apply per user, a `user` column; "
            f"got the columns {names}"
        )
    return to_id_array(value[users[0]]) if users else None, to_id_array(value[items[0]])
