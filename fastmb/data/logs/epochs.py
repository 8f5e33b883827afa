"""Converts the numbers in a time column to Unix milliseconds, and detects wrong clocks."""

import numpy as np

NO_TIME = np.iinfo(np.int64).min
NS_PER_MS, MS_PER_DAY = 1_000_000, 86_400_000
MIN_UNIX_NS = 1e17  # March 1973, from which the magnitude of a Unix time gives its unit
# The range of each of s, ms, us and ns, and its factor to milliseconds.
_UNIX_UNITS = (
    (1e8, 1e11, 1e3),
    (1e11, 1e14, 1.0),
    (1e14, 1e17, 1e-3),
    (MIN_UNIX_NS, 2.53e20, 1e-6),
)
_SERIAL_1970, _SERIAL_1990, _SERIAL_2100 = 25_569, 32_874, 73_050  # spreadsheet day numbers
_CHUNK_SIZE = 2**18


def convert_times(numbers: np.ndarray, is_parsed: bool) -> tuple[np.ndarray, bool]:
    """Return int64 Unix ms times, with `NO_TIME` for unreadable ones, and whether they are dates.

    `numbers` are float64 Unix times, digits such as 20240131, spreadsheet days or NaN; or, if
    `is_parsed`, Unix nanoseconds. If most are none of these, they count as seconds from an unknown
    origin.
    """
    chunks = [slice(i, i + _CHUNK_SIZE) for i in range(0, len(numbers), _CHUNK_SIZE)]
    times = np.empty(len(numbers), np.int64)
    serial_count = np.count_nonzero((numbers >= _SERIAL_1990) & (numbers < _SERIAL_2100))
    has_serials = bool(serial_count > 0.9 * np.count_nonzero((numbers > 0) & (numbers < 1e7)))
    for chunk in chunks:
        values = numbers[chunk]
        times[chunk] = _round_ms(values / NS_PER_MS if is_parsed else _to_ms(values, has_serials))
    date_count = np.count_nonzero(times != NO_TIME)
    if 2 * date_count >= np.count_nonzero(numbers > 0) and (date_count or np.isnan(numbers).all()):
        return times, True
    for chunk in chunks:
        times[chunk] = _round_ms(numbers[chunk].clip(-1e16, 1e16) * 1000)
    return times, False


def _round_ms(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 2**62, np.rint(values), NO_TIME).astype(np.int64)


def _to_ms(numbers: np.ndarray, has_serials: bool) -> np.ndarray:
    times = np.full(len(numbers), np.nan)
    minimum, maximum = np.fmin.reduce(numbers), np.fmax.reduce(numbers)

    def select_range(low: float, high: float) -> np.ndarray | None:
        return (numbers >= low) & (numbers < high) if low <= maximum and minimum < high else None

    for low, high, factor in _UNIX_UNITS:
        if (mask := select_range(low, high)) is not None:
            np.multiply(numbers, factor, out=times, where=mask)
    for scale in (1e4, 1e6, 1e8, 1e10):  # the digits after the year
        if (mask := select_range(1990 * scale, 2100 * scale)) is not None:
            parsed = _parse_digits((numbers[mask] * (1e10 / scale)).astype(np.int64))
            if 2 * np.isnan(parsed).sum() < len(parsed):
                times[mask] = parsed
    if has_serials and (mask := select_range(_SERIAL_1990, _SERIAL_2100)) is not None:
        times[mask] = np.rint((numbers[mask] - _SERIAL_1970) * 86_400) * 1000
    return times


def _parse_digits(digits: np.ndarray) -> np.ndarray:
    """Convert integers of the form 20240131235959 to Unix milliseconds, or NaN if invalid."""
    month, day, hour, minute, second = (digits // 100**k % 100 for k in range(4, -1, -1))
    months = ((digits // 10**10 - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]").astype(np.int64) + day - 1
    is_valid = days.astype("datetime64[D]").astype("datetime64[M]") == months
    is_valid &= (month >= 1) & (month <= 12) & (hour < 24) & (minute < 60) & (second < 60)
    return np.where(
        is_valid, days * MS_PER_DAY + ((hour * 60 + minute) * 60 + second) * 1000, np.nan
    )


def find_end_of_log(times: np.ndarray, users: np.ndarray) -> int | None:
    """Return the Unix ms time from which the events come from wrong clocks, or None.

    Those events follow a gap of over 30 days, ten times the median gap, and belong to few users: at
    most a tenth, and no more than three or a hundredth unless the gap exceeds a year.
    """
    if not len(times) or times.max() - times.min() <= 30 * MS_PER_DAY:
        return None
    days = times // MS_PER_DAY
    first_day = days.min()
    days -= first_day
    active_days = np.flatnonzero(np.bincount(days))
    gaps = np.diff(active_days)
    median_gap = np.quantile(gaps, 0.5, method="lower") if len(gaps) > 1 else 1
    if not len(gap_indices := np.flatnonzero(gaps > max(30, 10 * median_gap))):
        return None
    last_days = np.full(users.max() + 1, -1)
    np.maximum.at(last_days, users, days)
    user_count = np.count_nonzero(last_days >= 0)
    for i in gap_indices:
        late_count = np.count_nonzero(last_days > active_days[i])
        if late_count <= min(
            user_count / 10, np.inf if gaps[i] > 365 else max(3, user_count / 100)
        ):
            return int(first_day + active_days[i + 1]) * MS_PER_DAY
    return None
