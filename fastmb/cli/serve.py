"""`fastmb recommend`, `fastmb similar` and `fastmb vectors`."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fastmb.cli.id_lists import check_id_lists, merge_id_lists, parse_id_lists
from fastmb.cli.options import (
    Device,
    LogFormatOptions,
    ModelPath,
    add_dataclass_options,
    check_output,
    format_flag,
)
from fastmb.cli.terminal import escape_control_characters, print_stderr
from fastmb.settings import Exclude
from fastmb.storage.files import inherit_permissions

if TYPE_CHECKING:
    import pandas as pd

ID_LIST_HELP = "ids separated by commas, or a file with one per line"
FILTER_HELP = f"{ID_LIST_HELP}. A file with user and item columns applies per user"
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A .csv, .parquet or .jsonl file.  [default: print CSV]"),
]
TopK = Annotated[int, typer.Option("-k", min=1, help="The length of each list.")]


@add_dataclass_options(log=LogFormatOptions)
def recommend(
    model: ModelPath,
    *,
    k: TopK = 10,
    output: Output = None,
    users: Annotated[
        list[str] | None, typer.Option(help=f"Only these users: {ID_LIST_HELP}.")
    ] = None,
    exclude: Annotated[
        Exclude, typer.Option(help="Which of a user's items to exclude.")
    ] = "bought",
    allow: Annotated[
        list[str] | None, typer.Option(help=f"Only these items: {FILTER_HELP}.")
    ] = None,
    block: Annotated[
        list[str] | None, typer.Option(help=f"Exclude these items: {FILTER_HELP}.")
    ] = None,
    events: Annotated[
        list[str] | None,
        typer.Option(help="A log of events since training, which join their users' histories."),
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Add a reason to each row.")] = False,
    device: Device = None,
    log: dict[str, Any],
) -> None:
    """Write each user's top-k items. Users with no events get popular ones, as a fallback."""
    if log and not events:
        raise ValueError(f"{format_flag(min(log))} applies to --events, which is not set")
    user_lists = parse_id_lists("--users", users)
    allow_lists, block_lists = parse_id_lists("--allow", allow), parse_id_lists("--block", block)
    from fastmb import Recommender
    from fastmb.data.ids import to_id_array
    from fastmb.data.logs.event_rows import read_event_files
    from fastmb.data.logs.sources import resolve_sources
    from fastmb.inference import serving
    from fastmb.inference.filters import ItemFilter
    from fastmb.inference.fresh_events import FreshEvents

    event_paths = resolve_sources(events)[0] if events else []
    if output:
        check_output(output, [model, *(users or []), *(allow or []), *(block or []), *event_paths])
    fitted = Recommender.load(model, device=device).fitted
    known_users, fresh_events = fitted.users, None
    if events:
        fresh_events = FreshEvents(fitted, read_event_files(event_paths, fitted.behaviors, **log))
        print_stderr(f"--events: {fresh_events.summarize()}")
        known_users = known_users.extend(fresh_events.rows.users.ids)
    check_id_lists(user_lists, known_users, fitted.items)
    if (requested_ids := merge_id_lists(user_lists)) is not None:
        known_users = known_users.extend(to_id_array(dict.fromkeys(requested_ids)))
    check_id_lists([*allow_lists, *block_lists], known_users, fitted.items)
    item_filter = ItemFilter(fitted.items, *map(merge_id_lists, (allow_lists, block_lists)))
    frames = serving.iter_recommendations(
        fitted, requested_ids, k, exclude, item_filter, fresh_events, explain
    )
    _write_results(frames, model, output)


def similar(
    model: ModelPath,
    *,
    k: TopK = 10,
    output: Output = None,
    items: Annotated[
        list[str] | None, typer.Option(help=f"Only these items: {ID_LIST_HELP}.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(help=f"List only these items: {ID_LIST_HELP}.")
    ] = None,
    block: Annotated[
        list[str] | None, typer.Option(help=f"Never list these items: {ID_LIST_HELP}.")
    ] = None,
    device: Device = None,
) -> None:
    """Write each item's most similar items."""
    requested_ids = merge_id_lists(parse_id_lists("--items", items))
    allow_lists, block_lists = parse_id_lists("--allow", allow), parse_id_lists("--block", block)
    if output:
        check_output(output, [model, *(items or []), *(allow or []), *(block or [])])
    from fastmb import Recommender
    from fastmb.inference import serving
    from fastmb.inference.filters import ItemFilter

    fitted = Recommender.load(model, device=device).fitted
    check_id_lists([*allow_lists, *block_lists], fitted.users, fitted.items)
    item_filter = ItemFilter(fitted.items, *map(merge_id_lists, (allow_lists, block_lists)))
    _write_results(serving.iter_similar_items(fitted, requested_ids, k, item_filter), model, output)


def vectors(
    model: ModelPath,
    side: Annotated[Literal["users", "items"], typer.Argument(help="Which vectors to write.")],
    *,
    output: Output = None,
) -> None:
    """Write vectors for an inner-product index. Their dot product is the first stage's score."""
    if output:
        check_output(output, [model])
    from fastmb import Recommender
    from fastmb.inference import serving

    _write_results(
        serving.iter_vectors(Recommender.load(model, device="cpu").fitted, side), model, output
    )


def _write_results(frames: "Iterable[pd.DataFrame]", model: Path, output: Path | None) -> None:
    from fastmb.inference import export

    if output:
        with inherit_permissions([model]):
            counts = export.export_frames(_require_rows(frames, output), output)
        print_stderr(f"Wrote {counts.row_count:,} rows to {output}")
    else:
        with tempfile.TemporaryDirectory(prefix="fastmb-") as temp_directory:
            counts = export.export_frames(frames, path := Path(temp_directory, "results.csv"))
            with path.open(encoding="utf-8", newline="") as lines:
                sys.stdout.writelines(
                    map(escape_control_characters, lines) if sys.stdout.isatty() else lines
                )
    if counts.escaped_id_count:
        print_stderr(
            f"Escaped {counts.escaped_id_count:,} ids with a leading apostrophe, because a "
            "spreadsheet would evaluate them as formulas. Parquet and JSON Lines do not escape."
        )


def _require_rows(frames: "Iterable[pd.DataFrame]", output: Path) -> "Iterator[pd.DataFrame]":
    """Yield `frames`, then raise ValueError if all were empty, so that `output` is not replaced."""
    row_count = 0
    for frame in frames:
        row_count += len(frame)
        yield frame
    if not row_count:
        raise ValueError(f"no item is eligible for any list, so {output} was not written")
