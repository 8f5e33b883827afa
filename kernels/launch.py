"""Launching Triton kernels: the shared compiler options, and the device's properties."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret


class DeviceProperties(NamedTuple):
    compute_capability: int  # such as 90
    multiprocessor_count: int


INTERPRETER_PROPERTIES = DeviceProperties(90, 3)  # few programs, but enough to split


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":
        return INTERPRETER_PROPERTIES
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return DeviceProperties(capability, properties.multi_processor_count)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    """Launch `kernel` on the current device and stream, and return its compiled form."""
    return kernel[grid](*args, enable_fp_fusion=True, **options)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def get_block_dim(dim: int) -> int:
    """The narrowest block that holds `dim` columns and that tensor cores take."""
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def _probe_kernel(flag_ptr: tl.tensor) -> None:
    tl.store(flag_ptr, 1)


def probe_compiler(device: torch.device) -> None:
    """Raise if Triton cannot run a kernel on `device`: it needs a C compiler and a cache."""
    if not INTERPRETED:
        with torch.cuda.device(device):
            launch_kernel(_probe_kernel, (1,), torch.empty(1, dtype=torch.int32, device=device))
