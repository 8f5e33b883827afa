"""The `fastmb` command. Commands import torch lazily, so that `--help` starts quickly."""

import atexit
import gc
import os
import sys

import typer

from fastmb.cli import demo, doctor, serve, train
from fastmb.cli.options import format_flag
from fastmb.cli.signals import remove_temp_files_on_termination
from fastmb.cli.terminal import print_stderr
from fastmb.errors import OptionError

app = typer.Typer(
    help="Multi-behaviour recommenders: from a shop's event log to each user's list of items.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.train,
    serve.recommend,
    train.evaluate,
    serve.similar,
    serve.vectors,
    demo.demo,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    """Run the command line. Print an expected error as one message and exit with status 1."""
    # Traversing torch's objects, during its import and at exit, takes a fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        with remove_temp_files_on_termination():
            app(prog_name="fastmb")
    except (ValueError, OSError, ArithmeticError, MemoryError, ImportError, RuntimeError) as error:
        if os.environ.get("FASTMB_TRACEBACK"):
            raise
        print_stderr(f"error: {_format_error(error)}")
        sys.exit(1)


def _format_error(error: Exception) -> str:
    if isinstance(error, OptionError):
        return error.format_message(format_flag)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
