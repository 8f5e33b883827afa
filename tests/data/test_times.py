from datetime import UTC, datetime

import pandas as pd
import pytest

from fastmb import read_events

TIMESTAMP = datetime(2024, 3, 15, 14, tzinfo=UTC)


def read_times(values, **options):
    frame = pd.DataFrame({"user": 1, "item": range(len(values)), "time": values})
    return [datetime.fromtimestamp(ms / 1000, UTC) for ms in read_events(frame, **options).log.time]


@pytest.mark.parametrize(
    "value",
    [
        1710511200,
        1710511200000,
        1710511200.0,
        "1710511200000000",
        "1710511200000000000",
        "2024-03-15 14:00:00",
        "2024-03-15T14:00:00.000Z",
        "2024-03-15 14:00:00 UTC",
        "2024-03-15T16:00:00+02:00",
        "2024-03-15T16:00+02",
        "2024-03-15 09:00:00 -0500",
        "2024-03-15 15:00:00 Europe/Paris",
        "2024-03-15 14",
        "2024/3/15 14:00",
        "2024031514",
        "15/03/2024 14:00",
        "15.03.2024, 14:00:00",
        "3/15/24 2:00 PM",
        "15 Mar 2024 14:00",
        "March 15, 2024 2:00 PM",
        "45366.583333",
        "3/15/2024 10:00 AM EDT",
        "Fri Mar 15 10:00:00 EDT 2024",
        "Fri, 15 Mar 2024 14:00:00 GMT",
        "2024-03-15 08:00:00 -0600 CST",
        pd.Timestamp("2024-03-15 14:00"),
        pd.Timestamp("2024-03-15 23:00", tz="Asia/Tokyo"),
    ],
    ids=str,
)
def test_read_events_parses_timestamp_formats(value):
    assert read_times([value]) == [TIMESTAMP]


def test_read_events_infers_date_order_beyond_sample():
    assert read_times(["01/02/2024"] * 5000 + ["13/02/2024"])[0].month == 2
    assert read_times(["01/02/2024"] * 5000 + ["01/13/2024"])[0].month == 1


@pytest.mark.parametrize("values", [["01/02/2024"], ["13/02/2024", "02/13/2024"], ["20-01-13"]])
def test_read_events_rejects_ambiguous_dates(values):
    with pytest.raises(ValueError, match="`time_format`"):
        read_times(values)


def test_read_events_time_format_resolves_ambiguous_dates():
    assert read_times(["01/02/2024"], time_format="%d/%m/%Y") == [datetime(2024, 2, 1, tzinfo=UTC)]


def test_read_events_combines_date_and_time_columns():
    frame = pd.DataFrame({"user": [1], "item": [2], "date": ["2024-03-15"], "time": ["14:00:00"]})
    assert read_events(frame).time_range == (TIMESTAMP, TIMESTAMP)


def test_read_events_drops_invalid_times():
    assert read_times(["2024-03-15 14"] * 4 + ["infinity", "2024-13-45", ""]) == [TIMESTAMP] * 4


@pytest.mark.parametrize("zero", [0, "0", "1970-01-01 00:00:00"])
@pytest.mark.parametrize("value", ["2024031514", "1710511200"])
def test_read_events_drops_zero_among_dates(value, zero):
    assert read_times([value, zero, value]) == [TIMESTAMP] * 2


@pytest.mark.parametrize(
    "columns",
    [
        {"date": 20240315, "hour": 14},
        {"date": pd.Timestamp("2024-03-15"), "time": 14},
        {"day": "15/03/2024", "time": "1400"},
        {"date": "20240315", "time": "2:00 PM"},
    ],
)
def test_read_events_joins_clock_column_to_date_column(columns):
    frame = pd.DataFrame({"user": [1], "item": [2], **columns})
    assert read_events(frame).time_range == (TIMESTAMP, TIMESTAMP)


def test_read_events_small_numbers_give_order_without_calendar():
    frame = pd.DataFrame({"user": 1, "item": [1, 2, 3], "time": ["0302", "0", "0301"]})
    data = read_events(frame)
    assert data.log.time.argsort().tolist() == [1, 2, 0]
    assert data.time_range is None
    assert "no calendar" in data.summary()
    with pytest.raises(ValueError, match="`since`"):
        read_events(frame, since="2024-01-01")


def test_read_events_uses_one_date_order_for_all_tables():
    frames = [pd.DataFrame({"user": [1], "item": 2, "time": f"03.{d}.2024"}) for d in (11, 13)]
    assert [time.month for time in read_events(frames).time_range] == [3, 3]


def test_read_events_two_digit_year_requires_evidence():
    assert read_times(["13/01/24", "31/01/24"])[0] == datetime(2024, 1, 13, tzinfo=UTC)
    with pytest.raises(ValueError, match="the day or the year"):
        read_times(["24/01/13", "24/01/31"])


@pytest.mark.parametrize("time_format", [None, "%F %T %Z"])
def test_read_events_ambiguous_zone_requires_offset(time_format):
    values = ["2024-03-15 10:00:00 EDT", "2024-03-15 16:00:00 CEST", "2024-03-15 15:00:00 BST"]
    with pytest.raises(ValueError, match=r"in BST.*`zone_offsets`"):
        read_times(values, time_format=time_format)
    assert read_times(values, time_format=time_format, zone_offsets="BST=+01:00") == [TIMESTAMP] * 3


def test_read_events_drops_late_events_of_few_users_only():
    def read_end_year(late_user_count, **options):
        times = pd.date_range("2024-03-01", periods=60).tolist()
        times += [pd.Timestamp("2037-01-01")] * late_user_count
        frame = pd.DataFrame({"user": range(len(times)), "item": 1, "time": times})
        return read_events(frame, **options).time_range[1].year

    assert read_end_year(3) == 2024
    assert read_end_year(3, until="2040-01-01") == read_end_year(20) == 2037
