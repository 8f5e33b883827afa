"""Builds the SQL that reads a time column as the numbers that `epochs.convert_times` takes.

A number stays as it is. A date becomes Unix nanoseconds, and an unreadable value NULL.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from fastmb.data.logs.epochs import MIN_UNIX_NS, NS_PER_MS
from fastmb.data.logs.layouts import Layout
from fastmb.data.logs.table import Table
from fastmb.data.logs.time_forms import (
    DATE_ORDERS,
    NUMERIC_DATE,
    get_date_sql,
    infer_clock_form,
    infer_date_order,
)
from fastmb.errors import OptionError

_DATE_FORMATS = ("%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%y", "%d-%b-%Y")
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATETIME_FORMATS = [date + time for date in _DATE_FORMATS for time in _TIME_FORMATS]
_DATETIME_FORMATS += ["%a %d %b %Y %H:%M:%S", "%a %b %d %H:%M:%S %Y"]
_ZONE = r"([ T]\d\d?:[\d:.]+(?: ?[AP]M)?) ?([A-Z]{3,5})( \d{4})?$"
# Abbreviations with several common meanings, such as BST, CST and IST, are absent on purpose.
_ZONE_HOURS = {
    -10: "HST", -9: "AKST", -8: "PST AKDT", -7: "MST PDT", -6: "MDT", -5: "EST CDT", -4: "EDT",
    -3: "BRT", 0: "UTC GMT WET", 1: "CET WEST WAT", 2: "CEST EET SAST", 3: "EEST MSK EAT",
    7: "WIB", 8: "HKT SGT AWST", 9: "JST KST", 9.5: "ACST", 10: "AEST", 10.5: "ACDT", 11: "AEDT",
    12: "NZST", 13: "NZDT",
}  # fmt: skip


def parse_zone_offsets(zone_offsets: Mapping[str, str] | str | None) -> dict[str, int]:
    """Return the offset in minutes of each built-in abbreviation and each in `zone_offsets`."""
    offsets = {zone: round(h * 60) for h, zones in _ZONE_HOURS.items() for zone in zones.split()}
    if isinstance(zone_offsets, Mapping):
        zone_offsets = ",".join(f"{zone}={offset}" for zone, offset in zone_offsets.items())
    for entry in zone_offsets.split(",") if zone_offsets else []:
        if not (match := re.fullmatch(r"([A-Z]{3,5})=([+-])(\d\d?)(?::?(\d\d))?", entry.strip())):
            raise OptionError(
                f"invalid zone offset {entry!r}",
                "set `zone_offsets` in the form BST=+01:00,CST=-06:00",
            )
        offsets[match[1]] = int(match[2] + "1") * (60 * int(match[3]) + int(match[4] or 0))
    return offsets


def build_time_sql(
    db: Any, layouts: list[Layout], time_format: str | None, zone_minutes: dict[str, int]
) -> list[str]:
    """Return each table's SQL expression, with one date order and one clock form for them all."""
    # This optimizer would hoist the slow parsers out of coalesce, and run them on every row.
    db.execute("SET disabled_optimizers = 'common_subexpressions'")
    date_order = None if time_format else infer_date_order(db, layouts)
    clock_form = infer_clock_form(db, [layout for layout in layouts if "date" in layout[1]])
    expressions = []
    for table, indices in layouts:
        column = f"c{indices['time']}"
        text, clock = get_date_sql(indices), f"trim({column}::VARCHAR)"
        if "date" in indices and clock_form:
            seconds = _bind_sql("n", f"try_cast({column} AS INTEGER)", clock_form)
            clock = f"(TIME '00:00' + to_seconds(least({seconds}, 86399)))::VARCHAR"
        if "date" not in indices and table.types[indices["time"]].startswith(("TIMESTAMP", "DATE")):
            sql = _to_number_sql(f"epoch_ms({column})")
        elif time_format is not None:
            sql = _build_format_sql(db, table, text, time_format, zone_minutes)
            if "date" in indices:  # `time_format` describes both columns, or the date alone
                joined = f"{text} || ' ' || trim({column}::VARCHAR)"
                joined_sql = _build_format_sql(db, table, joined, time_format, zone_minutes)
                sql = f"coalesce({joined_sql}, {sql} + epoch_ms(try_cast({clock} AS TIME)))"
            sql = f"({sql})::DOUBLE * {NS_PER_MS}"
        elif "date" in indices:
            day = rf"regexp_replace({text}, '[ T]00:00:00\S*$', '')"
            day = rf"regexp_replace({day}, '^(\d{{4}})(\d\d)(\d\d)$', '\1-\2-\3')"
            sql = _build_parse_sql(f"({day} || ' ' || {clock})", date_order, zone_minutes)
        else:
            sql = _build_parse_sql(f"{column}::VARCHAR", date_order, zone_minutes)
            if number_sql := _build_number_sql(table, indices["time"]):
                sql = f"coalesce({number_sql}, {sql})"
        expressions.append(sql)
    return expressions


def _bind_sql(name: str, value: str, body: str) -> str:
    """Return SQL that evaluates `value` once, and then `body` with it as `name`."""
    return f"list_transform([{value}], lambda {name}: {body})[1]"


def _to_number_sql(unix_ms: str) -> str:
    """Convert to nanoseconds. A date near 1970 is a zero or a number in the wrong unit."""
    return _bind_sql("ns", f"{unix_ms}::DOUBLE * {NS_PER_MS}", f"if(ns > {MIN_UNIX_NS}, ns, NULL)")


def _build_number_sql(table: Table, index: int) -> str | None:
    """Return SQL for the column as a DOUBLE, or None if most of its sample is not numbers."""
    sample = table.sample[index]
    if rounded := [value for value in sample if re.fullmatch(r"\d[.,]\d{1,5}E\+\d+", value)]:
        raise ValueError(
            f"{table.label} has times such as {rounded[0]}, which a spreadsheet has rounded; "
            "export the log again"
        )
    numbers = [value for value in sample if re.fullmatch(r"-?[\d,]+(\.\d+)?([eE]\+?\d+)?", value)]
    if 2 * len(numbers) < len(sample):
        return None
    if not any("," in value for value in numbers):
        return f"try_cast(c{index} AS DOUBLE)"
    # Several commas are thousands separators; a single one is a decimal separator.
    replacement = "" if any(value.count(",") > 1 for value in numbers) else "."
    return f"try_cast(replace(c{index}, ',', '{replacement}') AS DOUBLE)"


def _apply_zone_sql(text: str, parse: Callable[[str], str], zone_minutes: dict[str, int]) -> str:
    """Return SQL for the Unix ms of `text`: `parse` of it without its zone, less the offset."""
    cases = " ".join(f"WHEN '{zone}' THEN {n * 60_000}" for zone, n in zone_minutes.items())
    offset = f"CASE zone WHEN '' THEN 0 {cases} ELSE error('ambiguous zone ' || zone) END"
    local_ms = parse(rf"regexp_replace({text}, '{_ZONE}', '\1\3')")
    zone = f"coalesce(regexp_extract({text}, '{_ZONE}', 2), '')"
    return f"({local_ms} - {_bind_sql('zone', zone, offset)})"


def _build_format_sql(
    db: Any, table: Table, text: str, time_format: str, zone_minutes: dict[str, int]
) -> str:
    import duckdb

    shorthands = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%D": "%m/%d/%y", "%R": "%H:%M"}
    time_format = re.sub("%.", lambda match: shorthands.get(match[0], match[0]), time_format)
    try:
        db.execute("SELECT try_strptime('', ?)", [time_format])
    except duckdb.Error as error:
        raise OptionError(
            str(error).splitlines()[0], "set `time_format` to a strptime format"
        ) from None
    table.parameters |= {"format": time_format, "local_format": re.sub(" ?%Z", "", time_format)}
    sql = f"epoch_ms(try_strptime({text}, $format))"
    if "%Z" not in time_format:
        return sql
    zoned_sql = _apply_zone_sql(
        text, lambda local: f"epoch_ms(try_strptime({local}, $local_format))", zone_minutes
    )
    return f"coalesce({zoned_sql}, {sql})"


def _build_parse_sql(text: str, date_order: str | None, zone_minutes: dict[str, int]) -> str:
    def build_local_sql(iso: str) -> str:
        if date_order is not None:
            order = "-".join(rf"\{i + 1}" for i in DATE_ORDERS[date_order])
            iso = rf"regexp_replace({iso}, '{NUMERIC_DATE}', '{order}')"
            iso = rf"regexp_replace({iso}, '^([0-6]\d-\d)', '20\1')"
            iso = rf"regexp_replace({iso}, '^(\d\d-\d)', '19\1')"
        iso = rf"regexp_replace(replace({iso}, ', ', ' '), '^(\d{{4}})[./](\d+)[./]', '\1-\2-')"
        padded = r"regexp_replace(iso, '^(\S+[ T]\d\d?)$', '\1:00')"
        padded = (
            rf"regexp_replace({padded}, '(:\d\d(?:\.\d+)?) ([+-]\d\d:?\d*)( [A-Z]+)?$', '\1\2')"
        )
        body = rf"""coalesce(
            CASE WHEN regexp_matches(iso, '^\d{{4}}-') AND NOT iso ILIKE '% _M'
                THEN epoch_ms(try_cast({padded} AS TIMESTAMPTZ)) END,
            epoch_ms(try_strptime(iso, {_DATETIME_FORMATS})))"""
        return _bind_sql("iso", iso, body)

    # coalesce short-circuits: each parser runs only on values that the previous ones rejected.
    endings = ("", "___:__:__", "___:__:__ UTC", "___:__:__Z", "___:__:__.%Z")
    is_iso_sql = " OR ".join(f"{text} LIKE '____-__-__{ending}'" for ending in endings)
    return _to_number_sql(f"""coalesce(
        CASE WHEN {is_iso_sql} THEN epoch_ms(try_cast({text} AS TIMESTAMP)) END,
        {_apply_zone_sql(f"trim({text})", build_local_sql, zone_minutes)})""")
