"""`fastmb doctor`."""

import platform
from importlib import metadata

import typer

from fastmb.cli.terminal import print_stdout

PACKAGES = (
    "fastmb",
    "torch",
    "triton",
    "numpy",
    "scipy",
    "pandas",
    "duckdb",
    "lightgbm",
    "safetensors",
)


def doctor() -> None:
    """List versions, and check each backend against the reference."""
    import torch

    from fastmb import diagnostics

    print_stdout(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print_stdout(", ".join(f"{name} {_get_version(name)}" for name in PACKAGES))
    gpu_names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print_stdout(f"Threads: {torch.get_num_threads()}; GPUs: {', '.join(gpu_names) or 'none'}")
    print_stdout(f"Instruction set: {diagnostics.get_instruction_set()}\n")
    results = diagnostics.check_backends()
    for result in results:
        print_stdout(f"{result.backend:10}{result.status:13}{result.detail}")
    if any(result.status == "FAILED" for result in results):
        raise typer.Exit(1)


def _get_version(package_name: str) -> str:
    try:
        return metadata.version(package_name)
    except metadata.PackageNotFoundError:
        return "not installed"
