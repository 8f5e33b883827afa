"""Initializes the process group when torchrun launched the command."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple


class ProcessContext(NamedTuple):
    """This process's group (None outside torchrun) and device."""

    group: Any
    device: str | None


def is_main_process() -> bool:
    """Return whether this process prints and saves: rank 0, or any process outside torchrun."""
    return os.environ.get("RANK", "0") == "0" or not _is_torchrun()


@contextlib.contextmanager
def init_process_group(device: str | None) -> Iterator[ProcessContext]:
    """Under torchrun, initialize NCCL or gloo and select the GPU of `LOCAL_RANK`."""
    if not _is_torchrun():
        yield ProcessContext(None, device)
        return
    import torch
    import torch.distributed as dist

    use_cuda = device == "cuda" or (device is None and torch.cuda.is_available())
    if use_cuda:
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    elif device not in (None, "cpu"):
        raise ValueError(
            "--device must be cuda or cpu under torchrun, which assigns one GPU per rank; "
            f"got {device!r}"
        )
    dist.init_process_group("nccl" if use_cuda else "gloo")
    yield ProcessContext(dist.group.WORLD, device)
    # Skipped on an exception: it would block on the other ranks, which torchrun terminates.
    dist.destroy_process_group()


def _is_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
