"""Backend selection for all ops: availability probes, fallback and module loading."""

import functools
import importlib
import os
import warnings
from pathlib import Path
from types import ModuleType

import torch

from fastmb.ops.checks import check_choice

CPU_BACKENDS = ("avx512", "avx2", "portable")
GPU_BACKENDS = ("triton", "cuda")
TRITON_MAX_DIM = 256

_CPU = torch.device("cpu")
_warned_causes: set[tuple[str, str]] = set()


def check_backend_name(backend: str, gpu_kernel: str) -> None:
    if backend != "auto":
        check_choice("backend", backend, ("auto", "reference", "cpp", *CPU_BACKENDS, gpu_kernel))


def choose(backend: str, tensor: torch.Tensor, dtype: torch.dtype, gpu_kernel: str) -> str:
    """Resolve `backend` for an op that computes in `dtype` on embeddings such as `tensor`.

    "auto" falls back to the reference where no kernel applies, with one warning unless there could
    be none: for float64, or on a device other than a CPU or GPU. A backend given by name raises.
    """
    if backend == "reference":
        return backend
    name, device = backend, tensor.device
    if backend == "auto":
        if dtype == torch.float64 or not (tensor.is_cuda or tensor.is_cpu):
            return "reference"
        name = gpu_kernel if tensor.is_cuda else "cpp"
    unsupported_reason = _get_unsupported_reason(name, tensor, dtype)
    if reason := unsupported_reason or get_unavailable_reason(name, device):
        if backend != "auto":
            raise RuntimeError(f"backend={name!r} cannot run: {reason}")
        # A probe's error text can differ on every attempt, so it is not part of the cause.
        if (cause := (name, unsupported_reason or "unavailable")) not in _warned_causes:
            _warned_causes.add(cause)
            message = f"fastmb is using its slower plain-PyTorch path, not {name!r}: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return "reference"
    return get_instruction_sets()[0] if name == "cpp" else name


@functools.cache
def load_extension(name: str) -> ModuleType:
    """The compiled module for an instruction set, or for "cuda"."""
    return importlib.import_module(f"fastmb._{name}")


@functools.cache
def load_triton_kernels(name: str) -> ModuleType:
    """The module `fastmb.kernels.<name>`. Importing Triton is slow, so it is deferred."""
    return importlib.import_module(f"fastmb.kernels.{name}")


@functools.cache
def get_instruction_sets() -> list[str]:
    """The instruction sets that this processor supports, fastest first."""
    return load_extension("portable").get_instruction_sets()


def get_unavailable_reason(name: str, device: torch.device = _CPU) -> str | None:
    """Why backend `name` cannot run on `device`, or None if it can."""
    try:
        return _probe_backend(name, device)
    except Exception as error:  # not cached, since it can be transient, such as a full disk
        return f"a test launch on {device} failed ({error})"


@functools.cache
def _probe_backend(name: str, device: torch.device) -> str | None:
    try:
        if name == "triton":
            load_triton_kernels("launch").probe_compiler(device)
        elif name == "cuda":
            with torch.cuda.device(device):
                stream = torch.cuda.current_stream().cuda_stream
                load_extension("cuda").probe(torch.cuda.current_device(), stream)
        elif name not in ("cpp", *get_instruction_sets()):
            return f"this processor does not support {name}"
    except ImportError as error:
        if name == "triton":
            return f"Triton cannot be imported ({error})"
        compiler = "nvcc" if name == "cuda" else "a C++ compiler"
        return (
            f"the extension is not built in {Path(__file__).parents[1]} ({error}); install fastmb "
            f"where {compiler} exists, with `pip install --editable .` if that is a checkout"
        )
    return None


def _get_unsupported_reason(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "dtype is float64, which only backend='reference' supports"
    if name in GPU_BACKENDS and tensor.is_cuda:
        if torch.version.hip or _get_capability(tensor.device) < (8, 0):
            return "it requires an NVIDIA GPU of compute capability 8.0 or later"
    elif name in GPU_BACKENDS or not tensor.is_cpu:
        interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
        device_type = "cuda" if name in GPU_BACKENDS and not interpreted else "cpu"
        if tensor.device.type != device_type:
            return f"it requires {device_type} tensors; got {tensor.device.type}"
    if name == "triton" and tensor.shape[-1] > TRITON_MAX_DIM:
        return f"it supports dim up to {TRITON_MAX_DIM}; got {tensor.shape[-1]}"
    return None


_get_capability = functools.cache(torch.cuda.get_device_capability)
