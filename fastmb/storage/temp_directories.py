"""Owner-only temporary directories that a signal handler can remove."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_active_directories: set[Path] = set()


@contextlib.contextmanager
def create_temp_directory(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new directory in `parent` with mode 0o700, and remove it on exit."""
    directory = parent.absolute() / f"{prefix}{secrets.token_hex(8)}"
    # Registered before it exists, so that a signal cannot arrive between the two steps.
    _active_directories.add(directory)
    try:
        directory.mkdir(0o700)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        _active_directories.discard(directory)


def remove_temp_directories() -> None:
    """Remove the directory of every active `create_temp_directory` block."""
    for directory in list(_active_directories):
        # After the rename, a thread that is still writing cannot add files by the old path.
        with contextlib.suppress(OSError):
            shutil.rmtree(directory.rename(f"{directory}.removed"), ignore_errors=True)
