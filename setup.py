"""Builds the native modules. Everything else about the package is in pyproject.toml."""

import copy
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from glob import glob

import pybind11
from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# One source, one module per instruction set. Separate modules keep the linker from sharing an
# inline function compiled for AVX-512 with code that must run anywhere.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-DFASTMB_AVX2", "-mavx2", "-mfma", "-mpopcnt"]
    INSTRUCTION_SETS["avx512"] = [
        "-DFASTMB_AVX512",
        "-mavx512f",
        "-mavx512dq",
        "-mavx512bw",
        "-mfma",
        "-mpopcnt",
    ]

# Apple's compiler ships no OpenMP, so the kernels are single-threaded there.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]

NVCC = shutil.which("nvcc") or shutil.which(
    f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"
)
# Code for sm_80 also runs on sm_86 and sm_89. Later GPUs compile the PTX when they load it.
ARCHITECTURES = ["arch=compute_80,code=sm_80", "arch=compute_90,code=[sm_90,compute_90]"]
CUDA_MODULE = Extension("fastmb._cuda", ["csrc/cuda/module.cu"], optional=True)


def make_cpu_extension(name: str, flags: list[str]) -> Extension:
    return Pybind11Extension(
        f"fastmb._{name}",
        ["csrc/cpu/module.cpp"],
        depends=sorted(glob("csrc/**/*.*", recursive=True)),  # also the sdist's file list
        cxx_std=17,
        extra_compile_args=[
            "-O3",
            "-fno-wrapv",
            "-fno-math-errno",
            "-fno-tree-slp-vectorize",
            f"-DFASTMB_MODULE=_{name}",
            *flags,
            *OPENMP,
        ],
        extra_link_args=OPENMP,
    )


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, ext: Extension) -> None:
        if ext is CUDA_MODULE:
            return self.build_cuda(ext)
        # The modules share a source file, so each needs its own build directory.
        builder = copy.copy(self)
        builder.build_temp = f"{self.build_temp}/{ext.name}"
        build_ext.build_extension(builder, ext)

    def build_cuda(self, ext: Extension) -> None:
        output = self.get_ext_fullpath(ext.name)
        os.makedirs(os.path.dirname(output), exist_ok=True)
        command = [str(NVCC), "-std=c++17", "-O3", "-shared", "-cudart=static", "-o", output]
        command += ["-Xcompiler=-fPIC,-fvisibility=hidden", *ext.sources]
        command += [f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
        command += [f"-gencode={target}" for target in ARCHITECTURES]
        # The module is optional, so an nvcc that cannot build it does not stop the install.
        if subprocess.run(command).returncode:
            raise CompileError("nvcc failed")


setup(
    ext_modules=[make_cpu_extension(name, flags) for name, flags in INSTRUCTION_SETS.items()]
    + ([CUDA_MODULE] if NVCC and os.environ.get("FASTMB_BUILD_CUDA") != "0" else []),
    cmdclass={"build_ext": BuildExtensions},
)
