import csv
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastmb import read_events
from tests.factories import to_event_tuples

duckdb = pytest.importorskip("duckdb")

HEADER = ["user_id", "item_id", "event_type", "timestamp"]
ROWS = [
    ["007", "größe-9", "view", "1700000000"],
    ["7", "NA", "view", "1700000060"],
    ["7", "NA", "cart", "1700000120"],
    ["9007199254740993", 'a "b", c', "buy", "1700000180"],
]
EXPECTED = sorted((user, item, behavior, int(time) * 1000) for user, item, behavior, time in ROWS)
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def format_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read_log(tmp_path):
    def read_log(content, name="events.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_events(tmp_path / name, **options)

    return read_log


CSV_VARIANTS = {
    "clean": format_csv(),
    "semicolons": format_csv(delimiter=";"),
    "tabs": format_csv(delimiter="\t"),
    "BOM and CRLF": "\ufeff" + format_csv(lineterminator="\r\n"),
    "CR": format_csv(lineterminator="\r"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "backslashes": format_csv(doublequote=False, escapechar="\\"),
    "title": "Export, January\n\nsep=;\n" + format_csv(delimiter=";"),
    "padded title": format_csv([["Events", "", "", ""], HEADER, *ROWS]),
    "blank rows": format_csv([[], HEADER, [], ROWS[0], ["", "", "", ""], *ROWS[1:], []]),
    "concatenated files": format_csv([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "spaces": format_csv([[f" {cell} " for cell in row] for row in [HEADER, *ROWS]]),
    "column aliases": format_csv([["Visitor ID", "ProductId", "EVENT", "Event Time"], *ROWS]),
    "RecBole": format_csv(
        [["user_id:token", "item_id:token", "type:token", "timestamp:float"], *ROWS], delimiter="\t"
    ),
    "unknown behaviour column": format_csv([["user", "item", "what", "time"], *ROWS]),
    "line breaks": format_csv([[*HEADER, "note"], *([*row, "one\ntwo, three"] for row in ROWS)]),
    "JSON column": format_csv(
        [[*HEADER, "note"], *([*row, json.dumps({"name": '12" pan', "n": 1})] for row in ROWS)]
    ),
    "trailing commas": format_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "short rows": format_csv([[*HEADER, "order"], *ROWS]),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_read_events_parses_csv_dialects(read_log, name):
    data = read_log(CSV_VARIANTS[name])
    assert to_event_tuples(data) == EXPECTED
    assert "Dropped" not in data.summary()


def test_read_events_parses_gzip_json_utf16_parquet_and_pandas(read_log, tmp_path):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    duckdb.from_df(FRAME).write_parquet(str(tmp_path / "events.parquet"))
    for data in [
        read_log(gzip.compress(format_csv().encode()), "events.csv.gz"),
        read_log("\n".join(map(json.dumps, records)), "events.jsonl"),
        read_log("\ufeff" + json.dumps(records), "events.json"),
        read_log(format_csv().encode("utf-16"), encoding="utf-16"),
        read_events(tmp_path / "events.parquet"),
        read_events(FRAME),
        read_events(FRAME.astype("category").set_index("user_id")),
    ]:
        assert to_event_tuples(data) == EXPECTED


@pytest.mark.parametrize(
    ("library", "constructor_name"),
    [("polars", "DataFrame"), ("polars", "LazyFrame"), ("pyarrow", "table")],
)
def test_read_events_accepts_polars_and_arrow_tables(library, constructor_name):
    table = getattr(pytest.importorskip(library), constructor_name)(FRAME.to_dict("list"))
    assert to_event_tuples(read_events(table)) == EXPECTED


def test_read_events_merges_files_with_different_layouts(tmp_path):
    (tmp_path / "a.csv").write_text(format_csv([HEADER, *ROWS[:2]]))
    (tmp_path / "b.csv").write_text(
        format_csv([row[::-1] for row in [HEADER, *ROWS[2:]]], delimiter=";")
    )
    for source in (tmp_path, tmp_path / "*.csv", [tmp_path / "b.csv", tmp_path / "*.csv"]):
        assert to_event_tuples(read_events(source)) == EXPECTED
    (tmp_path / "c.csv").write_text("user,item\n1,2\n")
    with pytest.raises(ValueError, match="only some of the files"):
        read_events(tmp_path)


def test_read_events_treats_sql_in_names_and_paths_as_data(read_log):
    name = 'x"); DROP TABLE keys; -- FROM events $path'
    data = read_log(format_csv([[name, *HEADER[1:]], *ROWS]), "it's [1] {a}; --.csv", user=name)
    assert to_event_tuples(data) == EXPECTED


TEXT = st.text(
    st.characters(exclude_categories=["Cc", "Cs", "Z"], exclude_characters="\\"),
    min_size=1,
    max_size=5,
)


@given(st.lists(st.tuples(TEXT | st.integers(-5, 2**64).map(str), TEXT), min_size=1, max_size=20))
def test_property_read_events_preserves_ids(read_log, pairs):
    data = read_log(format_csv([("user", "item"), *pairs]))
    assert to_event_tuples(data) == sorted({(*pair, "buy") for pair in pairs})


def test_read_events_preserves_integer_ids():
    frame = pd.DataFrame({"user": [10, -3, 2**62], "item": [1.0, 2.0, None]})
    assert to_event_tuples(read_events(frame)) == [(-3, 2, "buy"), (10, 1, "buy")]


def test_read_events_reports_line_numbers_of_dropped_rows(read_log):
    valid_rows = "1,2,buy,1700000000,x\n" * 6
    invalid_rows = '1,2,buy,1700000000,"a\nb"\n\n,2,buy,1700000000,x\n'
    invalid_rows += "1,2,buy,soon,x\n1,2,5,buy,1700000000,x\n1,2"
    summary = read_log(f"Title\nuser,item,event,time,note\n{valid_rows}{invalid_rows}").summary()
    assert "Rows read: 11" in summary
    reported_lines = {
        line.split(":")[0]: line.split()[-1] for line in summary.splitlines() if "Dropped" in line
    }
    assert reported_lines == {
        "Dropped 1 with no user": "12",
        "Dropped 1 with no readable time": "13",
        "Dropped 1 with too many fields": "14",
        "Dropped 1 with no behaviour": "15",
    }


def test_read_events_reports_malformed_json_line(read_log):
    line = '{"user": 1, "item": 2}\n'
    assert read_log(f'{line}\n{{"user": \n{line}', "events.jsonl").notes[-1].endswith("line 3")


def test_read_events_maps_behavior_labels_to_funnel_stages(read_log):
    log = "user,item,event\n1,1,PV\n1,2,click\n1,1,Add To Cart\n"
    log += "1,3,search\n1,1,fav\n1,1,transaction\n"
    data = read_log(log)
    assert data.count_pairs() == {"view": 2, "fav": 1, "cart": 1, "buy": 1}
    assert "Ignored behaviours: 'search' (1)" in data.notes
    assert read_log(log, funnel="view,fav+cart,buy").count_pairs() == {
        "view": 2,
        "fav+cart": 1,
        "buy": 1,
    }
    assert read_log(log, behavior=False).count_pairs() == {"buy": 3}


def test_read_events_headerless_numeric_log_requires_columns_and_funnel(read_log):
    log = "1,50,1,1700000000\n1,51,4,1700000060\n"
    with pytest.raises(ValueError, match=r"(?s)no header.*1: 50, 51.*`user`, `item`"):
        read_log(log)
    with pytest.raises(ValueError, match=r"(?s)'1' \(1\), '4' \(1\).*`funnel`"):
        read_log(log, user=0, item=1, behavior=2)
    data = read_log(log, user=0, item="1", behavior=2, time=3, funnel=[1, 4])
    assert to_event_tuples(data) == [
        ("1", "50", "1", 1700000000000),
        ("1", "51", "4", 1700000060000),
    ]


def test_read_events_applies_k_core_and_since_filters(read_log):
    rows = [
        ("a", "x", 1),
        ("a", "y", 2),
        ("b", "x", 3),
        ("b", "y", 4),
        ("c", "y", 5),
        ("c", "z", 6),
    ]
    log = format_csv([("user", "item", "date"), *((u, v, f"2026-01-0{day}") for u, v, day in rows)])
    filtered = read_log(log, min_user_events=2, min_item_events=2)
    assert (filtered.user_ids.tolist(), filtered.item_ids.tolist()) == (["a", "b"], ["x", "y"])
    assert read_log(log, since="2026-01-04").time_range[0].day == 4


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        ("user,item\n", {}, "no rows"),
        (format_csv().encode("cp1252"), {}, "`encoding`"),
        (format_csv().encode("utf-16"), {}, "`encoding`"),
        (b"user,item\n" + b"1,2\n" * 200_000 + b"1,\xe9\n", {}, "`encoding`"),
        (
            b'{"user": 1, "item": 2}\n' * 9000 + b'{"user": 1, "item": "\xe9"}',
            {"name": "a.jsonl"},
            "`encoding`",
        ),
        (gzip.compress(format_csv().encode())[:-20], {"name": "a.csv.gz"}, "cannot read"),
        ("user,item\n1,2\n1,2,3\n1,2,\n", {}, "most of the 3 events"),
        ("user,item\n1,\n,2\n", {}, "no rows with a user and an item"),
        ('user,item,note\n1,2,a\n1,3,"b\n2,4,c\n2,5,d\n', {}, "line 3 opens a quote"),
        ('user,item,note,order\n1,2,a,55\n1,3,"b,\n2,4,c,\n2,5,d,\n', {}, "line 3 opens a quote"),
        ('user,item,note,more\n1,2,a,\n1,3,"b\n2,4,c\n2,5,d\n', {}, "line 3 opens a quote"),
        ('user,item,note\r1,2,a\r1,3,"b\r2,4,c\r2,5,d\r', {}, "line 3 opens a quote"),
        ('user,item\n1,2\n1,3,"b\n2,4\n2,5\n', {}, "line 3 opens a quote"),
        ('user,item,note\n1,2,a\n1,3,"b\n2,4,"c\n2,5,d\n', {}, "line 3 opens a quote"),
        ('user,item,note\n1,2,a\n1,3,"b\n2,4,12"\n2,5,d\n', {}, "line 3 opens a quote"),
        (gzip.compress(b"")[:10] + b"\xff" * 50, {"name": "a.csv.gz"}, "cannot read"),
        ("\n", {"name": "a.jsonl"}, "is empty"),
        ("user,item\n1.23457E+15,2\n", {}, "lost digits"),
        ("user,item,User\n1,2,3\n", {}, "two columns"),
        (format_csv(), {"user": "customer"}, "no unique column for user='customer'"),
        (format_csv(), {"funnel": ["view", "bye"]}, "'bye'"),
        (format_csv(), {"encoding": "klingon"}, "klingon"),
        (format_csv(), {"since": "2030-01-01"}, "no events remain"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_read_events_invalid_input_error_names_cause(read_log, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_log(content, **options)


@pytest.mark.parametrize("row_index", [1000, 110_000, 199_000])
def test_read_events_detects_unclosed_quote_across_buffers(read_log, row_index):
    lines = [f"{n},{n % 97},a title that makes the row fifty bytes long" for n in range(200_000)]
    lines[row_index] = '1,2,"a title'
    with pytest.raises(ValueError, match=f"line {row_index + 2} opens a quote"):
        read_log("user,item,title\n" + "\n".join(lines))


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ("1,1,view\n2,2,view\n3,1,buy,9.5\n4,1,buy,9.5\n5,1,buy,9.5\n", None),
        ("guest,1,view\n2,2,view\n3,1,buy\n4,1,buy\n5,1,buy\n", None),
        ("a,b,view\ncustomer,product,view\nc,b,buy\nd,b,buy\ne,b,buy\n", False),
    ],
)
def test_read_events_without_header_keeps_first_rows(read_log, content, header):
    assert read_log(content, user=0, item=1, header=header).count_pairs() == {"view": 2, "buy": 3}


def test_read_events_detects_json_key_beyond_sample(read_log):
    rows = [
        {"user": n, "item": 1} | ({"event": "view"} if n >= 30_000 else {}) for n in range(70_000)
    ]
    data = read_log("\n".join(map(json.dumps, rows)), name="a.jsonl")
    assert data.count_pairs() == {"view": 40_000}
    assert "Dropped 30,000 with no behaviour" in data.summary()


def test_read_events_directory_skips_temporary_files_and_reports_unknown_suffixes(tmp_path):
    (tmp_path / "_temporary").mkdir()
    for n, name in enumerate(("a.csv", "b.txt", "_temporary/c.csv")):
        (tmp_path / name).write_text(f"user,item\n{n},1\n")
    data = read_events(tmp_path)
    assert data.user_ids.tolist() == ["0"]
    assert "b.txt" in data.summary()


def test_read_events_merges_integer_and_point_zero_ids(tmp_path):
    (tmp_path / "a.csv").write_text("user,item\n1,5\n2,6\n")
    (tmp_path / "b.csv").write_text("user,item\n1.0,5\n2.0,7\n,7\n")
    assert read_events(tmp_path).user_ids.tolist() == ["1", "2"]
