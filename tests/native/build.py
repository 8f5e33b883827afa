"""Builds the native sources in ways that the package does not: emulated, or with sanitizers."""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from filelock import FileLock

ROOT = Path(__file__).parents[2]
COMPILER = os.environ.get("CXX", "c++")
SANITIZER_FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build_module(name, source, flags):
    """The path of the module, which is rebuilt whenever a source changes."""
    sources = sorted(
        {ROOT / source, *ROOT.glob("csrc/**/*.*"), *ROOT.glob("tests/native/**/*.[ch]*")}
    )
    text = b"".join(path.read_bytes() for path in sources if "__pycache__" not in path.parts)
    digest = hashlib.sha256(text + repr(flags).encode()).hexdigest()[:12]
    output = ROOT / "build" / "tests" / digest / (name + sysconfig.get_config_var("EXT_SUFFIX"))
    output.parent.mkdir(parents=True, exist_ok=True)
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    common = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fopenmp", "-Wno-psabi"]
    arguments = [*common, *includes, f"-DFASTMB_MODULE={name}", *flags, ROOT / source]
    with FileLock(output.parent / "lock"):  # only one xdist worker builds it
        if not output.exists():
            subprocess.run([COMPILER, *arguments, "-o", output], check=True)
    return output


def load_module(path):
    spec = importlib.util.spec_from_file_location(Path(path).name.split(".")[0], path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def has_simde():
    probe = [COMPILER, "-E", "-x", "c++", "-include", "simde/x86/avx512/compress.h", os.devnull]
    return subprocess.run(probe, capture_output=True).returncode == 0


def load_emulated_avx512():
    flags = ["-O1", "-DFASTMB_AVX512", f"-I{ROOT / 'tests/native/emulated'}"]
    return load_module(build_module("_emulated", "csrc/cpu/module.cpp", flags))


def get_sanitizer_environment():
    """The environment that Python needs to import a module built with SANITIZER_FLAGS."""
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
