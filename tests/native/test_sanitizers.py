import subprocess
import sys

import pytest

from fastmb.ops import backends
from tests.native.build import ROOT, SANITIZER_FLAGS, build_module, get_sanitizer_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")


def run_sanitized(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        env=get_sanitizer_environment() | {"PYTEST_ADDOPTS": ""} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def test_cuda_kernels_on_host_with_sanitizers_match_reference():
    module = build_module("_cuda_on_host", "tests/native/cuda_on_host.cpp", SANITIZER_FLAGS)
    assert "checked" in run_sanitized("tests.native.check_cuda_on_host", module)


@pytest.mark.skipif(bool(backends.get_unavailable_reason("avx2")), reason="needs AVX2")
def test_cpu_kernels_with_sanitizers_pass_marked_tests():
    flags = [*SANITIZER_FLAGS, "-DFASTMB_AVX2", "-mavx2", "-mfma"]
    module = build_module("_sanitized", "csrc/cpu/module.cpp", flags)
    selection = ("-m", "sanitize", "-k", "avx2")
    output = run_sanitized(
        "pytest", "tests/ops", "-qs", *selection, FASTMB_TEST_AVX2_MODULE=str(module)
    )
    assert " passed" in output
