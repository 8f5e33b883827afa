"""Progress bars for the stages of a fit."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from fastmb.training.trainer import EpochCallback, EpochRecord

STAGE_LABELS = {
    "validation": "Validating",
    "test": "Fitting for the test",
    "final": "Fitting on all data",
}


@contextlib.contextmanager
def show_progress(cost_estimate: str) -> Iterator[EpochCallback]:
    """Print `cost_estimate`, and yield a callback that updates one progress bar per stage.

    The bars are written to stderr, and only in a terminal or a notebook.
    """
    console = Console(stderr=True)
    if cost_estimate:
        console.print(cost_estimate, highlight=False)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("epoch {task.completed}"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    task_ids: dict[str, TaskID] = {}
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    ) as bars:

        def update_progress(record: EpochRecord) -> None:
            if record.stage not in task_ids:
                for task in bars.tasks:  # the previous stage may have stopped early
                    bars.update(task.id, total=task.completed)
                task_ids[record.stage] = bars.add_task(
                    STAGE_LABELS[record.stage], total=record.epochs
                )
            bars.update(task_ids[record.stage], completed=record.epoch, refresh=True)

        yield update_progress
