"""Removes the command's temporary files when a signal terminates it."""

import contextlib
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from fastmb.storage.temp_directories import create_temp_directory, remove_temp_directories


@contextlib.contextmanager
def remove_temp_files_on_termination() -> Iterator[None]:
    """Redirect `tempfile` to one directory, and remove all temporary files on SIGTERM or SIGHUP.

    A signal that is ignored, as under nohup, stays ignored.
    """
    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, _handle_termination))
        parent = tempfile.gettempdir()
        tempfile.tempdir = str(stack.enter_context(create_temp_directory(Path(parent), "fastmb-")))
        stack.callback(setattr, tempfile, "tempdir", parent)
        yield


def _handle_termination(number: int, frame: FrameType | None) -> None:
    # An exception would not be reliable: finalizers and native callers can discard it.
    remove_temp_directories()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # PID 1, as in a container, ignores the default action
