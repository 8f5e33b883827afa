"""The shapes that shops and their tools export, in every format and as in-memory tables."""

import gzip
import json
import uuid

import numpy as np
import pandas as pd
import pytest

from fastmb import read_events
from fastmb.data.ids import IdIndex, to_id_array
from fastmb.errors import OptionError
from tests.factories import to_event_tuples

pytest.importorskip("duckdb")
pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")

START_SECONDS = 1_700_000_000
FRAME = pd.DataFrame(
    {
        "user_id": [f"u{n % 5}" for n in range(12)],
        "item_id": [f"i{n % 4}" for n in range(12)],
        "event_type": ["view", "cart", "buy"] * 4,
        "timestamp": START_SECONDS + 3600 * np.arange(12),
    }
)
EXPECTED = sorted((*row[:3], row[3] * 1000) for row in FRAME.itertuples(index=False))
DATES = pd.to_datetime(FRAME.timestamp, unit="s")
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


def make_source(frames, file_format, directory):
    if file_format not in WRITERS:
        return list(map({"pandas": pd.DataFrame, "arrow": pa.table}[file_format], frames))
    for n, frame in enumerate(frames):
        WRITERS[file_format](frame, directory / f"part-{n}.{file_format}")
    return directory


def repeat_rows(**columns):
    return pd.concat([FRAME.assign(**columns)] * 3, ignore_index=True)


EQUIVALENT_SOURCES = {
    "guests and site events": [FRAME, repeat_rows(user_id=None), repeat_rows(item_id=None)],
    "placeholders": [FRAME, repeat_rows(user_id="NULL"), repeat_rows(item_id="(not set)")],
    "empty part": [FRAME[:0], FRAME],
    "two user columns": [
        FRAME[:3].assign(user_pseudo_id=FRAME.user_id, user_id="member"),
        FRAME[3:].assign(user_pseudo_id=FRAME.user_id, user_id=None),
    ],
    "unknown names": [FRAME.rename(columns={"event_type": "what", "timestamp": "when"})],
    "date and hour": [
        FRAME.drop(columns="timestamp").assign(
            t_dat=DATES.dt.strftime("%Y-%m-%d"),
            birth_date="1990-01-01",
            time=DATES.dt.strftime("%H%M%S").astype(int),
        )
    ],
    "plural and full-width names": [FRAME.assign(event_type=["ｖｉｅｗ", "carts\0", "orders"] * 4)],
    "Snowplow": [FRAME.assign(event="page_view").rename(columns={"event_type": "se_action"})],
}


@pytest.mark.parametrize("file_format", [*WRITERS, "pandas", "arrow"])
@pytest.mark.parametrize("name", EQUIVALENT_SOURCES)
def test_read_events_export_matches_clean_log(tmp_path, name, file_format):
    source = make_source(EQUIVALENT_SOURCES[name], file_format, tmp_path)
    assert to_event_tuples(read_events(source)) == EXPECTED


def test_read_events_missing_ids_overrides_placeholder_rule():
    frame = pd.concat([FRAME, repeat_rows(user_id="NA")])
    assert "Dropped 36 with the placeholder user 'NA'" in read_events(frame).summary()
    assert read_events(frame, missing_ids=[]).num_users == 6
    assert read_events(frame, missing_ids="u0,u1").user_ids.tolist() == ["NA", "u2", "u3", "u4"]
    assert "NA" in read_events(frame[:15]).user_ids


def test_read_events_chooses_columns_from_rows_beyond_sample():
    early = pd.DataFrame({"user": 1, "visitor": 2, "item": range(3000), "what": None})
    late = early.assign(user=None, what=["view", "buy"] * 1500)
    data = read_events(pd.concat([early, late, late]))
    assert (data.user_ids.tolist(), data.count_pairs()) == ([2], {"view": 1500, "buy": 1500})


@pytest.mark.parametrize(
    ("columns", "expected_parameters"),
    [
        ({"event": ["view", "cart"] * 2}, ["funnel"]),
        ({"shop_action_type": [1, 2, 1, 4]}, ["funnel", "behavior"]),
        ({"what": ["product_click", "product_order"] * 2}, ["funnel", "behavior"]),
        ({"is_purchase": [0, 1, 0, 0]}, ["funnel", "behavior"]),
        ({"a": ["view", "buy"] * 2, "b": ["buy", "view"] * 2}, ["behavior"]),
        ({"paid": "2024-01-31", "shipped": "2024-02-01"}, ["time"]),
    ],
)
def test_read_events_unclear_evidence_names_option(columns, expected_parameters):
    with pytest.raises(OptionError) as error_info:
        read_events(pd.DataFrame({"user": range(4), "item": 1, **columns}))
    assert error_info.value.parameters == expected_parameters


def make_nested_records():
    return {
        "sessions": [
            {"user": {"id": user}, "events": rows.drop(columns="user_id").to_dict("records")}
            for user, rows in FRAME.groupby("user_id")
        ],
        "parallel lists": [
            {"user": user} | {f"{name}s": rows[name].tolist() for name in FRAME.columns[1:]}
            for user, rows in FRAME.groupby("user_id")
        ],
        "GA4": [
            {
                "event_timestamp": time * 10**6,
                "event_name": event,
                "event_params": [{"key": "view", "value": {"int_value": n}} for n in range(2)],
                "user_pseudo_id": user,
                "device": {"type": "mobile"},
                "items": items,
            }
            for user, item, event, time in FRAME.itertuples(index=False)
            for items in ([{"item_id": item}], [])
        ],
        "Segment": [
            {
                "type": "track",
                "event": event,
                "anonymousId": user,
                "timestamp": time,
                "properties": {"product_id": None, "products": [{"product_id": item}]}
                if event == "buy"
                else {"product_id": item},
            }
            for user, item, event, time in FRAME.itertuples(index=False)
        ],
    }


@pytest.mark.parametrize("file_format", ["jsonl", "parquet", "pandas", "arrow"])
@pytest.mark.parametrize("name", make_nested_records())
def test_read_events_expands_nested_lists(tmp_path, name, file_format):
    source = make_source([pd.DataFrame(make_nested_records()[name])], file_format, tmp_path)
    assert to_event_tuples(read_events(source)) == EXPECTED


def test_read_events_selects_nested_column_by_path_or_last_part():
    frame = pd.DataFrame({"session": [1], "events": [[{"aid": 5}, {"aid": 6}]]})
    for item in ("aid", "events.aid", 1):
        assert read_events(frame, user="session", item=item).item_ids.tolist() == [5, 6]


def test_read_events_rejects_list_written_as_text():
    with pytest.raises(ValueError, match="lists or records"):
        read_events(pd.DataFrame({"user": [1], "item": ["[5, 6]"]}))


@pytest.mark.parametrize("file_format", WRITERS)
def test_read_events_directory_supplies_only_absent_columns(tmp_path, file_format):
    for event, rows in FRAME.groupby("event_type"):
        (directory := tmp_path / "item_id=all" / f"event_type={event}").mkdir(parents=True)
        make_source([rows.drop(columns="event_type")], file_format, directory)
    assert to_event_tuples(read_events(tmp_path)) == EXPECTED


def test_read_events_json_numbers_and_absent_keys(tmp_path):
    records = [{"user": 7, "item": 1}, {"user": 7.0, "item": 2}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "guests.jsonl").write_text('{"item": 3}')
    (tmp_path / "empty.json").write_text("[]")
    assert to_event_tuples(read_events(tmp_path)) == [(7, 1, "buy"), (7, 2, "buy")]


def test_read_events_reads_indented_json_and_rejects_malformed_part(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"events": FRAME.to_dict("records")}, indent=2))
    assert to_event_tuples(read_events(tmp_path)) == EXPECTED
    (tmp_path / "b.jsonl").write_text("{'user': 1, 'item': 2}\n")
    with pytest.raises(ValueError, match="not JSON Lines"):
        read_events(tmp_path)


def test_read_events_ignores_sparse_date_column():
    frame = FRAME.drop(columns="timestamp").assign(returned=DATES[:7])
    assert to_event_tuples(read_events(frame)) == sorted({row[:3] for row in EXPECTED})


def test_read_events_object_column_keeps_text_among_integers():
    frame = pd.DataFrame({"user": [7] * 5000 + ["007", 7.0, 7], "item": 1})
    assert read_events(frame).user_ids.tolist() == ["7", "007"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize(
    "ids", [[b"7", "é".encode()], [b"\t\0", b"\n\0", uuid.UUID(int=2**127).bytes], ["7.0", "8.0"]]
)
def test_id_index_finds_ids_as_given_in_table(ids, convert):
    index = IdIndex(read_events(convert({"user": ids, "item": [1] * len(ids)})).user_ids)
    assert sorted(index.get_indices(to_id_array(ids))) == list(range(len(ids)))


def test_id_index_ignores_point_zero_without_exact_match():
    index = IdIndex(np.array(["5.0", "6", "7", "7.0"], object))
    assert index.get_indices(to_id_array([5, "6.0", "7.0", 7, "06"])).tolist() == [0, 1, 3, 2, -1]


def test_read_events_ignores_unused_columns_of_exotic_types():
    frame = FRAME.assign(
        month=DATES.dt.to_period("M"),
        bucket=pd.cut(FRAME.timestamp, 2),
        weight=np.ones(12, np.float16),
        phase=1j,
        flag=pd.arrays.SparseArray([0] * 12),
        tags=[{"a": {1}}] * 12,
    )
    polars_frame = pl.from_pandas(FRAME).with_columns(
        pl.Series("blob", [object()] * 12, pl.Object), pl.lit(1, pl.Int128).alias("wide")
    )
    arrow_table = pa.table(frame[[*FRAME, "month", "bucket", "weight"]])
    for source in (frame, polars_frame, arrow_table):
        assert to_event_tuples(read_events(source)) == EXPECTED


def test_read_events_compressed_file_requires_suffix(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    content = (tmp_path / "a.csv").read_bytes()
    for suffix, module in {".gz": gzip, ".zst": pytest.importorskip("compression.zstd")}.items():
        for name in ("stream", f"a.csv{suffix}"):
            (tmp_path / name).write_bytes(module.compress(content))
        assert to_event_tuples(read_events(tmp_path / f"a.csv{suffix}")) == EXPECTED
        with pytest.raises(ValueError, match=f"needs the suffix {suffix}"):
            read_events(tmp_path / "stream")


@pytest.mark.parametrize("header", ["uid\tsid\t3", "0\t1\t2", "a\tb\t3"])
def test_read_events_detects_header_with_numeric_name(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\n5\t7\tcart\n6\t7\tcart\n")
    assert read_events(tmp_path / "a.csv", user=0, item=1).count_pairs() == {"cart": 2}


@pytest.mark.parametrize(
    ("row", "reason"), [("u2,Hat, red,i2,", "too many fields"), ("u\x002,Hat,i2,", "a NUL byte")]
)
def test_read_events_drops_damaged_row(tmp_path, row, reason):
    (tmp_path / "a.csv").write_text(f"user,name,item,note\nu1,Hat,i1,\n{row}\nu3,Hat,i3,\n")
    data = read_events(tmp_path / "a.csv")
    assert data.item_ids.tolist() == ["i1", "i3"]
    assert data.notes[-1] == f"Dropped 1 with {reason}: {tmp_path / 'a.csv'}, line 3"


UNRELATED_COLUMNS = {
    "list of other items": FRAME.assign(related=[[{"item_id": "r1"}, {"item_id": "r2"}]] * 12),
    "fuller column of two values": pd.concat(
        [FRAME.assign(client_id=["web", "app"] * 6), FRAME.assign(user_id=None, client_id="web")]
    ),
    "time of the export": FRAME.rename(columns={"timestamp": "session_time"}).assign(
        loaded="2024-01-01 03:00:00"
    ),
    "numbers like Unix times": FRAME.rename(columns={"timestamp": "when"}).assign(
        mobile=1_380_000_000 + np.arange(12), category=1_200_000_000 + np.arange(12) % 4
    ),
    "order date and time": FRAME.drop(columns="timestamp").assign(
        order_date=DATES.dt.strftime("%F"), order_time=DATES.dt.strftime("%T")
    ),
}


@pytest.mark.parametrize("file_format", ["jsonl", "arrow"])
@pytest.mark.parametrize("name", UNRELATED_COLUMNS)
def test_read_events_competing_column_matches_clean_log(tmp_path, name, file_format):
    source = make_source([UNRELATED_COLUMNS[name]], file_format, tmp_path)
    assert to_event_tuples(read_events(source)) == EXPECTED


def test_read_events_named_behavior_column_outranks_unrelated_column():
    purchases = FRAME.assign(event_type="purchase", page=["view", "cart", "order"] * 4)
    assert read_events(purchases).count_pairs() == {"buy": 12}
    codes = FRAME.assign(event_type=[1, 2, 3] * 4, source=["search", "click", "search"] * 4)
    assert read_events(codes, funnel="1,3").count_pairs() == {"1": 4, "3": 4}


def test_read_events_unnamed_time_column_is_used(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False, header=False)
    indexed = FRAME.drop(columns="timestamp").set_index(DATES.to_numpy())
    for source in (tmp_path / "a.csv", indexed):
        assert to_event_tuples(read_events(source, user=0, item=1)) == EXPECTED


@pytest.mark.parametrize(
    "column", [{"first_seen": DATES}, {"returned": DATES[:7]}, {"t": FRAME.timestamp - 9 * 10**8}]
)
def test_read_events_unused_time_column_is_reported(column):
    frame = FRAME.drop(columns="timestamp").assign(**column)
    assert f"columns {next(iter(column))!r}, set time" in read_events(frame).summary()
    assert "set time" not in read_events(frame, time=False).summary()


@pytest.mark.parametrize("key", ["product_id", "productId", "id"])
def test_read_events_normalized_segment_table_keeps_orders(key):
    records = make_nested_records()["Segment"]
    for record in records:
        for product in record["properties"].get("products", []):
            product[key] = product.pop("product_id")
    assert to_event_tuples(read_events(pd.json_normalize(records))) == EXPECTED


@pytest.mark.parametrize("options", [{}, {"user": "user_id", "item": "item_id"}])
def test_read_events_json_part_of_site_events_needs_no_other_keys(tmp_path, options):
    source = make_source([FRAME, FRAME[["user_id"]].assign(url="/")], "jsonl", tmp_path)
    assert to_event_tuples(read_events(source, **options)) == EXPECTED


@pytest.mark.parametrize("name", ["title", "Product Name", "page_title"])
@pytest.mark.parametrize("titles", [["View", "Hat", "View"], ["View", "Order", *"abc"]])
def test_read_events_title_column_is_not_behavior(name, titles):
    frame = pd.DataFrame({"user": range(len(titles)), "item": titles, name: titles})
    assert read_events(frame).count_pairs() == {"buy": len(titles)}
    assert to_event_tuples(read_events(FRAME.rename(columns={"event_type": name}))) == EXPECTED
