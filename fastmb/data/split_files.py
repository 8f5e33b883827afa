"""Reads the train/test split directories that papers publish."""

import os
from pathlib import Path

import numpy as np

from fastmb.data.interactions import Events, Interactions
from fastmb.data.vocabulary import BEHAVIOR_ALIASES, get_funnel_stage


def is_split(source: str | os.PathLike[str]) -> bool:
    """Return whether `source` is a directory that contains test.txt."""
    return Path(source).is_dir() and any(
        p.name.lower() == "test.txt" for p in Path(source).iterdir()
    )


def read_split(folder: str | os.PathLike[str]) -> tuple[Interactions, Interactions]:
    """Return the training data and the test purchases of a published split, with shared ids.

    The directory `folder` has one text file per behaviour (`view.txt` or `pv.txt`, `cart.txt`,
    ...), the purchases in `train.txt` or `buy.txt`, and the held-out purchases in `test.txt`. Each
    line is a user id and one or more item ids, as integers separated by spaces or tabs.
    """
    files = {
        p.stem.lower(): p for p in sorted(Path(folder).iterdir()) if p.suffix.lower() == ".txt"
    }
    stage_paths: dict[str, Path] = {}
    for name, path in files.items():
        if stage := get_funnel_stage(name):
            if stage in stage_paths:
                raise ValueError(f"{stage_paths[stage]} and {path} both map to {stage!r}; keep one")
            stage_paths[stage] = path
    if "train" in files:
        stage_paths["buy"] = files["train"]
    if "buy" not in stage_paths or "test" not in files:
        raise FileNotFoundError(f"{folder} must contain train.txt (or buy.txt) and test.txt")
    behaviors = [stage for stage in BEHAVIOR_ALIASES if stage in stage_paths]
    paths = [*(stage_paths[stage] for stage in behaviors), files["test"]]

    users, items = zip(*map(_read_adjacency_list, paths), strict=True)
    user_ids, user = np.unique(np.concatenate(users), return_inverse=True)
    item_ids, item = np.unique(np.concatenate(items), return_inverse=True)
    file_indices = np.repeat(np.arange(len(paths), dtype=np.uint8), list(map(len, users)))
    held_out_mask = file_indices == len(behaviors)
    train = Events(user, item, file_indices).select_rows(~held_out_mask)
    test = Events(user, item, np.zeros_like(file_indices)).select_rows(held_out_mask)
    unused_names = [path.name for path in files.values() if path not in paths]
    notes = [f"Files not used: {', '.join(unused_names)}"] if unused_names else []
    return (
        Interactions.from_events(behaviors, user_ids, item_ids, train).with_notes(notes),
        Interactions.from_events(["buy"], user_ids, item_ids, test),
    )


def _read_adjacency_list(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the (num_pairs,) user ids and item ids in the file at `path`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    numbers: list[int] = []
    lengths = []
    for line_number, line in enumerate(lines, 1):
        if fields := line.split():
            try:
                numbers.extend(map(int, fields))
            except ValueError:
                raise ValueError(
                    f"{path}, line {line_number}: expected a user and items as integers separated "
                    f"by spaces or tabs; got {line[:60]!r}"
                ) from None
            lengths.append(len(fields))
    try:
        values, sizes = np.array(numbers, np.int64), np.array(lengths, np.int64)
    except OverflowError:
        raise ValueError(f"{path} has an id that does not fit in 64 bits") from None
    starts = np.cumsum(sizes) - sizes
    users = values[starts]
    if len(set(lengths)) == 1 and lengths[0] > 2 and len(np.unique(users)) < len(users):
        raise ValueError(
            f"{path} has {lengths[0]} columns and users on several lines, so the columns after the "
            "second may be ratings or times, not items; keep only `user item`"
        )
    return np.repeat(users, sizes - 1), np.delete(values, starts)
