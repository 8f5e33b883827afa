"""Plots of a fit. They require matplotlib, from the `plot` extra."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastmb.evaluation.report import Report
from fastmb.inference.fitted_model import FittedModel
from fastmb.models.chcf import get_learned_bounds
from fastmb.storage.files import PathLike, check_writable, write_atomically
from fastmb.training.progress import STAGE_LABELS
from fastmb.training.trainer import EpochRecord

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: PathLike) -> None:
    """Raise an error unless matplotlib is installed and `path` is a writable image path."""
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("plots require matplotlib: pip install matplotlib")
    if Path(path).suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"the plot path must end in {', '.join(PLOT_SUFFIXES)}; got {path}")
    check_writable(path)


def create_figure(
    num_panels: int, width: float = 4.2, height: float = 3.3
) -> tuple[Any, list[Any]]:
    """Return a figure and its row of `num_panels` axes, each `width` × `height` inches."""
    from matplotlib.figure import Figure

    figure = Figure((width * num_panels, height), layout="constrained")
    panels = list(figure.subplots(1, num_panels, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def save_figure(figure: Any, path: PathLike) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as temp_path:
        figure.savefig(temp_path, dpi=110, format=Path(path).suffix[1:].lower())


def plot_run(
    curve: Sequence[EpochRecord], fitted: FittedModel, report: Report | None, path: PathLike
) -> None:
    """Plot the loss and, if available, the validation NDCG, the test HR and the learned bounds."""
    validated_records = [record for record in curve if record.ndcg is not None]
    test_metrics = report.overall if report else {}
    bounds = get_learned_bounds(fitted.weights)
    figure, panels = create_figure(1 + bool(validated_records) + bool(test_metrics) + bool(bounds))

    axes = panels.pop(0)
    for stage in dict.fromkeys(record.stage for record in curve):
        points = [(record.epoch, record.loss) for record in curve if record.stage == stage]
        axes.plot(*zip(*points, strict=True), label=STAGE_LABELS[stage])
    axes.legend(frameon=False)
    axes.set(title="Training loss", xlabel="epoch", yscale="log")
    if validated_records:
        axes = panels.pop(0)
        epochs = [record.epoch for record in validated_records]
        axes.plot(epochs, [record.ndcg for record in validated_records], marker=".")
        axes.axvline(fitted.epochs, color="grey", linestyle=":")
        axes.set(title="Validation NDCG@50", xlabel="epoch")
    if test_metrics:
        axes = panels.pop(0)
        estimates = [metrics["hr@10"] for metrics in test_metrics.values()]
        errors = [
            [estimate.value - estimate.low for estimate in estimates],
            [estimate.high - estimate.value for estimate in estimates],
        ]
        values = [estimate.value for estimate in estimates]
        colors = ["C0"] + ["lightgrey"] * (len(estimates) - 1)
        axes.barh(list(test_metrics), values, xerr=errors, color=colors)
        axes.invert_yaxis()
        axes.set(title="Test HR@10, with 95% intervals")
    if bounds:
        plot_bounds(panels.pop(0), fitted, "item" if "item" in bounds else "user")
    save_figure(figure, path)


def plot_bounds(axes: Any, fitted: FittedModel, row_axis: str) -> None:
    """Plot one histogram per behavior of the learned bounds of `row_axis`, "user" or "item"."""
    bounds = get_learned_bounds(fitted.weights)[row_axis].numpy()
    style = {"range": (bounds.min(), bounds.max()), "histtype": "stepfilled", "alpha": 0.55}
    handles = [axes.hist(column, 50, log=True, **style)[2][0] for column in bounds.T]
    labels = [name.replace("$", r"\$") for name in fitted.behaviors]
    axes.legend(handles, labels, frameon=False, loc="upper center", ncols=3, columnspacing=1)
    axes.set_ylim(top=axes.get_ylim()[1] ** 1.2)  # keeps the legend above the histograms
    axes.set(title=f"Learned {row_axis} bounds", ylabel=f"{row_axis}s", xlabel="bound")
