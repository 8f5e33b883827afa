"""Saves the state of a fit, so that an interrupted fit can resume."""

import hashlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fastmb.data.interactions import Interactions
from fastmb.distributed import Communicator
from fastmb.inference.fitted_model import FittedModel
from fastmb.storage import tensor_file
from fastmb.storage.files import PathLike, check_writable

VERSION = 3
MIN_WRITE_INTERVAL_SECONDS = 10.0
WRITE_INTERVAL_FACTOR = 30  # the minimum interval as a multiple of the last write's duration
_ID_CHUNK_SIZE = 2**16


class Checkpoint:
    """The results of each stage so far, and the model and optimizer state of the latest stage.

    It is disabled if `path` is None. Only rank 0 of `communicator` accesses the file,
    which only its owner can read.
    """

    def __init__(
        self, path: PathLike | None, fingerprint: str, resume: bool, communicator: Communicator
    ) -> None:
        if resume and path is None:
            raise ValueError("resume=True requires a checkpoint path; got checkpoint=None")
        self.is_enabled, self.fingerprint = path is not None, fingerprint
        self.communicator = communicator
        self.path = Path(path) if path is not None and communicator.rank == 0 else None
        self.next_write_time = time.monotonic() + MIN_WRITE_INTERVAL_SECONDS
        contents: tuple[dict[str, Any], dict[str, Tensor]] = {}, {}
        if self.path:
            check_writable(self.path)
        if self.path and self.path.exists():
            # Read even if resume=False, so that a file of another type is never overwritten.
            version = tensor_file.read_version(self.path, "checkpoint")
            if resume:
                contents = _read_stages(self.path, version, fingerprint)
        self.stages, self.tensors = communicator.broadcast_object(contents)

    def restore_stage(self, stage: str) -> tuple[Any, dict[str, Tensor]] | None:
        """Return the metadata and tensors of `stage`, or None if the checkpoint lacks it."""
        if stage not in self.stages:
            return None
        return self.stages[stage], tensor_file.extract_prefix(stage, self.tensors)

    def update_stage(
        self,
        stage: str,
        metadata: Any,
        results: dict[str, Tensor],
        get_state: Callable[[], dict[str, Tensor]],
    ) -> None:
        """Record the `results` of `stage`, and write the file if the write interval has elapsed.

        `get_state` is called only for a write. All ranks must call this.
        """
        if not self.is_enabled:
            return
        self.stages[stage] = metadata
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if "/state/" not in key}
        self.tensors |= tensor_file.add_prefix(stage, results)
        start_time = time.monotonic()
        if self.communicator.broadcast_object(start_time >= self.next_write_time):
            tensors = self.tensors | tensor_file.add_prefix(f"{stage}/state", get_state())
            if self.path:
                header = {"fingerprint": self.fingerprint, "stages": self.stages}
                tensor_file.write_tensors(
                    self.path, "checkpoint", VERSION, header, tensors, owner_only=True
                )
            write_seconds = time.monotonic() - start_time
            self.next_write_time = start_time + max(
                MIN_WRITE_INTERVAL_SECONDS, WRITE_INTERVAL_FACTOR * write_seconds
            )

    def delete_file(self) -> None:
        """Delete the checkpoint file, if it exists."""
        if self.path:
            self.path.unlink(missing_ok=True)


def _read_stages(
    path: Path, version: int, fingerprint: str
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        if version < VERSION:
            raise ValueError(f"{path} is from an older fastmb")
        header, tensors = tensor_file.read_tensors(path, "checkpoint", VERSION)
        if header["fingerprint"] != fingerprint:
            raise ValueError(
                f"{path} has fingerprint {header['fingerprint']:.12}, expected "
                f"{fingerprint:.12}: the data, settings or initial weights differ"
            )
    except ValueError as error:
        raise ValueError(f"checkpoint {error}; run without resume to overwrite it") from None
    return header["stages"], tensors


def compute_fingerprint(
    data: Interactions, *options: Any, source_model: FittedModel | None = None
) -> str:
    """Return a SHA-256 digest of `data`, `repr(options)` and the warm-start `source_model`."""
    digest = hashlib.sha256(repr((data.behaviors, data.num_items, options)).encode())
    for array in data.pairs.arrays:
        digest.update(array.numpy().data)
    if data.log is not None and data.log.time is not None:
        digest.update(repr((len(data.log.time), data.log.time.sum())).encode())
    for column in data.removals or ():
        digest.update(b"" if column is None else column.tobytes())
    id_arrays = [data.user_ids, data.item_ids]
    if source_model is not None:
        id_arrays += [source_model.users.ids, source_model.items.ids]
        stage = source_model.second_stage
        digest.update(repr((source_model.epochs, stage and stage.serialize()[0])).encode())
        for key, weight in sorted(source_model.weights.items()):
            digest.update(key.encode())
            digest.update(weight.cpu().numpy().ravel().data)
    for ids in id_arrays:
        for chunk in _iter_id_bytes(ids):
            digest.update(chunk)
    return digest.hexdigest()


def _iter_id_bytes(ids: np.ndarray) -> Iterator[bytes]:
    # The buffer of an object array holds addresses, so the values are serialized.
    for start in range(0, len(ids), _ID_CHUNK_SIZE):
        yield repr(ids[start : start + _ID_CHUNK_SIZE].tolist()).encode()
