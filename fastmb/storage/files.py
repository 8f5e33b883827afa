"""Atomic file writes, and the permissions of written files."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastmb.storage.temp_directories import create_temp_directory

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Raise the OSError that `write_atomically(path)` would raise on entry, without writing."""
    with _create_temp_path(path):
        pass


@contextlib.contextmanager
def write_atomically(path: PathLike, *, owner_only: bool = False) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block raises no exception.

    A symlink at `path` is followed, and an existing file's mode and group are preserved.
    `owner_only` removes all permissions of the group and of others.
    """
    with _create_temp_path(path) as (target_path, temp_path):
        temp_path.touch()
        status = (target_path if target_path.exists() else temp_path).stat()
        mode = status.st_mode & (stat.S_IRWXU if owner_only else 0o7777)
        yield temp_path
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())
        if temp_path.stat().st_gid != status.st_gid:
            try:
                os.chown(temp_path, -1, status.st_gid)
            except OSError:
                # The file has another group, which gets only the permissions of others.
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        temp_path.chmod(mode)
        temp_path.replace(target_path)


@contextlib.contextmanager
def inherit_permissions(input_paths: Iterable[PathLike]) -> Iterator[None]:
    """Deny the group or others access to new files if they cannot read one of `input_paths`.

    This sets the process's umask, so it is for commands and not for library calls. Inputs that are
    not regular files are ignored.
    """
    modes = [os.stat(path).st_mode for path in input_paths if os.path.isfile(path)]
    umask = original_umask = os.umask(0o077)
    for read_bit, class_bits in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
        if not all(mode & read_bit for mode in modes):
            umask |= class_bits
    os.umask(umask)
    try:
        yield
    finally:
        os.umask(original_umask)


@contextlib.contextmanager
def _create_temp_path(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield the resolved `path`, and a path in a temporary directory on the same file system."""
    target_path = Path(os.path.realpath(path))
    if target_path.exists() and not target_path.is_file():
        file_type = "a directory" if target_path.is_dir() else "not a regular file"
        raise OSError(f"cannot write {path}: it is {file_type}")
    if target_path.exists() and not os.access(target_path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    with contextlib.ExitStack() as stack:
        try:
            directory = stack.enter_context(create_temp_directory(target_path.parent, ".fastmb-"))
        except OSError as error:
            raise type(error)(f"cannot write {path}: {error.strerror}") from None
        yield target_path, directory / target_path.name
