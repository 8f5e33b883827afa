"""`Report`, `Estimate` and their text table."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Estimate:
    """A mean over users and its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Report:
    """`overall[method]["hr@10"]` is an `Estimate`. The methods are "model", "popularity",
    "cart rule", with times "most recent", and "item neighbors". `print(report)` shows a table.

    `discovery` ranks only untouched items, for the purchases of untouched items. `overall` and
    `discovery` are empty if they have no test users; `notes` gives the reason for an empty report.
    """

    overall: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    discovery: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-serializable dicts and lists."""
        return asdict(self)

    def __str__(self) -> str:
        lines = []
        if self.overall:
            lines += [
                f"All items not yet bought: {self.counts['users']:,} users evaluated, "
                f"{self.counts['skipped_users']:,} skipped"
            ]
            lines += [*_format_table(self.overall), ""]
        if self.discovery:
            lines += [f"Discovery, untouched items only: {self.counts['discovery_users']:,} users"]
            lines += [*_format_table(self.discovery), ""]
        return "\n".join([*lines, *self.notes]).rstrip()


def _format_table(methods: dict[str, dict[str, Estimate]]) -> Iterator[str]:
    """Yield the lines of a table of HR and NDCG at each cutoff, with intervals at the first.

    Recall is shown at the first cutoff if it differs from HR.
    """
    metric_names, rows = list(methods["model"]), list(methods.values())
    first_cutoff = metric_names[0].partition("@")[2]
    hr_name, recall_name, ndcg_name = (
        f"{metric}@{first_cutoff}" for metric in ("hr", "recall", "ndcg")
    )
    show_recall = any(row[hr_name].value != row[recall_name].value for row in rows)
    columns = [["", *methods]]
    for name in metric_names:
        if name.startswith("recall") and not (show_recall and name == recall_name):
            continue
        show_interval = name in (hr_name, ndcg_name)
        header = name.upper().replace("RECALL", "Recall") + " (95% CI)" * show_interval
        cells = [
            f"{estimate.value:.4f}" + f" ({estimate.low:.3f}-{estimate.high:.3f})" * show_interval
            for estimate in (row[name] for row in rows)
        ]
        columns.append([header, *cells])
    widths = [max(map(len, column)) for column in columns]
    for row_cells in zip(*columns, strict=True):
        yield "  " + "  ".join(map(str.ljust, row_cells, widths)).rstrip()
