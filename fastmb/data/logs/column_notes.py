"""Formats the columns of a table for the summary and for error messages."""

from fastmb.data.logs import values
from fastmb.data.logs.table import Table
from fastmb.data.vocabulary import COLUMN_ALIASES


def format_column_roles(table: Table, column_indices: dict[str, int]) -> str:
    """Return a one-line note of the column assigned to each role."""
    names = {role: format_column(table, i) for role, i in column_indices.items()}
    if "date" in names:
        names["time"] = f"{names['date']} + {names['time']}"
    return f"Columns: {', '.join(f'{role} = {names.get(role, "none")}' for role in COLUMN_ALIASES)}"


def format_unused_times(table: Table, column_indices: dict[str, int]) -> list[str]:
    """Return a note of the columns with no role that may have times, if there are any."""
    names = [
        format_column(table, i)
        for i, sample in enumerate(table.sample)
        if i not in column_indices.values()
        and values.may_have_times(table.names[i] if table.names else "", sample[:20])
    ]
    note = f"Times are not used. To use one of the columns {', '.join(names)}, set time (--time)"
    return [note] if names else []


def format_column(table: Table, index: int) -> str:
    """Return the quoted name of the column at `index`, or the index if there is no header."""
    return repr(table.names[index]) if table.names else str(index)


def format_column_samples(table: Table) -> str:
    """Return a line for each column, with its first distinct values."""
    lines = ["Its columns are:"]
    for i, sample in enumerate(table.sample[:40]):
        examples = ", ".join(value[:24] for value in list(dict.fromkeys(sample))[:4])
        lines.append(f"  {i}{f' ({table.names[i][:60]})' if table.names else ''}: {examples}")
    return "\n".join(lines)
