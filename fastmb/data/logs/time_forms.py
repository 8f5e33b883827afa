"""Infers the date order and the form of the times of day, once for all tables of a source."""

import re
from collections.abc import Callable
from datetime import date
from typing import Any

from fastmb.data.logs.layouts import Layout
from fastmb.errors import OptionError

NUMERIC_DATE = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d\d)\b"
DATE_ORDERS = {"day": (2, 1, 0), "month": (2, 0, 1), "year": (0, 1, 2)}  # indices of y, m and d
# The seconds since midnight for each way to write a time of day as the number n, and its test.
_CLOCK_FORMS: dict[str, Callable[[float], bool]] = {
    "n * 3600": lambda n: n <= 24,
    "n // 100 * 3600 + n % 100 * 60": lambda n: n < 2400 and n % 100 < 60,
    "n // 10000 * 3600 + n // 100 % 100 * 60 + n % 100": lambda n: (
        n < 240_000 and n % 100 < 60 and n % 10_000 < 6000
    ),
    "n": lambda n: n < 86_400,
}


def get_date_sql(indices: dict[str, int]) -> str:
    return f"trim(c{indices.get('date', indices['time'])}::VARCHAR)"


def _fetch_distinct(db: Any, layouts: list[Layout], build_sql: Callable[[Any], str]) -> list[Any]:
    values = set()
    for table, indices in layouts:
        query = f"SELECT DISTINCT {build_sql(indices)} FROM events"
        values |= {row[0] for row in table.run_query(db, query, lambda cursor: cursor.fetchall())}
    return sorted(values - {None, ""})


def infer_clock_form(db: Any, layouts: list[Layout]) -> str | None:
    """Return the key of `_CLOCK_FORMS` that fits the times of day, or None if they are text."""
    if not layouts or any(":" in v for table, i in layouts for v in table.sample[i["time"]][:9]):
        return None
    numbers = _fetch_distinct(db, layouts, lambda i: f"try_cast(c{i['time']} AS INTEGER)")
    for form, is_valid in _CLOCK_FORMS.items():
        if sum(map(is_valid, numbers)) >= 0.9 * len(numbers):
            return form
    raise OptionError(
        f"the times of day, from {numbers[0]} to {numbers[-1]}, have no known form",
        "set `time` to the date column",
    )


def infer_date_order(db: Any, layouts: list[Layout]) -> str | None:
    """Return which of day, month and year is first in dates such as 31/01/24, or None if none."""
    samples = (table.sample[i.get("date", i["time"])] for table, i in layouts)
    if not any(re.match(NUMERIC_DATE, value) for sample in samples for value in sample):
        return None
    texts = _fetch_distinct(
        db, layouts, lambda i: f"regexp_extract({get_date_sql(i)}, '{NUMERIC_DATE}')"
    )
    readings = {text: _read_date(text) for text in texts}
    readings = {text: dates for text, dates in readings.items() if dates}  # else an invalid row
    orders = [order for order in DATE_ORDERS if all(order in r for r in readings.values())]
    first_parts, last_parts = ({re.split("[./-]", t)[i] for t in readings} for i in (0, 2))
    if len(orders) > 1 and len(first_parts) > len(last_parts):  # the year varies least
        orders = [order for order in orders if order != "year"]
    if orders == ["day", "month"] and all("." in text for text in readings):
        return "day"
    ambiguous = [text for text, r in readings.items() if len({r[order] for order in orders}) > 1]
    if orders and not ambiguous:
        return orders[0]
    if orders:
        problem = f"{ambiguous[0]} could start with the {' or the '.join(orders)}"
    else:
        examples = {" or ".join(dates): text for text, dates in readings.items()}
        problem = ", ".join(f"{text} starts with the {order}" for order, text in examples.items())
    raise OptionError(
        f"the log has ambiguous dates: {problem}",
        "set `time_format` to a strptime format, such as '%d/%m/%Y %H:%M'",
    )


def _read_date(text: str) -> dict[str, date]:
    """Return the date that `text` denotes in each order in which it is valid."""
    parts, dates = re.split("[./-]", text), {}
    for order, indices in DATE_ORDERS.items():
        year, month, day = (parts[i] for i in indices)
        try:
            if len(year) > 1 and len(day) < 4:
                dates[order] = date(int(year) + 2000 * (len(year) == 2), int(month), int(day))
        except ValueError:
            continue
    return dates
