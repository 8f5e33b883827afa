"""Options shared by several commands, and their validation."""

import functools
import inspect
import os
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from fastmb.settings import unwrap_optional
from fastmb.storage.files import check_writable

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A file written by `fastmb train`.")
]
Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE", help="Event logs, or a published split's directory."),
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ...  [default: cuda if any]")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Cutoffs = Annotated[str, typer.Option(help="The list lengths to report.")]

# Column options for which the flag value "none" is the Python value False.
_OPTIONAL_COLUMNS = ("behavior", "time")


def format_flag(parameter: str, value: str | None = None) -> str:
    """Return the command-line form of the Python argument `parameter` or `parameter=value`."""
    name = parameter.replace("_", "-")
    if value == "False":
        return f"--{name} none" if parameter in _OPTIONAL_COLUMNS else f"--no-{name}"
    return f"--{name}" if value in (None, "True") else f"--{name} {value}"


def _define_option(help_text: str) -> Any:
    return field(default=None, metadata={"help": help_text})


@dataclass(frozen=True)
class LogFormatOptions:
    """The keyword arguments of `read_events` that say how a row is parsed, as flags."""

    user: str | None = _define_option("The user column: its name, or its zero-based index.")
    item: str | None = _define_option("The item column.")
    behavior: str | None = _define_option("The behaviour column, or none.")
    time: str | None = _define_option("The time column, or none.")
    time_format: str | None = _define_option("A strptime format, such as '%d/%m/%Y %H:%M'.")
    zone_offsets: str | None = _define_option("Offsets of zone names, such as BST=+01:00.")
    missing_ids: str | None = _define_option("Ids that mean no id, such as 0,NA; '' for none.")
    encoding: str | None = _define_option("A text file's encoding.  [default: utf-8]")
    header: bool | None = _define_option("Whether the file has a header, to override detection.")


@dataclass(frozen=True)
class LogOptions(LogFormatOptions):
    """Adds the keyword arguments of `read_events` that select events."""

    funnel: str | None = _define_option("The behaviours, target last, such as pv+click,cart,buy.")
    since: str | None = _define_option("Drop events before this date, such as 2026-01-31.")
    until: str | None = _define_option("Drop events from this date on; disables the clock check.")
    min_user_events: int | None = _define_option("Drop users with fewer events.")
    min_item_events: int | None = _define_option("Drop items with fewer events.")


def add_model_behaviors(log: dict[str, Any], behaviors: tuple[str, ...]) -> dict[str, Any]:
    """Return `log` for a log that follows a model's training, unless it sets another funnel."""
    model_funnel = ",".join(behaviors)
    if log.get("funnel", model_funnel).replace(" ", "") != model_funnel.replace(" ", ""):
        return log
    return log | {"funnel": None, "model_behaviors": behaviors}


def add_dataclass_options(**groups: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds one option per field of each dataclass in `groups`.

    The command receives, under each group's name, a dict of the options that were set.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run_command(**kwargs: Any) -> None:
            for name, group in groups.items():
                values = {spec: kwargs.pop(spec.name) for spec in fields(group)}
                kwargs[name] = {
                    s.name: _parse_value(s, v) for s, v in values.items() if v is not None
                }
            command(**kwargs)

        declared_parameters = [
            p for p in inspect.signature(command).parameters.values() if p.name not in groups
        ]
        added_parameters = [
            _build_parameter(spec) for group in groups.values() for spec in fields(group)
        ]
        run_command.__signature__ = inspect.Signature([*declared_parameters, *added_parameters])  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            p.name: p.annotation for p in (*declared_parameters, *added_parameters)
        }
        return run_command

    return decorate


def _build_parameter(spec: Any) -> inspect.Parameter:
    option_type, help_text = unwrap_optional(spec.type), spec.metadata["help"]
    if typing.get_origin(option_type) is tuple:
        option_type, help_text = str, f"{help_text} Separate with commas."
    if spec.default is not None:
        help_text += f"  [default: {'on' if spec.default is True else spec.default}]"
    annotated: Any = Annotated
    annotation = annotated[option_type | None, typer.Option(help=help_text, show_default=False)]
    return inspect.Parameter(
        spec.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parse_value(spec: Any, value: Any) -> Any:
    option_type = unwrap_optional(spec.type)
    if typing.get_origin(option_type) is tuple:
        return parse_number_list(spec.name, value, typing.get_args(option_type)[0])
    return False if spec.name in _OPTIONAL_COLUMNS and value == "none" else value


def parse_number_list(name: str, text: str, parse_number: Callable[[str], Any]) -> tuple[Any, ...]:
    """Parse the comma-separated `text` of the option `name` with `parse_number`."""
    try:
        return tuple(map(parse_number, text.split(",")))
    except ValueError:
        raise ValueError(
            f"{format_flag(name)} must be comma-separated numbers; got {text!r}"
        ) from None


def check_output(output: Path, inputs: Iterable[Any]) -> None:
    """Raise if `output` is not writable or is the same file as one of `inputs`."""
    check_writable(output)
    paths = [Path(source) for source in inputs if source is not None]
    if output.exists() and any(os.path.isfile(path) and output.samefile(path) for path in paths):
        raise ValueError(f"{output} is also an input; choose another --output")
