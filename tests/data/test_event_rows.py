import concurrent.futures

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastmb.data import database
from fastmb.data.logs.event_rows import read_event_rows

pytest.importorskip("duckdb")

BEHAVIORS = ("view", "cart", "buy")
START_SECONDS = 1_700_000_000
FRAME = pd.DataFrame(
    {
        "user_id": [7, 7, 8, 8, 8],
        "sku": ["a", "b", "b", None, "c"],
        "event": pd.Categorical(["PV", "add_to_cart", "remove_from_cart", "view", "search"]),
        "time": pd.to_datetime(START_SECONDS + np.arange(5), unit="s"),
    }
)
ID_COLUMNS = st.sampled_from(
    [
        (st.integers(-2, 2**62), "int64"),
        (st.none() | st.integers(0, 3), "Int64"),
        (st.sampled_from([None, 1.0, 2.0, 2.5, 2.0**60]), "float64"),
        (st.sampled_from([None, "7", "007", "7.0", " a ", "", "NA", "sku", "é"]), "str"),
        (st.sampled_from(["7", "a", "b"]), "category"),
        (st.sampled_from([None, 7, "007", "7", 7.0]), object),
    ]
)
SECONDS = st.integers(START_SECONDS, START_SECONDS + 10**7)
TIMESTAMPS = SECONDS.map(lambda n: pd.Timestamp(n * 10**6 + 999_600, unit="us", tz="Asia/Tokyo"))
TIME_COLUMNS = st.sampled_from(
    [
        (SECONDS | st.just(0), "int64"),
        (SECONDS.map(lambda n: str(n * 1000)), "str"),
        (st.integers(0, 9), "int64"),
        (st.sampled_from([20240131, 20240229]), "int64"),
        (TIMESTAMPS | st.none(), "datetime64[us, Asia/Tokyo]"),
        (TIMESTAMPS.map(pd.Timestamp.isoformat) | st.sampled_from([None, "2024-01-31"]), "str"),
    ]
)
LABELS = st.sampled_from([None, "pv", "Click", "cart", "remove_from_cart", "orders", "fav"])


@st.composite
def make_frames(draw):
    row_count = draw(st.integers(0, 8))
    columns = {
        "user": draw(ID_COLUMNS),
        "sku": draw(ID_COLUMNS),
        draw(st.sampled_from(["event", "what"])): (LABELS, "str"),
        draw(st.sampled_from(["time", "when"])): draw(TIME_COLUMNS),
    }
    return pd.DataFrame(
        {
            name: pd.Series([draw(values) for _ in range(row_count)], dtype=dtype)
            for name, (values, dtype) in columns.items()
        }
    )


def read_as_lists(source, behaviors=BEHAVIORS):
    return [x.tolist() if hasattr(x, "tolist") else x for x in read_event_rows(source, behaviors)]


def forbid_database(monkeypatch):
    monkeypatch.setattr(database, "connect", lambda: pytest.fail("DuckDB was started"))


def test_read_event_rows_small_frame_needs_no_database_and_is_thread_safe(monkeypatch):
    forbid_database(monkeypatch)
    times = [(START_SECONDS + n) * 1000 for n in range(3)]
    drop_counts = {"no item": 1, "another behaviour": 1}
    expected = [[7, 7, 8], ["a", "b", "b"], [0, 1, 1], times, [False, False, True], drop_counts]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_as_lists, [FRAME] * 40)) == [expected] * 40


@settings(max_examples=25)
@given(make_frames())
def test_property_read_event_rows_small_frame_matches_general_reader(frame):
    def read_or_fail(source):
        try:
            return read_as_lists(source)
        except ValueError:
            return "invalid"

    with pytest.MonkeyPatch.context() as monkeypatch:
        forbid_database(monkeypatch)
        actual = read_or_fail(frame)
    assert actual == read_or_fail([frame])  # a list always takes the general reader


def test_read_event_rows_other_time_format_takes_general_reader():
    frame = FRAME.assign(time="31/01/2024 10:00")
    assert read_event_rows(frame, BEHAVIORS).time.tolist() == [1_706_695_200_000] * 3


def test_read_event_rows_empty_source_returns_no_rows(tmp_path):
    (tmp_path / "a.csv").write_text("user,item,event\n")
    for source in (pd.DataFrame(), FRAME[:0], tmp_path / "a.csv"):
        assert read_as_lists(source) == [[], [], [], None, [], {}]


@pytest.mark.parametrize(
    ("behaviors", "labels", "expected"),
    [
        (("pv+fav", "transaction"), ["click", "Fav", "buy", "cart"], [0, 0, 1]),
        (("pv", "click", "buy"), ["click", "PV", "view"], [1, 0]),
        (("-1", "1", "4"), [4, 1, -1, 3], [2, 1, 0]),
    ],
)
def test_read_event_rows_matches_names_of_explicit_funnel(behaviors, labels, expected):
    frame = pd.DataFrame({"user": 1, "item": 2, "event": labels})
    assert read_event_rows(frame, behaviors).behavior.tolist() == expected


def test_read_event_rows_without_behavior_column_requires_one_behavior():
    frame = FRAME[["user_id", "sku"]]
    assert read_event_rows(frame, ("buy",)).behavior.tolist() == [0] * 4
    with pytest.raises(ValueError, match="no behaviour column"):
        read_event_rows(frame, BEHAVIORS)
