"""A CRC-32 of a whole safetensors file, stored in that file's own header.

It covers every byte, with its own eight hexadecimal digits read as `PLACEHOLDER`.
"""

import zlib
from typing import BinaryIO

from fastmb.storage.files import PathLike

KEY = "crc32"
PLACEHOLDER = "00000000"

# KEY is the first key of a JSON object that is itself a string in the safetensors header.
_FIELD_PREFIX = rf"{{\"{KEY}\": \"".encode()
_CHUNK_BYTES = 2**18


def write_checksum(path: PathLike) -> None:
    """Replace the `PLACEHOLDER` in the header of `path` with the file's checksum."""
    with open(path, "rb+") as file:
        if (offset := _find_checksum(file)) is None:
            raise ValueError(f"{path} has no {KEY} field in its header")
        checksum = _compute_checksum(file, offset)
        file.seek(offset)
        file.write(checksum)


def verify_checksum(path: PathLike) -> bool:
    """Return whether `path` has a checksum. Raise ValueError if it does not match the contents."""
    with open(path, "rb") as file:
        if (offset := _find_checksum(file)) is None:
            return False
        file.seek(offset)
        if file.read(len(PLACEHOLDER)) != _compute_checksum(file, offset):
            raise ValueError(f"{path} is corrupt or truncated: its checksum does not match")
    return True


def _find_checksum(file: BinaryIO) -> int | None:
    # safetensors writes the metadata at the start of the header.
    index = file.read(256).find(_FIELD_PREFIX)
    return None if index < 0 else index + len(_FIELD_PREFIX)


def _compute_checksum(file: BinaryIO, offset: int) -> bytes:
    file.seek(0)
    crc = zlib.crc32(file.read(offset) + PLACEHOLDER.encode())
    file.seek(offset + len(PLACEHOLDER))
    while chunk := file.read(_CHUNK_BYTES):
        crc = zlib.crc32(chunk, crc)
    return b"%08x" % crc
