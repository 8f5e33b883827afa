import functools
import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastmb.ops import backends

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


class Backend(NamedTuple):
    name: str
    device: str


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@functools.cache
def load_substitute_extension(name):
    """A module to run in place of the installed one, or None."""
    if name == "avx2" and "FASTMB_TEST_AVX2_MODULE" in os.environ:
        from tests.native import build

        return build.load_module(os.environ["FASTMB_TEST_AVX2_MODULE"])
    if name == "avx512" and backends.get_unavailable_reason(name):
        from tests.native import build

        return build.load_emulated_avx512() if build.has_simde() else None
    return None


def configure_backend(request, monkeypatch):
    name, device = request.param.split("-")
    if module := load_substitute_extension(name):
        load_extension = backends.load_extension
        monkeypatch.setattr(
            backends, "load_extension", lambda n: module if n == name else load_extension(n)
        )
        monkeypatch.setattr(backends, "get_unavailable_reason", lambda *_: None)
    elif name == "triton" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is for machines without a GPU")
    elif (
        name != "reference"
        and device == "cpu"
        and (reason := backends.get_unavailable_reason(name))
    ):
        pytest.skip(reason)
    return Backend(name, device)


def make_gpu_params(*names):
    return [pytest.param(f"{name}-cuda", marks=pytest.mark.gpu) for name in names]


CPU_PARAMS = [f"{name}-cpu" for name in ("reference", *backends.CPU_BACKENDS)]


@pytest.fixture(params=[*CPU_PARAMS, "triton-cpu", *make_gpu_params("reference", "triton")])
def backend(request, monkeypatch):
    """Each implementation of the loss and of ranking. AVX-512 is emulated where it is absent."""
    return configure_backend(request, monkeypatch)


@pytest.fixture(params=["triton-cpu", *make_gpu_params("triton")])
def triton_backend(request, monkeypatch):
    """Triton alone: on a GPU, or else in its interpreter."""
    return configure_backend(request, monkeypatch)


@pytest.fixture(params=[*CPU_PARAMS, *make_gpu_params("reference", "cuda")])
def graph_backend(request, monkeypatch):
    """Each implementation of propagation."""
    return configure_backend(request, monkeypatch)


@pytest.fixture
def set_num_threads():
    previous_num_threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_num_threads)


@pytest.fixture(params=CPU_PARAMS)
def cpu_backend(request, monkeypatch):
    """The name of each implementation of an op that has CPU kernels only."""
    return configure_backend(request, monkeypatch).name
