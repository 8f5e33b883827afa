"""Maps the behaviour labels of a log to ordered funnel stages."""

from collections.abc import Mapping, Sequence

from fastmb.data.ids import strip_point_zero
from fastmb.data.vocabulary import (
    BEHAVIOR_ALIASES,
    IGNORED_BEHAVIORS,
    get_funnel_stage,
    normalize_name,
)
from fastmb.errors import OptionError
from fastmb.ops.pairs import MAX_BEHAVIORS

Funnel = Sequence[str | int | Sequence[str | int]] | str | None


def choose_funnel(counts: Mapping[str, int], funnel: Funnel) -> dict[str, list[str]]:
    """Return the labels of each stage, in funnel order.

    `counts` is the row count per label. If `funnel` is None, the stages are inferred from the
    labels.
    """
    if funnel is not None:
        return _parse_funnel(counts, funnel)
    stages = {
        stage: [label for label in counts if get_funnel_stage(label) == stage]
        for stage in BEHAVIOR_ALIASES
    }
    unknown_labels = [
        label
        for label in counts
        if not get_funnel_stage(label) and normalize_name(label) not in IGNORED_BEHAVIORS
    ]
    if len(counts) == 1 and unknown_labels:
        return {unknown_labels[0]: unknown_labels}
    stages = {stage: labels for stage, labels in stages.items() if labels}
    if "buy" not in stages and (unknown_labels or len(stages) != 1):
        raise OptionError(
            f"no behaviour is known to be a purchase, among {format_counts(counts)}",
            "Set `funnel` to the behaviours to use, in order, with the target last."
            + " If every row is a purchase, set `behavior=False`." * bool(unknown_labels),
        )
    return stages


def find_behavior_index(label: str, behaviors: Sequence[str]) -> int | None:
    """Return the index of the one of a trained model's `behaviors` that `label` denotes."""
    for get_key in (str, _get_name_key, get_funnel_stage):
        if key := get_key(label):
            matches = [
                k
                for k, name in enumerate(behaviors)
                if key in map(get_key, (name, *name.split("+")))
            ]
            if len(matches) == 1:
                return matches[0]
    return None


def _get_name_key(name: str) -> str:
    # Punctuation is significant in a code: -1 is not 1.
    return normalize_name(name) if any(map(str.isalpha, name)) else strip_point_zero(name)


def format_counts(counts: Mapping[str, int]) -> str:
    """Format the ten most frequent labels of `counts` with their row counts."""
    labels = sorted(counts, key=lambda label: -counts[label])
    suffix = f" and {len(labels) - 10:,} more" if len(labels) > 10 else ""
    return ", ".join(f"{label[:40]!r} ({counts[label]:,})" for label in labels[:10]) + suffix


def _parse_funnel(counts: Mapping[str, int], funnel: Funnel) -> dict[str, list[str]]:
    if isinstance(funnel, str):
        funnel = [stage.split("+") for stage in funnel.split(",")]
    if not funnel or len(funnel) > MAX_BEHAVIORS:
        raise OptionError(
            f"the funnel {funnel!r} has an invalid length",
            f"Set `funnel` to between 1 and {MAX_BEHAVIORS} behaviours.",
        )
    stages: dict[str, list[str]] = {}
    used_labels: set[str] = set()
    for stage in funnel:
        names = [
            str(name).strip() for name in (stage if isinstance(stage, list | tuple) else [stage])
        ]
        labels = []
        for name in names:
            matches = [
                label for label in counts if _get_name_key(label) == _get_name_key(name)
            ] or [label for label in counts if get_funnel_stage(label) == normalize_name(name)]
            if not matches:
                raise OptionError(
                    f"the funnel contains {name!r}, but the log has only {format_counts(counts)}",
                    "Set `funnel` to some of those.",
                )
            if used_labels.intersection(matches):
                raise OptionError(
                    f"the funnel contains {name!r} more than once", "List it once in `funnel`."
                )
            used_labels.update(matches)
            labels += matches
        stages["+".join(names)] = labels
    return stages
