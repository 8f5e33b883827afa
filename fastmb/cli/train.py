"""`fastmb train` and `fastmb evaluate`."""

import contextlib
import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastmb.cli import torchrun
from fastmb.cli.options import (
    Cutoffs,
    Device,
    Json,
    LogOptions,
    ModelPath,
    Sources,
    add_dataclass_options,
    add_model_behaviors,
    check_output,
    format_flag,
    parse_number_list,
)
from fastmb.cli.terminal import print_stderr, print_stdout
from fastmb.settings import Settings
from fastmb.storage.files import inherit_permissions

if TYPE_CHECKING:
    from fastmb import Interactions, Recommender
    from fastmb.evaluation.report import Report


@add_dataclass_options(log=LogOptions, settings=Settings)
def train(
    sources: Sources,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    as_json: Json = False,
    evaluate: Annotated[
        bool, typer.Option(help="Measure test accuracy, which adds one training stage.")
    ] = True,
    from_model: Annotated[
        Path | None, typer.Option(help="Warm-start from this model's weights and settings.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume from OUTPUT.checkpoint.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Plot the run to this .png, .svg or .pdf file.")
    ] = None,
    device: Device = None,
    log: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Train a model, report its accuracy and save it."""
    Settings(**settings)
    is_main_process = torchrun.is_main_process()
    log_message = print_stderr if is_main_process else lambda _: None
    if is_main_process:
        check_output(output, sources)
    if is_main_process and plot:
        from fastmb.training.plots import check_plot_path

        check_plot_path(plot)
        if plot.resolve() == output.resolve():
            raise ValueError(f"--plot and --output must differ; both are {output}")
    from fastmb import Recommender

    source_model = None if from_model is None else Recommender.load(from_model, device="cpu")
    settings = (asdict(source_model.settings) | {"epochs": None} if source_model else {}) | settings
    checkpoint = Path(f"{output}.checkpoint")
    with torchrun.init_process_group(device) as (group, device):
        recommender = Recommender(device=device, **settings)
        input_paths = _list_files(sources)
        for path in filter(None, (output, plot) if is_main_process else ()):
            check_output(path, input_paths)
        input_paths += [from_model] if from_model else []
        if source_model is not None and not _is_published_split(sources):
            log = add_model_behaviors(log, source_model.fitted.behaviors)
        data, test = _read_sources(sources, log)
        log_message(data.summary())
        if resume and not checkpoint.exists():
            log_message(f"{checkpoint} does not exist; training starts at epoch 1.")
        start_time = time.perf_counter()
        recommender.fit(
            data,
            evaluate=evaluate and test is None,
            from_model=source_model,
            checkpoint=checkpoint,
            resume=resume,
            keep_checkpoint=True,
            group=group,
        )
        seconds, report = time.perf_counter() - start_time, recommender.report
        if is_main_process:
            with inherit_permissions(input_paths):
                recommender.save(output)
            # Deleted only after saving, so that --resume can recover from a failed save.
            checkpoint.unlink(missing_ok=True)
        if evaluate and test is not None:
            report = recommender.evaluate(test, group=group)
    if is_main_process:
        for note in recommender.notes:
            if as_json or report is None or note not in report.notes:
                print_stderr(note)
        model_name, epochs = recommender.settings.model, recommender.curve[-1].epoch
        print_stderr(f"Saved {output}: {model_name}, {epochs} epochs, {seconds:.1f} s in total.")
        _print_report(report, recommender, data, as_json, seconds=seconds)
        if plot:
            from fastmb.training.plots import plot_run

            with inherit_permissions(input_paths):
                plot_run(recommender.curve, recommender.fitted, report, plot)


@add_dataclass_options(log=LogOptions)
def evaluate(
    model: ModelPath,
    sources: Sources,
    *,
    cutoffs: Cutoffs = "10,20,50",
    as_json: Json = False,
    device: Device = None,
    log: dict[str, Any],
) -> None:
    """Evaluate a saved model and the baselines on later purchases."""
    cutoff_values = parse_number_list("cutoffs", cutoffs, int)
    from fastmb import Recommender

    recommender = Recommender.load(model, device=device)
    data = _read_test_data(sources, log, recommender.fitted.behaviors)
    print_stderr(data.summary())
    _print_report(recommender.evaluate(data, cutoffs=cutoff_values), recommender, data, as_json)


def _is_published_split(sources: list[str]) -> bool:
    from fastmb.data.split_files import is_split

    return len(sources) == 1 and is_split(sources[0])


def _list_files(sources: list[str]) -> list[Any]:
    from fastmb.data.logs.sources import resolve_sources

    if _is_published_split(sources):
        return list(Path(sources[0]).glob("*.txt"))
    return resolve_sources(sources)[0]


def _read_sources(
    sources: list[str], log: dict[str, Any]
) -> "tuple[Interactions, Interactions | None]":
    """Return the data, and the test purchases if `sources` is a published split."""
    from fastmb.data.logs import reader
    from fastmb.data.split_files import read_split

    if not _is_published_split(sources):
        return reader.read_events(sources, **log), None
    if log:
        raise ValueError(f"{format_flag(min(log))} is for event logs, not a published split")
    return read_split(sources[0])


def _read_test_data(
    sources: list[str], log: dict[str, Any], behaviors: tuple[str, ...]
) -> "Interactions":
    """Return a split's test purchases, or a log in terms of the model's `behaviors`."""
    from fastmb.data.logs.assembly import MissingBehaviorColumnError

    if not _is_published_split(sources):
        # With no behaviour column, every row is a purchase.
        with contextlib.suppress(MissingBehaviorColumnError):
            return _read_sources(sources, add_model_behaviors(log, behaviors))[0]
    data, test = _read_sources(sources, log)
    return data if test is None else test


def _print_report(
    report: "Report | None",
    recommender: "Recommender",
    data: "Interactions",
    as_json: bool,
    **extra_fields: Any,
) -> None:
    if as_json:
        fitted, stage = recommender.fitted, recommender.fitted.second_stage
        metadata = {
            "settings": asdict(fitted.settings),
            "epochs": fitted.epochs,
            "second_stage": stage and stage.describe(),
            "history_features": stage and list(stage.feature_names),
            "data": {
                "users": data.num_users,
                "items": data.num_items,
                "pairs": data.count_pairs(),
                "notes": data.notes,
            },
        }
        print_stdout(
            json.dumps(metadata | extra_fields | (report.to_dict() if report else {}), indent=2)
        )
    elif report is not None:
        print_stderr("")
        print_stdout(report)
