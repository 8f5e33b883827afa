"""The safetensors file format of a `FittedModel`, specified in docs/recommender.md."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmb.data.ids import IdIndex
from fastmb.inference import model_checks
from fastmb.inference.catalog import NEIGHBOR_EXPONENTS, NEIGHBOR_TABLES, Catalog
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.history import History
from fastmb.inference.ranker import Ranker
from fastmb.inference.second_stage import SecondStage
from fastmb.ops.csr import Csr
from fastmb.ops.pairs import Pairs
from fastmb.settings import Settings
from fastmb.storage import tensor_file
from fastmb.storage.files import PathLike
from fastmb.storage.tensor_file import add_prefix, extract_prefix

VERSION = 2


def save_model(fitted: FittedModel, path: PathLike) -> None:
    """Atomically write `fitted` to `path`, in format `VERSION`."""
    ranker, history, stage = fitted.ranker, fitted.history, fitted.second_stage
    stage_metadata, tree_tensors = (None, {}) if stage is None else stage.serialize()
    metadata = {
        "settings": asdict(fitted.settings),
        "behaviors": fitted.behaviors,
        "epochs": fitted.epochs,
        "second_stage": stage_metadata,
        "new_data_fraction": fitted.new_data_fraction,
    }
    tensors = {
        "user_ids": _encode_ids(fitted.users.ids),
        "item_ids": _encode_ids(fitted.items.ids),
        "user_vectors": ranker.user_vectors,
        "item_vectors": ranker.item_vectors,
        "indptr": history.pairs.indptr,
        "indices": history.pairs.indices,
        "masks": history.pairs.masks,
        **add_prefix("trees", tree_tensors),
        **add_prefix("weights", fitted.weights),
    }
    for name in ("event_indptr", "event_behaviors", "event_times"):
        if (array := getattr(history, name)) is not None:
            tensors[name] = torch.from_numpy(array)
    if ranker.touched_scores is not None:
        tensors["touched_scores"] = ranker.touched_scores
    if ranker.untouched_lists is not None:
        tensors["untouched_scores"], tensors["untouched_items"] = ranker.untouched_lists
        for name, table in dict(fitted.catalog.neighbor_tables).items():
            arrays = {key: getattr(table, key) for key in ("indptr", "indices", "values")}
            tensors |= add_prefix(f"neighbors/{name}", arrays)
    tensor_file.write_tensors(path, "model", VERSION, metadata, tensors)


def load_model(path: PathLike, device: torch.device) -> FittedModel:
    """Read a model whose `ranker` is on `device`. Raise ValueError if the file is invalid."""
    metadata, tensors = tensor_file.read_tensors(path, "model", VERSION)
    try:
        if metadata["version"] == 1:
            model_checks.check_version_1_tensors(metadata, tensors)
            _migrate_version_1(metadata, tensors)
        return _build_model(metadata, tensors, device)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: {error!r}") from None


def _migrate_version_1(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Give each pair one event per behaviour, at the pair's last time. The stored scores remain,
    and the default rule ranks the users who have fresh events."""
    masks, num_behaviors = tensors["masks"].numpy().view(np.uint16), len(metadata["behaviors"])
    entries, behaviors = np.nonzero(masks[:, None] & 1 << np.arange(num_behaviors, dtype=np.uint16))
    tensors["event_indptr"] = torch.from_numpy(np.searchsorted(entries, np.arange(len(masks) + 1)))
    tensors["event_behaviors"] = torch.from_numpy(behaviors.astype(np.uint8))
    if has_times := "last_times" in tensors:
        tensors["event_times"] = torch.from_numpy(tensors["last_times"].numpy()[entries])
    rule = SecondStage("recent carts" if has_times else "cart rule", "model")
    metadata["second_stage"] = None if metadata["history"] is None else rule.serialize()[0]
    metadata["new_data_fraction"] = None


def _build_model(
    metadata: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
) -> FittedModel:
    users, items = (IdIndex(_decode_ids(tensors[f"{side}_ids"])) for side in ("user", "item"))
    behaviors, num_items = tuple(metadata["behaviors"]), len(items.ids)
    pairs = Pairs.from_csr(
        tensors["indptr"], tensors["indices"], tensors["masks"], num_items, len(behaviors)
    )
    history = History(
        behaviors,
        pairs,
        tensors["event_indptr"].numpy(),
        tensors["event_behaviors"].numpy(),
        tensors["event_times"].numpy() if "event_times" in tensors else None,
    )
    stage = metadata["second_stage"] and SecondStage.deserialize(
        metadata["second_stage"], extract_prefix("trees", tensors)
    )
    neighbor_tables = {
        name: Csr(**arrays, num_columns=num_items)
        for name in NEIGHBOR_TABLES
        if (arrays := extract_prefix(f"neighbors/{name}", tensors))
    }
    untouched_lists = None
    if "untouched_items" in tensors:
        untouched_lists = (
            tensors["untouched_scores"].to(device),
            tensors["untouched_items"].to(device),
        )
    ranker = Ranker(
        tensors["user_vectors"].to(device),
        tensors["item_vectors"].to(device),
        pairs.to(device),
        tensors["touched_scores"].to(device) if stage else None,
        untouched_lists,
    )
    exponents = stage.exponents if stage else NEIGHBOR_EXPONENTS[0]
    return FittedModel(
        Settings(**metadata["settings"]),
        users,
        items,
        Catalog(ranker.item_vectors, history, exponents, neighbor_tables),
        ranker,
        stage,
        metadata["epochs"],
        extract_prefix("weights", tensors),
        metadata["new_data_fraction"],
    )


def _encode_ids(ids: np.ndarray) -> Tensor:
    if ids.dtype.kind == "i":
        return torch.tensor(ids, dtype=torch.int64)
    return tensor_file.encode_json(ids.tolist())


def _decode_ids(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.int64:
        return tensor.numpy()
    return np.array(tensor_file.decode_json(tensor), dtype=object)
