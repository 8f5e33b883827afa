"""Safetensors files whose header holds a checksum, a file type, a version and JSON metadata."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from fastmb.storage import checksum
from fastmb.storage.files import PathLike, write_atomically

_FORMAT_WITHOUT_CHECKSUM = ("model", 1)


def write_tensors(
    path: PathLike,
    file_type: str,
    version: int,
    metadata: dict[str, Any],
    tensors: dict[str, Tensor],
    *,
    owner_only: bool = False,
) -> None:
    """Atomically write `tensors`, from any device, and the JSON-serializable `metadata`."""
    header = json.dumps(
        {
            checksum.KEY: checksum.PLACEHOLDER,
            "kind": file_type,
            "version": version,
            "info": metadata,
        }
    )
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path, owner_only=owner_only) as temp_path:
        try:
            save_file(tensors, temp_path, {"fastmb": header})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        checksum.write_checksum(temp_path)


def read_version(path: PathLike, file_type: str) -> int:
    """Return the format version, without verifying the checksum.

    Raises:
        ValueError: the header is corrupt, or the file is not of `file_type`.
    """
    with _open_file(path, file_type) as (header, _):
        return header["version"]


def read_tensors(
    path: PathLike, file_type: str, max_version: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the metadata, with the format version under "version", and the CPU tensors.

    Raises:
        ValueError: the file is corrupt, is not of `file_type`, or is newer than `max_version`.
    """
    # Verified before any header field is trusted, so a changed version cannot bypass it.
    has_checksum = checksum.verify_checksum(path)
    with _open_file(path, file_type) as (header, file):
        if (version := header["version"]) > max_version:
            raise ValueError(
                f"{path} has format version {version}, expected at most {max_version}; "
                "upgrade fastmb"
            )
        if not has_checksum and (
            (file_type, version) != _FORMAT_WITHOUT_CHECKSUM
            or header.keys() != {"kind", "version", "info"}
        ):
            raise ValueError(f"{path} is corrupt: it has format version {version} and no checksum")
        names = file.keys()
        # Cloned, because the tensors are views of the memory-mapped file.
        tensors = {name: file.get_tensor(name).clone() for name in names}
        return header["info"] | {"version": version}, tensors


@contextlib.contextmanager
def _open_file(path: PathLike, file_type: str) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield the parsed header and the open safetensors file."""
    with Path(path).open("rb") as binary_file:
        leading_bytes = binary_file.read(64)
    try:
        with safetensors.safe_open(path, "pt") as file:
            match header := json.loads((file.metadata() or {}).get("fastmb", "{}")):
                case {"kind": kind, "version": int(), "info": dict()} if kind == file_type:
                    yield header, file
                case {"kind": kind} if kind == file_type:
                    raise ValueError(f"{path} is corrupt: its header has no version or no info")
                case _:
                    raise ValueError(f"{path} is not a fastmb {file_type}")
    except (safetensors.SafetensorError, json.JSONDecodeError):
        # A safetensors file starts with an 8-byte header length, followed by a JSON object.
        if len(leading_bytes) < 9 or leading_bytes[8:9] == b"{":
            raise ValueError(f"{path} is truncated or corrupt") from None
        raise ValueError(f"{path} is not a fastmb {file_type}") from None


def add_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with each key `name` replaced by `prefix/name`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def extract_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose key is `prefix/name`, keyed by `name`. Inverts `add_prefix`."""
    key_prefix = f"{prefix}/"
    return {
        name.removeprefix(key_prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(key_prefix)
    }


def encode_json(value: Any) -> Tensor:
    """Serialize `value` to a (num_bytes,) uint8 tensor, for data above the header's size limit."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def decode_json(tensor: Tensor) -> Any:
    """Deserialize a (num_bytes,) uint8 CPU tensor from `encode_json`."""
    return json.loads(tensor.numpy().tobytes())
