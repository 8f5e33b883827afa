"""Paths of cached models and results. Every key includes a hash of the source code."""

import functools
import hashlib
import json
from pathlib import Path

import torch

from fastmb.storage.files import write_atomically

ROOT = Path(__file__).parents[1]
CACHE_DIRECTORY = ROOT / "bench" / ".cache"
SOURCE_DIRECTORIES = ("fastmb", "kernels", "csrc")
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".cu", ".cuh")


def hash_files(paths, root):
    """Return the SHA-256 of the contents of `paths` and of their names relative to `root`."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.relative_to(root).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@functools.cache
def hash_directory(directory):
    """Return the hash of every file under the path `directory`."""
    return hash_files((path for path in directory.rglob("*") if path.is_file()), directory)


def hash_tensors(tensors):
    """Return the SHA-256 of the shapes and contents of `tensors`."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


@functools.cache
def hash_source(*bench_files):
    """Return the hash of fastmb's source code and of `bench_files`, which are names in bench/."""
    paths = [path for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("*")]
    paths += [ROOT / "bench" / name for name in bench_files]
    return hash_files((path for path in paths if path.suffix in SOURCE_SUFFIXES), ROOT)


def get_cache_path(prefix, key, suffix, bench_files):
    """Return the path for `repr(key)` and `hash_source(*bench_files)`, and create its directory."""
    digest = hashlib.sha256(repr((key, hash_source(*bench_files))).encode()).hexdigest()
    path = CACHE_DIRECTORY / f"{prefix}{digest[:16]}{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def load_or_compute(key, compute, suffix, bench_files):
    """Return the cached result of `compute()`. `suffix` is ".json" or ".pt"."""
    path = get_cache_path("accuracy/", key, suffix, bench_files)
    if not path.exists():
        result = compute()
        with write_atomically(path) as temp_path:
            if suffix == ".json":
                temp_path.write_text(json.dumps(result))
            else:
                torch.save(result, temp_path)
    return json.loads(path.read_text()) if suffix == ".json" else torch.load(path)
