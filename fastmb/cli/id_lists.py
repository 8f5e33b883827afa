"""Parses the values of --users, --items, --allow and --block, and checks them against a model."""

import csv
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastmb.cli.terminal import print_stderr
from fastmb.data.id_files import FILE_SUFFIXES, read_id_file

if TYPE_CHECKING:
    import pandas as pd

    from fastmb.data.ids import IdIndex

# The first role is required. A file that also has the second one is a per-user filter.
FLAG_ROLES = {
    "--users": ("user",),
    "--items": ("item",),
    "--allow": ("item", "user"),
    "--block": ("item", "user"),
}


@dataclass(frozen=True)
class IdList:
    """One `value` of `flag`, with its ids by role ("user" or "item")."""

    flag: str
    value: str
    is_file: bool
    ids: dict[str, list[str]]


def parse_id_lists(flag: str, values: list[str] | None) -> list[IdList]:
    """Parse each of `values`: a file path, or ids separated by commas or line breaks."""
    id_lists = [_parse_value(flag, value) for value in values or []]
    if len({len(id_list.ids) for id_list in id_lists}) > 1:
        raise ValueError(f"{flag} cannot combine a per-user file with a list for all users")
    return id_lists


def check_id_lists(id_lists: list[IdList], users: "IdIndex", items: "IdIndex") -> None:
    """Raise ValueError if a list matches none of `users` or `items`; report other unknown ids."""
    from fastmb.data.ids import to_id_array

    for id_list in id_lists:
        flag, value = id_list.flag, id_list.value
        for role, ids in id_list.ids.items():
            index = users if role == "user" else items
            unique_ids = list(dict.fromkeys(ids))
            unknown_count = int((index.get_indices(to_id_array(unique_ids)) < 0).sum())
            if 0 < unknown_count < len(unique_ids):
                print_stderr(
                    f"{flag}: the model does not have {unknown_count:,} of these "
                    f"{len(unique_ids):,} {role}s"
                )
            elif unknown_count and id_list.is_file:
                raise ValueError(
                    f"{flag} {value}: none of its {unknown_count:,} {role} ids, such as "
                    f"{ids[0]!r:.80}, is in the model"
                )
            # A user id that is unknown and not a path gets the fallback list.
            elif unknown_count and (role == "item" or os.path.dirname(value)):
                raise ValueError(
                    f"{flag} {value:.200}: no such file, and no such {role} id in the model"
                )


def merge_id_lists(id_lists: list[IdList]) -> "list[str] | pd.DataFrame | None":
    """Return the concatenated ids, a (user, item) frame for per-user files, or None if no lists."""
    if not id_lists:
        return None
    columns = {
        role: [cell for id_list in id_lists for cell in id_list.ids[role]]
        for role in id_lists[0].ids
    }
    if len(columns) == 1:
        return next(iter(columns.values()))
    import pandas as pd

    return pd.DataFrame(columns, columns=["user", "item"], dtype=object)


def _parse_value(flag: str, value: str) -> IdList:
    roles = FLAG_ROLES[flag]
    # Not `isfile`, which is false for a pipe such as /dev/stdin.
    if is_file := os.path.exists(value) and not os.path.isdir(value):
        ids, has_header = read_id_file(value, roles)
    elif value.lower().endswith(FILE_SUFFIXES):
        raise FileNotFoundError(f"{value}: no such file")
    else:
        cells = (cell.strip() for row in csv.reader(value.splitlines()) for cell in row)
        ids, has_header = {roles[0]: list(filter(None, cells))}, False
    # A header with no rows is a complete export of an empty set, which is a valid block list.
    if not ids[roles[0]] and not (flag == "--block" and has_header):
        raise ValueError(f"{flag} {value!r} has no {roles[0]} ids")
    return IdList(flag, value, is_file, ids)
